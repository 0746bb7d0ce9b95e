"""Walks the samples of any CPU."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.events import NO_USER_STACK, SECTION_HIDDEN_RETURNS, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.unwind.frame import StackMemory, word_at
from ebpfprof.unwind.frame_list import MAX_FRAMES, SITE_BYTES, FrameList, FrameListBuilder
from ebpfprof.unwind.methods import root_cause
from ebpfprof.unwind.outcome import METHODS, MissingFrames, Outcome, preferred_gap
from ebpfprof.unwind.runtime import Cursor, Runtime
from ebpfprof.unwind.sites import ImageSites, RuleCache, Site, SiteTable
from ebpfprof.unwind.step import Stepper

_NO_RUNTIMES: Final[list[Runtime]] = []


class Unwinder:
    """The CPU belongs to the sample, so there is a walker for each."""

    def __init__(self, methods: frozenset[str] = frozenset(METHODS)) -> None:
        self.table = SiteTable()
        self._walkers = {
            n: ArchUnwinder(arch, methods, self.table) for n, arch in BY_ELF_MACHINE.items()
        }

    def walk(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime] = _NO_RUNTIMES
    ) -> UnwindResult:
        walker = self._walkers.get(sample.machine)
        if walker is not None:
            return walker.walk(sample, space, runtimes)
        if sample.lost:
            return UnwindResult(b"", Outcome.LOST, 0, 0)
        has_none = sample.machine == NO_USER_STACK
        return UnwindResult(b"", Outcome.KERNEL_ONLY if has_none else Outcome.UNSUPPORTED_CPU, 0, 0)

    def forget(self, image: Image) -> list[Site]:
        """Drops all that is known of an image, and returns its sites."""
        sites = [
            site for walker in self._walkers.values() for site in walker.rule_cache.forget(image)
        ]
        self.table.retire(sites)
        return sites

    def keep_only(self, numbers: set[int]) -> None:
        """Drops all other sites."""
        for walker in self._walkers.values():
            walker.rule_cache.keep_only(numbers)
        self.table.keep_only(numbers)


# MERGED: The walk from a sample's leaf to its root. It knows rules, and not where they come from.


_COMPLETE: Final = Outcome.COMPLETE  # compiled code would look a member up each time
_MAX_FRAME_BYTES: Final = 1 << 23  # a frame pointer further off than a whole stack is none
_DOUBTFUL_AT_A_LEAF: Final = (Outcome.BAD_PC, Outcome.BAD_SP, Outcome.COMPLETE)


@mypyc_attr(acyclic=True)
class UnwindResult:
    def __init__(self, sites: bytes, outcome: Outcome, first_sp: i64, last_sp: i64) -> None:
        self.sites = sites  # their numbers, leaf first
        self.outcome = outcome
        self.first_sp = first_sp
        self.last_sp = last_sp
        self.ending = outcome  # of the native walk; a runtime may change `outcome`
        self.frame_list: FrameList | None = None  # only for runtimes that weave
        self.gap: MissingFrames | None = None

    def has_root(self) -> bool:
        return self.ending is _COMPLETE


class ArchUnwinder:
    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self._arch = arch
        self._word_size: i64 = arch.word_size
        self._syscall_result: i64 = arch.syscall_result
        self._return_register: i64 = arch.return_register
        self._table = table
        self._stepper = Stepper(arch)
        self._found = FrameListBuilder(table)
        self.rule_cache = RuleCache(arch, methods, table)
        self._fast_unwinder = FastUnwinder(arch, self.rule_cache, self._stepper, self._found)
        self._runtimes: list[Runtime] = []
        self._owner: Runtime | None = None  # of the frame at hand
        self._cursor: Cursor | None = None  # of the walk at hand, if there are runtimes

    def walk(self, sample: Sample, space: AddressSpace, runtimes: list[Runtime]) -> UnwindResult:
        self._runtimes = runtimes
        walk = self._walk(sample, space)
        is_lone_native = len(walk.sites) == SITE_BYTES and self._owner is None
        if is_lone_native and walk.outcome in _DOUBTFUL_AT_A_LEAF:
            walk = self._overrule_leaf(sample, space) or walk
        frame_list = walk.frame_list
        if frame_list is not None and frame_list.count:
            for runtime in runtimes:
                frame_list = runtime.merge_frames(sample, frame_list) or frame_list
            walk.sites, walk.outcome = frame_list.numbers, frame_list.outcome
            for runtime in runtimes:
                walk.gap = preferred_gap(walk.gap, runtime.gap_in(sample, frame_list))
        gap = walk.gap
        if gap is not None and gap.replaces(walk.outcome):
            walk.outcome = gap.outcome
            if gap.on_use is not None:
                gap.on_use(sample.thread)
        return walk

    def _walk(self, sample: Sample, space: AddressSpace) -> UnwindResult:
        stepper = self._stepper
        stepper.start(sample)
        first_sp, found = stepper.sp(), self._found
        is_woven = any(runtime.merges_frames() for runtime in self._runtimes)
        found.start(first_sp, is_woven)
        self._owner = None
        try:
            outcome = self._find_frames(sample, space)
        except StalledError:
            outcome = Outcome.FILE_STALLED
        frame_list = found.frame_list(outcome) if is_woven else None
        walk = UnwindResult(
            frame_list.numbers if frame_list else found.numbers(), outcome, first_sp, found.sp
        )
        walk.frame_list = frame_list
        if self._cursor is not None:
            walk.gap, self._cursor = self._cursor.gap, None
        return walk

    def _overrule_leaf(self, sample: Sample, space: AddressSpace) -> UnwindResult | None:
        """Assembly can have a wrong table. The code replaces it only by reaching the root."""
        stepper = self._stepper
        stepper.start(sample)
        pc = stepper.registers.values[stepper.pc_register]
        mapping = space.find(pc)
        if mapping is None:
            return None
        sites, offset = self.rule_cache.sites_in(space, mapping), pc + mapping.to_offset
        site = sites.interrupted_at(offset)
        by_table, by_code = site.rule, sites.second_opinion(site, offset)
        if by_code is None:
            return None
        site.rule = by_code
        walk = self._walk(sample, space)
        if walk.outcome is not Outcome.COMPLETE or len(walk.sites) == SITE_BYTES:
            site.rule, site.failure = by_table, None
            return None
        site.refusals = {"dwarf": Outcome.TABLE_DISAGREES}
        return walk

    def _find_frames(self, sample: Sample, space: AddressSpace) -> Outcome:
        self._cursor = None
        stepper, found, stack = self._stepper, self._found, StackMemory(sample, self._word_size)
        values = stepper.registers.values
        pc, sp = values[stepper.pc_register], found.sp
        mapping = space.find(pc)
        if mapping is None:
            if sample.kernel_stack and not space.has_run:
                return Outcome.KERNEL_ONLY  # the end of exec, with the old program's registers
            found.add(self._table.unmapped(pc), sp)
            return Outcome.MAPPINGS_LOST if sample.time < space.doubt_until else Outcome.BAD_PC
        space.has_run = True
        sites = self.rule_cache.sites_in(space, mapping)
        offset = pc + mapping.to_offset
        cursor = Cursor(sample, stepper.registers, stack, sites) if self._runtimes else None
        self._cursor = cursor
        site = self._site_at(cursor, sites, offset, None, True)
        is_interrupted = True
        if mapping.start == space.return_trap:
            found.add(site, sp)
            return Outcome.PROBED
        if values[self._syscall_result] == 0 and sites.may_be_newborn(site):
            found.add(site, sp)
            return _COMPLETE

        has_sprinted = False  # over the frame at hand, and in vain
        while found.count < MAX_FRAMES:
            found.add(site, sp)
            if not is_interrupted and site.is_entry_frame(sample.initial_sp, found.sp):
                return _COMPLETE
            if not site.rule.return_slot:
                has_sprinted = False
            elif not has_sprinted:
                has_sprinted = True
                if self._fast_unwinder.reaches_root(
                    site, stack, space, mapping, sites, self._runtimes
                ):
                    return _COMPLETE
            owner = self._owner
            rule = owner.rule_for(site, cursor) if owner and cursor else site.rule
            outcome = stepper.step(rule, stack, site.address)
            if outcome is not None:
                return self._explain(outcome, site, sample)

            # A leaf may keep nothing on the stack, nor need a function that keeps its return
            # address in a spare register. A signal may change stacks.
            may_be_empty = is_interrupted or rule.return_register != self._return_register
            pc, sp = values[stepper.pc_register], values[stepper.sp_register]
            if sp < found.sp + (0 if may_be_empty else 1) and not (
                rule.is_signal_frame or rule.switches_stacks
            ):
                return self._explain(Outcome.BAD_SP, site, sample)
            is_interrupted = rule.is_signal_frame
            if pc == space.return_trap and pc > 0:  # -1 stands for none, and is on many stacks
                pc = values[stepper.pc_register] = self._hidden_return(sample, sp)
                if not pc:
                    return Outcome.PROBED

            instruction = pc if is_interrupted else pc - 1
            if not mapping.start <= instruction < mapping.end:
                mapping = space.find(instruction)
                if mapping is None:
                    ending = self._explain(Outcome.BAD_PC, site, sample)
                    is_in_doubt = ending is not _COMPLETE and sample.time < space.doubt_until
                    return Outcome.MAPPINGS_LOST if is_in_doubt else ending
                sites = self.rule_cache.sites_in(space, mapping)
            caller = self._site_at(cursor, sites, pc + mapping.to_offset, site, is_interrupted)
            if stepper.has_guessed and caller.location is None and not sites.is_believable(caller):
                return self._explain(Outcome.BAD_PC, site, sample)
            site.steps += 1
            site = caller
        return Outcome.TOO_DEEP

    def _site_at(
        self,
        cursor: Cursor | None,
        sites: ImageSites,
        offset: i64,
        callee: Site | None,
        is_interrupted: bool,
    ) -> Site:
        if cursor is not None:
            values = self._stepper.registers.values
            cursor.pc = values[self._stepper.pc_register]
            cursor.sp = values[self._stepper.sp_register]
            cursor.sites, cursor.offset = sites, offset
            cursor.callee, cursor.is_interrupted = callee, is_interrupted
            for runtime in self._runtimes:
                if site := runtime.site_at(cursor):
                    self._owner = runtime
                    self._table.enter(site)
                    return site
            self._owner = None
        if is_interrupted or callee is None:
            return sites.interrupted_at(offset)
        return sites.caller_of(callee, offset)

    def _hidden_return(self, sample: Sample, callers_sp: i64) -> i64:
        """The true one, of the function that has just been unwound. 0 if it is not known."""
        pairs = sample.section(SECTION_HIDDEN_RETURNS)
        for position in range(0, len(pairs) - 15, 16):
            if 0 <= callers_sp - read_i64_le(pairs, position) <= self._word_size:
                return read_i64_le(pairs, position + 8)
        return 0

    def _explain(self, outcome: Outcome, site: Site, sample: Sample) -> Outcome:
        """What it means that `site` leads to no caller."""
        # Entry code has no return address. Where one would be, the kernel has put argc.
        cfa = self._stepper.cfa
        is_at_argc = 0 < sample.initial_sp == cfa - self._word_size
        if site.is_entry_frame(sample.initial_sp, self._found.sp) or (
            is_at_argc and not site.rule.is_frame_record
        ):
            return _COMPLETE
        elf = site.image.elf if site.image and sample.kernel_stack else None
        if elf and site.address == elf.entry:  # exec has set the PC, and not yet SP
            return _COMPLETE
        if outcome is Outcome.COPY_LIMIT and self._found.sp > sample.cut_at:
            outcome = Outcome.STACK_UNREADABLE  # a signal frame has led to another stack
        # If a guess fails, the cause is whatever made us guess, unless the copy just ran out.
        is_cut = outcome is Outcome.COPY_LIMIT and cfa - self._found.sp < _MAX_FRAME_BYTES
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


# MERGED: The short way to the root, which nearly every walk takes.
#
# Of all registers, plain rules need only SP and the frame pointer, so no others are restored here.
# At anything else the sprint gives up and leaves no trace: the walker takes the same frames step by
# step, and it alone explains failures.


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
        mapping: CodeMapping,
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
