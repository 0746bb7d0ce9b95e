"""Walks a sample's stack from the leaf to the root. This is the hottest code in the profiler."""

# Compiled with mypyc.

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
from ebpfprof.unwind.outcome import METHODS, MissingFrames, Outcome, preferred_reason
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, RuleCache, Site, SiteTable
from ebpfprof.unwind.step import Stepper

_NO_RUNTIMES: Final[list[Runtime]] = []
_COMPLETE: Final = Outcome.COMPLETE  # compiled code would look the member up each time
_MAX_FRAME_BYTES: Final = 1 << 23  # the usual limit of a whole stack
_SUSPECT_AT_A_LEAF: Final = (Outcome.BAD_PC, Outcome.BAD_SP, Outcome.COMPLETE)


@mypyc_attr(acyclic=True)
class UnwindResult:
    """A sample's user stack trace, and how unwinding ended."""

    def __init__(self, sites: bytes, outcome: Outcome, first_sp: i64, last_sp: i64) -> None:
        self.sites = sites  # site numbers, leaf first
        self.outcome = outcome
        self.first_sp = first_sp
        self.last_sp = last_sp
        self.native_outcome = outcome  # a runtime may change `outcome`
        self.frame_list: FrameList | None = None  # only if a runtime merges frames
        self.missing: MissingFrames | None = None

    def has_root(self) -> bool:
        return self.native_outcome is _COMPLETE


class Unwinder:
    """Unwinds samples of any CPU: a 64-bit host also runs 32-bit code, and replays any capture."""

    def __init__(self, methods: frozenset[str] = frozenset(METHODS)) -> None:
        self.table = SiteTable()
        self._by_machine = {
            machine: ArchUnwinder(arch, methods, self.table)
            for machine, arch in BY_ELF_MACHINE.items()
        }

    def walk(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime] = _NO_RUNTIMES
    ) -> UnwindResult:
        unwinder = self._by_machine.get(sample.machine)
        if unwinder is not None:
            return unwinder.walk(sample, space, runtimes)
        if sample.lost:
            return UnwindResult(b"", Outcome.LOST, 0, 0)
        if sample.machine == NO_USER_STACK:
            return UnwindResult(b"", Outcome.KERNEL_ONLY, 0, 0)
        return UnwindResult(b"", Outcome.UNSUPPORTED_CPU, 0, 0)

    def forget(self, image: Image) -> list[Site]:
        """Drops an image's rules, and returns its sites."""
        sites: list[Site] = []
        for unwinder in self._by_machine.values():
            sites += unwinder.rule_cache.forget(image)
        self.table.retire(sites)
        return sites

    def keep_only(self, numbers: set[int]) -> None:
        """Drops all other sites."""
        for unwinder in self._by_machine.values():
            unwinder.rule_cache.keep_only(numbers)
        self.table.keep_only(numbers)


