"""The walk from a sample's leaf to its root. It knows rules, and not where they come from."""

from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.events import NO_USER_STACK, Sample
from ebpfprof.native import BytesWriter, i64, read_i64_le, write_i32_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, Mapping
from ebpfprof.unwind.frame import Stack
from ebpfprof.unwind.methods import Methods, root_cause
from ebpfprof.unwind.outcome import METHODS, Outcome
from ebpfprof.unwind.sites import ImageSites, Site, SiteTable
from ebpfprof.unwind.step import Stepper

MAX_FRAMES: Final = 16384

_SITE_BYTES: Final = 4
_ENTRY_FRAME_BYTES: Final = 32  # what _start may push
_MAX_FRAME_BYTES: Final = 1 << 23  # a frame pointer further off than a whole stack is none
_DOUBTFUL_AT_A_LEAF: Final = (Outcome.BAD_PC, Outcome.BAD_SP, Outcome.COMPLETE)


class Walk:
    def __init__(self, sites: bytes, outcome: Outcome, first_sp: i64, last_sp: i64) -> None:
        self.sites = sites  # their numbers, leaf first
        self.outcome = outcome
        self.first_sp = first_sp
        self.last_sp = last_sp


class Unwinder:
    """The CPU belongs to the sample, so there is a walker for each."""

    def __init__(self, methods: frozenset[str] = frozenset(METHODS)) -> None:
        self.table = SiteTable()
        self._walkers = {
            n: _Walker(arch, methods, self.table) for n, arch in BY_ELF_MACHINE.items()
        }

    def walk(self, sample: Sample, space: AddressSpace) -> Walk:
        walker = self._walkers.get(sample.machine)
        if walker is not None:
            return walker.walk(sample, space)
        has_none = sample.machine == NO_USER_STACK
        return Walk(b"", Outcome.KERNEL_ONLY if has_none else Outcome.UNSUPPORTED_CPU, 0, 0)

    def forget(self, image: Image) -> list[Site]:
        """Drops all that is known of an image, and returns its sites."""
        sites = [site for walker in self._walkers.values() for site in walker.forget(image)]
        self.table.retire(sites)
        return sites

    def keep_only(self, numbers: set[int]) -> None:
        """Drops all other sites."""
        for walker in self._walkers.values():
            walker.keep_only(numbers)
        self.table.keep_only(numbers)


