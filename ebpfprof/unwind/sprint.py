"""The short way to the root, which nearly every walk takes.

Of all registers, plain rules need only SP and the frame pointer, so no others are restored here.
At anything else the sprint gives up and leaves no trace: the walker takes the same frames step by
step, and it alone explains failures.
"""

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.native import i64, read_i32_le, read_i64_le
from ebpfprof.process.space import AddressSpace, Mapping
from ebpfprof.unwind.atlas import Atlas
from ebpfprof.unwind.frame import Stack
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import ImageSites, Site
from ebpfprof.unwind.step import Stepper

_COMPLETE: Final = Outcome.COMPLETE


class Sprinter:
    def __init__(self, arch: Arch, atlas: Atlas) -> None:
        self._word_size: i64 = arch.word_size
        self._sp_register: i64 = arch.sp
        self._atlas = atlas
        # The callers that the last sprint has found, the root last:
        self.sites: list[Site] = []
        self.sps: list[int] = []  # only where there are runtimes
        self.root_sp: i64 = 0

    def reaches_root(
        self,
        site: Site,
        stepper: Stepper,
        stack: Stack,
        space: AddressSpace,
        mapping: Mapping,
        sites: ImageSites,
        runtimes: list[Runtime],
    ) -> bool:
        """From `site`, in whose frame the stepper stands."""
        sp, frame_pointer = stepper.sp(), stepper.frame_pointer()
        window = stack.window_with(sp, 0)
        if window is None or not stepper.is_certain() or _is_minded(sites, runtimes):
            return False
        data, first = window.data, window.address
        last_word: i64 = first + len(data) - self._word_size
        address_mask, has_runtimes = stepper.address_mask, bool(runtimes)
        callers: list[Site] = []
        sps: list[int] = []
        rule = site.rule
        while rule.return_slot:
            base = sp if rule.base == self._sp_register else frame_pointer
            if not first <= base <= last_word:
                return False
            cfa = base + rule.size
            return_at, frame_pointer_at = cfa + rule.return_slot, cfa + rule.frame_pointer_slot
            if cfa <= sp or not first <= return_at <= last_word:
                return False
            pc = self._word(data, return_at - first) & address_mask
            if rule.frame_pointer_slot:
                if not first <= frame_pointer_at <= last_word:
                    return False
                frame_pointer = self._word(data, frame_pointer_at - first)
            if not mapping.start < pc <= mapping.end or pc == space.return_trap:
                found = space.find(pc - 1) if pc > 0 and pc != space.return_trap else None
                if found is None:
                    return False
                mapping, sites = found, self._atlas.sites_in(space, found)
                if has_runtimes and _is_minded(sites, runtimes):
                    return False
            site, sp = sites.caller_of(site, pc + mapping.to_offset), cfa
            callers.append(site)
            if has_runtimes:
                sps.append(sp)
            rule = site.rule
            if rule.ending is _COMPLETE or site.is_entry_frame(stack.initial_sp, sp):
                self.sites, self.sps, self.root_sp = callers, sps, sp
                return True
        return False

    def _word(self, data: bytes, position: i64) -> i64:
        if self._word_size == 8:
            return read_i64_le(data, position)
        return i64(read_i32_le(data, position)) & 0xFFFFFFFF


def _is_minded(sites: ImageSites, runtimes: list[Runtime]) -> bool:
    return any(runtime.minds(sites) for runtime in runtimes)
