"""The short way to the root, which nearly every walk takes.

Of all registers, plain rules need only SP and the frame pointer, so no others are restored here.
At anything else the sprint gives up and leaves no trace: the walker takes the same frames step by
step, and it alone explains failures.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.native import i64
from ebpfprof.process.space import AddressSpace, Mapping
from ebpfprof.unwind.frame import StackMemory, word_at
from ebpfprof.unwind.frame_list import MAX_FRAMES, FrameListBuilder
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule_cache import RuleCache
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import ImageSites, Site
from ebpfprof.unwind.step import Stepper

_COMPLETE: Final = Outcome.COMPLETE


class FastUnwinder:
    def __init__(
        self, arch: Arch, rule_cache: RuleCache, stepper: Stepper, found: FrameListBuilder
    ) -> None:
        self._sp_register: i64 = arch.sp
        self._rule_cache = rule_cache
        self._stepper = stepper
        self._found = found

    def reaches_root(
        self,
        site: Site,
        stack: StackMemory,
        space: AddressSpace,
        mapping: Mapping,
        sites: ImageSites,
        runtimes: list[Runtime],
    ) -> bool:
        """From `site`, the last that was found, in whose frame the stepper stands."""
        stepper, found = self._stepper, self._found
        first_count, first_sp = found.count, found.sp
        sp, frame_pointer = stepper.sp(), stepper.frame_pointer()
        window = stack.window_with(sp, 0)
        if window is None or not stepper.is_certain() or _is_minded(sites, runtimes):
            return False
        data, start, word_size = window.data, window.address, stack.word_size
        last_word: i64 = start + len(data) - word_size
        rule = site.rule
        while rule.return_slot and found.count < MAX_FRAMES:
            base = sp if rule.base == self._sp_register else frame_pointer
            if not start <= base <= last_word:
                break
            cfa = base + rule.size
            slot = cfa + rule.return_slot
            if cfa <= sp or not start <= slot <= last_word:
                break
            pc = word_at(data, slot - start, word_size) & stepper.address_mask
            if rule.frame_pointer_slot:
                slot = cfa + rule.frame_pointer_slot
                if not start <= slot <= last_word:
                    break
                frame_pointer = word_at(data, slot - start, word_size)
            if pc <= 0 or pc == space.return_trap:
                break
            if not mapping.start < pc <= mapping.end:
                other = space.find(pc - 1)
                if other is None:
                    break
                mapping, sites = other, self._rule_cache.sites_in(space, other)
                if _is_minded(sites, runtimes):
                    break
            site.steps += 1
            site, sp = sites.caller_of(site, pc + mapping.to_offset), cfa
            found.add(site, sp)
            rule = site.rule
            if rule.ending is _COMPLETE or site.is_entry_frame(stack.initial_sp, sp):
                return True
        found.go_back(first_count, first_sp)
        return False


def _is_minded(sites: ImageSites, runtimes: list[Runtime]) -> bool:
    return any(runtime.handles(sites) for runtime in runtimes)