class _Walker:
    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self._arch = arch
        self._word_size: i64 = arch.word_size
        self._return_register: i64 = arch.return_register
        self._methods = methods
        self._table = table
        self._stepper = Stepper(arch)
        self._sites_by_image: dict[Image, ImageSites] = {}
        self._sp: i64 = 0  # of the last frame recorded

    def walk(self, sample: Sample, space: AddressSpace) -> Walk:
        walk = self._walk(sample, space)
        if len(walk.sites) == _SITE_BYTES and walk.outcome in _DOUBTFUL_AT_A_LEAF:
            return self._overrule_leaf(sample, space) or walk
        return walk

    def forget(self, image: Image) -> list[Site]:
        sites = self._sites_by_image.pop(image, None)
        return sites.all() if sites else []

    def keep_only(self, numbers: set[int]) -> None:
        for sites in self._sites_by_image.values():
            sites.keep_only(numbers)

    def _walk(self, sample: Sample, space: AddressSpace) -> Walk:
        stepper = self._stepper
        stepper.start(sample)
        first_sp = self._sp = stepper.registers.values[stepper.sp_register]
        frames = BytesWriter()
        outcome = self._record_frames(sample, space, frames)
        return Walk(frames.getvalue(), outcome, first_sp, self._sp)

    def _overrule_leaf(self, sample: Sample, space: AddressSpace) -> Walk | None:
        """Assembly can have a wrong table. The code replaces it only by reaching the root."""
        stepper = self._stepper
        stepper.start(sample)
        pc = stepper.registers.values[stepper.pc_register]
        mapping = space.find(pc)
        if mapping is None:
            return None
        sites, offset = self._sites_in(space, mapping), pc + mapping.to_offset
        site = sites.interrupted_at(offset)
        by_table, by_code = site.rule, sites.second_opinion(site, offset)
        if by_code is None:
            return None
        site.rule = by_code
        walk = self._walk(sample, space)
        if walk.outcome is not Outcome.COMPLETE or len(walk.sites) == _SITE_BYTES:
            site.rule, site.failure = by_table, None
            return None
        site.refusals = {"dwarf": Outcome.TABLE_DISAGREES}
        return walk

    def _record_frames(self, sample: Sample, space: AddressSpace, frames: BytesWriter) -> Outcome:
        stepper, stack = self._stepper, Stack(sample, self._word_size)
        values = stepper.registers.values
        pc = values[stepper.pc_register]
        mapping = space.find(pc)
        if mapping is None:
            if sample.kernel_stack and not space.has_run:
                return Outcome.KERNEL_ONLY  # the end of exec, with the old program's registers
            write_i32_le(frames, self._table.unmapped(pc).number)
            return Outcome.BAD_PC
        space.has_run = True
        sites = self._sites_in(space, mapping)
        site = sites.interrupted_at(pc + mapping.to_offset)
        is_interrupted = True
        if mapping.start == space.return_trap:
            write_i32_le(frames, site.number)
            return Outcome.PROBED
        if site.may_be_newborn and values[self._arch.syscall_result] == 0:
            write_i32_le(frames, site.number)
            return Outcome.COMPLETE

        for _ in range(MAX_FRAMES):
            write_i32_le(frames, site.number)
            if not is_interrupted and self._is_entry_frame(site, sample):
                return Outcome.COMPLETE
            rule = site.rule
            outcome = stepper.step(rule, stack, site.address)
            if outcome is not None:
                return self._explain(outcome, site, sample)

            # A leaf may keep nothing on the stack, nor need a function that keeps its return
            # address in a spare register. A signal may change stacks.
            may_be_empty = is_interrupted or rule.return_register != self._return_register
            pc, sp = values[stepper.pc_register], values[stepper.sp_register]
            if sp < self._sp + (0 if may_be_empty else 1) and not rule.is_signal_frame:
                return self._explain(Outcome.BAD_SP, site, sample)
            is_interrupted = rule.is_signal_frame
            if pc == space.return_trap:
                pc = values[stepper.pc_register] = self._hidden_return(sample, sp)
                if not pc:
                    return Outcome.PROBED

            instruction = pc if is_interrupted else pc - 1
            if not mapping.start <= instruction < mapping.end:
                mapping = space.find(instruction)
                if mapping is None:
                    return self._explain(Outcome.BAD_PC, site, sample)
                sites = self._sites_in(space, mapping)
            offset = pc + mapping.to_offset
            caller = (
                sites.interrupted_at(offset) if is_interrupted else sites.caller_of(site, offset)
            )
            if stepper.has_guessed and not sites.is_believable(caller):
                return self._explain(Outcome.BAD_PC, site, sample)
            site.steps += 1
            site, self._sp = caller, sp
        return Outcome.TOO_DEEP

    def _hidden_return(self, sample: Sample, callers_sp: i64) -> i64:
        """The true one, of the function that has just been unwound. 0 if it is not known."""
        pairs = sample.hidden_returns
        for position in range(0, len(pairs) - 15, 16):
            if 0 <= callers_sp - read_i64_le(pairs, position) <= self._word_size:
                return read_i64_le(pairs, position + 8)
        return 0

    def _is_entry_frame(self, site: Site, sample: Sample) -> bool:
        return site.is_entry_code and -8 <= sample.initial_sp - self._sp <= _ENTRY_FRAME_BYTES

    def _explain(self, outcome: Outcome, site: Site, sample: Sample) -> Outcome:
        """What it means that `site` leads to no caller."""
        # Entry code has no return address. Where one would be, the kernel has put argc.
        cfa = self._stepper.cfa
        is_at_argc = 0 < sample.initial_sp == cfa - self._word_size
        if self._is_entry_frame(site, sample) or (is_at_argc and not site.rule.is_frame_record):
            return Outcome.COMPLETE
        if outcome is Outcome.COPY_LIMIT and self._sp > sample.cut_at:
            outcome = Outcome.STACK_UNREADABLE  # a signal frame has led to another stack
        # If a guess fails, the cause is whatever made us guess, unless the copy just ran out.
        is_cut = outcome is Outcome.COPY_LIMIT and cfa - self._sp < _MAX_FRAME_BYTES
        # Or has a hole: what was read off the code and counts from SP seldom misses the stack.
        is_hole = (
            outcome is Outcome.STACK_UNREADABLE
            and site.rule.base == self._arch.sp
            and cfa <= sample.initial_sp
        )
        if is_cut or is_hole or not site.rule.is_guess:
            return outcome
        site.failure = Outcome.BAD_FP if site.rule.is_frame_record else outcome
        return root_cause(site.refusals or {}) or site.failure

    def _sites_in(self, space: AddressSpace, mapping: Mapping) -> ImageSites:
        image = space.image_of(mapping)
        sites = self._sites_by_image.get(image)
        if sites is None:
            methods = Methods(image, self._arch, self._methods)
            sites = self._sites_by_image[image] = ImageSites(
                image, self._arch, methods, self._table
            )
        return sites