class ArchUnwinder:
    """Unwinds the samples of one CPU architecture. It applies rules, whatever method made them."""

    def __init__(self, arch: Arch, methods: frozenset[str], table: SiteTable) -> None:
        self.rule_cache = RuleCache(arch, methods, table)
        self._word_size: i64 = arch.word_size
        self._syscall_result: i64 = arch.syscall_result
        self._return_register: i64 = arch.return_register
        self._table = table
        # The state of the current walk. It is reused, to save allocations.
        self._stepper = Stepper(arch)
        self._frames = FrameListBuilder(table)
        self._runtimes: list[Runtime] = []
        self._frame_runtime: Runtime | None = None  # the one that claimed the current frame
        self._cursor: FrameCursor | None = None  # only if there are runtimes

    def walk(self, sample: Sample, space: AddressSpace, runtimes: list[Runtime]) -> UnwindResult:
        """Walks the machine's stack, and then lets the runtimes add their frames."""
        self._runtimes = runtimes
        result = self._walk_once(sample, space)
        is_native_leaf_only = len(result.sites) == SITE_BYTES and self._frame_runtime is None
        if is_native_leaf_only and result.outcome in _SUSPECT_AT_A_LEAF:
            result = self._retry_leaf_by_code(sample, space) or result
        frame_list = result.frame_list
        if frame_list is not None and frame_list.count:
            for runtime in runtimes:
                frame_list = runtime.merge_frames(sample, frame_list) or frame_list
            result.sites, result.outcome = frame_list.numbers, frame_list.outcome
            for runtime in runtimes:
                result.missing = preferred_reason(
                    result.missing, runtime.missing_frames_in(sample, frame_list)
                )
        missing = result.missing
        if missing is not None and missing.replaces(result.outcome):
            result.outcome = missing.outcome
            if missing.on_use is not None:
                missing.on_use(sample.thread)
        return result

    def _walk_once(self, sample: Sample, space: AddressSpace) -> UnwindResult:
        stepper, frames = self._stepper, self._frames
        stepper.start(sample)
        first_sp = stepper.sp()
        will_merge = any(runtime.merges_frames() for runtime in self._runtimes)
        frames.start(first_sp, will_merge)
        self._frame_runtime = None
        try:
            outcome = self._find_frames(sample, space)
        except StalledError:
            outcome = Outcome.FILE_STALLED
        frame_list = frames.frame_list(outcome) if will_merge else None
        numbers = frame_list.numbers if frame_list else frames.numbers()
        result = UnwindResult(numbers, outcome, first_sp, frames.sp)
        result.frame_list = frame_list
        if self._cursor is not None:
            result.missing, self._cursor = self._cursor.missing, None
        return result

    def _find_frames(self, sample: Sample, space: AddressSpace) -> Outcome:
        """The loop over frames."""
        self._cursor = None
        stepper, frames, stack = self._stepper, self._frames, StackMemory(sample, self._word_size)
        values = stepper.registers.values
        pc, sp = values[stepper.pc_register], frames.sp
        mapping = space.find(pc)
        if mapping is None:
            if sample.kernel_stack and not space.has_run:
                return Outcome.KERNEL_ONLY  # the end of exec, with the old program's registers
            frames.add(self._table.unmapped(pc), sp)
            return (
                Outcome.MAPPINGS_LOST if sample.time < space.mappings_lost_until else Outcome.BAD_PC
            )
        space.has_run = True
        sites = self.rule_cache.sites_in(space, mapping)
        cursor = FrameCursor(sample, stepper.registers, stack, sites) if self._runtimes else None
        self._cursor = cursor
        is_interrupted = True
        site = self._site_at(cursor, sites, pc + mapping.to_offset, None, is_interrupted)
        if mapping.start == space.uretprobe_trampoline:
            frames.add(site, sp)
            return Outcome.PROBED
        if values[self._syscall_result] == 0 and sites.follows_clone(site):
            frames.add(site, sp)
            return _COMPLETE  # a new thread, which has no caller yet

        has_tried_fast_path = False  # within the current run of plain rules
        while frames.count < MAX_FRAMES:
            frames.add(site, sp)
            if not is_interrupted and site.is_entry_frame(sample.initial_sp, frames.sp):
                return _COMPLETE
            if not site.rule.return_slot:
                has_tried_fast_path = False
            elif not has_tried_fast_path:
                has_tried_fast_path = True
                if self._fast_path(site, stack, space, mapping, sites):
                    return _COMPLETE
            runtime = self._frame_runtime
            rule = runtime.rule_for(site, cursor) if runtime and cursor else site.rule
            outcome = stepper.step(rule, stack, site.address)
            if outcome is not None:
                return self._final_outcome(outcome, site, sample)

            # SP must increase. But a leaf may have an empty frame, and so may a function that
            # keeps its return address in a spare register. A signal may switch stacks.
            may_be_empty = is_interrupted or rule.return_register != self._return_register
            pc, sp = values[stepper.pc_register], values[stepper.sp_register]
            if sp < frames.sp + (0 if may_be_empty else 1) and not (
                rule.is_signal_frame or rule.switches_stacks
            ):
                return self._final_outcome(Outcome.BAD_SP, site, sample)
            is_interrupted = rule.is_signal_frame
            if (
                pc == space.uretprobe_trampoline and pc > 0
            ):  # -1 means no trap, and is on many stacks
                pc = values[stepper.pc_register] = self._original_return_address(sample, sp)
                if not pc:
                    return Outcome.PROBED

            instruction = pc if is_interrupted else pc - 1
            if not mapping.start <= instruction < mapping.end:
                mapping = space.find(instruction)
                if mapping is None:
                    ending = self._final_outcome(Outcome.BAD_PC, site, sample)
                    may_be_lost = (
                        ending is not _COMPLETE and sample.time < space.mappings_lost_until
                    )
                    return Outcome.MAPPINGS_LOST if may_be_lost else ending
                sites = self.rule_cache.sites_in(space, mapping)
            caller = self._site_at(cursor, sites, pc + mapping.to_offset, site, is_interrupted)
            if stepper.has_guessed and caller.location is None and not sites.follows_call(caller):
                return self._final_outcome(Outcome.BAD_PC, site, sample)
            site.steps += 1
            site = caller
        return Outcome.TOO_DEEP

    def _fast_path(
        self,
        site: Site,
        stack: StackMemory,
        space: AddressSpace,
        mapping: CodeMapping,
        sites: ImageSites,
    ) -> bool:
        """Tries to reach the root from `site` by plain rules alone, as nearly every walk can.

        Plain rules need only SP and the frame pointer, so no other register is restored. At
        anything else this undoes its work and returns False. `_find_frames` then takes the same
        frames one at a time, and finds the reason for any failure.
        """
        stepper, frames, runtimes = self._stepper, self._frames, self._runtimes
        first_count, first_sp = frames.count, frames.sp
        sp, frame_pointer = stepper.sp(), stepper.frame_pointer()
        chunk = stack.chunk_with(sp, 0)
        if chunk is None or stepper.has_used_frame_record or _is_runtime_code(sites, runtimes):
            return False
        data, start, word_size = chunk.data, chunk.address, stack.word_size
        last_word: i64 = start + len(data) - word_size
        rule = site.rule
        while rule.return_slot and frames.count < MAX_FRAMES:
            base = sp if rule.base == stepper.sp_register else frame_pointer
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
            if pc <= 0 or pc == space.uretprobe_trampoline:
                break
            if not mapping.start < pc <= mapping.end:
                other = space.find(pc - 1)
                if other is None:
                    break
                mapping, sites = other, self.rule_cache.sites_in(space, other)
                if _is_runtime_code(sites, runtimes):
                    break
            site.steps += 1
            site, sp = sites.caller_of(site, pc + mapping.to_offset), cfa
            frames.add(site, sp)
            rule = site.rule
            if rule.ending is _COMPLETE or site.is_entry_frame(stack.initial_sp, sp):
                return True
        frames.roll_back(first_count, first_sp)
        return False

    def _site_at(
        self,
        cursor: FrameCursor | None,
        sites: ImageSites,
        offset: i64,
        callee: Site | None,
        is_interrupted: bool,
    ) -> Site:
        """The site of the current frame: a runtime's if one claims the frame, else the image's."""
        if cursor is not None:
            values = self._stepper.registers.values
            cursor.pc = values[self._stepper.pc_register]
            cursor.sp = values[self._stepper.sp_register]
            cursor.sites, cursor.offset = sites, offset
            cursor.callee, cursor.is_interrupted = callee, is_interrupted
            for runtime in self._runtimes:
                if site := runtime.site_at(cursor):
                    self._frame_runtime = runtime
                    self._table.intern(site)
                    return site
            self._frame_runtime = None
        if is_interrupted or callee is None:
            return sites.interrupted_at(offset)
        return sites.caller_of(callee, offset)

    def _retry_leaf_by_code(self, sample: Sample, space: AddressSpace) -> UnwindResult | None:
        """Assembly can have wrong CFI. Code analysis replaces it if that reaches the root."""
        stepper = self._stepper
        stepper.start(sample)
        pc = stepper.registers.values[stepper.pc_register]
        mapping = space.find(pc)
        if mapping is None:
            return None
        sites, offset = self.rule_cache.sites_in(space, mapping), pc + mapping.to_offset
        site = sites.interrupted_at(offset)
        by_table, by_code = site.rule, sites.alternative_rule(site, offset)
        if by_code is None:
            return None
        site.rule = by_code
        result = self._walk_once(sample, space)
        if result.outcome is not _COMPLETE or len(result.sites) == SITE_BYTES:
            site.rule, site.failure = by_table, None
            return None
        site.method_failures = {"dwarf": Outcome.TABLE_DISAGREES}
        return result

    def _original_return_address(self, sample: Sample, callers_sp: i64) -> i64:
        """The return address that a uretprobe has replaced, or 0 if it is not known."""
        pairs = sample.section(SECTION_HIDDEN_RETURNS)  # each is an SP and a return address
        for position in range(0, len(pairs) - 15, 16):
            if 0 <= callers_sp - read_i64_le(pairs, position) <= self._word_size:
                return read_i64_le(pairs, position + 8)
        return 0

    def _final_outcome(self, outcome: Outcome, site: Site, sample: Sample) -> Outcome:
        """Decides whether a site without a caller is the root, and if not, what to blame."""
        cfa, sp, rule = self._stepper.cfa, self._frames.sp, site.rule
        # Entry code has no return address. The kernel has put argc where it would be.
        is_at_argc = 0 < sample.initial_sp == cfa - self._word_size
        if site.is_entry_frame(sample.initial_sp, sp) or (is_at_argc and not rule.is_frame_record):
            return _COMPLETE
        elf = site.image.elf if site.image and sample.kernel_stack else None
        if elf and site.address == elf.entry:  # exec has set the PC, but not yet SP
            return _COMPLETE
        if outcome is Outcome.COPY_LIMIT and sp > sample.cut_at:
            outcome = Outcome.STACK_UNREADABLE  # a signal frame has led to another stack
        # A failed guess is blamed on the missing table, unless the copy ended or has a hole.
        is_truncated = outcome is Outcome.COPY_LIMIT and cfa - sp < _MAX_FRAME_BYTES
        is_hole = (
            outcome is Outcome.STACK_UNREADABLE
            and rule.base == self._stepper.sp_register  # such a guess rarely misses the stack
            and cfa <= sample.initial_sp
        )
        if is_truncated or is_hole or not rule.is_guess:
            return outcome
        site.failure = Outcome.BAD_FP if rule.is_frame_record else outcome
        return root_cause(site.method_failures or {}) or site.failure


def _is_runtime_code(sites: ImageSites, runtimes: list[Runtime]) -> bool:
    return any(runtime.handles(sites) for runtime in runtimes)
