"""Walks a sample's stack from the leaf to the root. This is the hottest code in the profiler."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.events import NO_USER_STACK, SECTION_HIDDEN_RETURNS, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.unwind.entry_stubs import rule_by_entry_stub
from ebpfprof.unwind.frame import ADDRESS_LIMIT, StackMemory
from ebpfprof.unwind.frame_list import MAX_FRAMES, FrameList, FrameListBuilder
from ebpfprof.unwind.methods import PLANTED, root_cause
from ebpfprof.unwind.outcome import METHODS, MissingFrames, Outcome, preferred_reason
from ebpfprof.unwind.reuse import ROOT, LastWalk, LastWalks, NewFrames
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, RuleCache, Site, SiteTable
from ebpfprof.unwind.step import Stepper

_NO_RUNTIMES: Final[list[Runtime]] = []
_COMPLETE: Final = Outcome.COMPLETE  # compiled code would look the member up each time
_OWN_CALLERS: Final = MissingFrames(Outcome.RUNTIME_UNSUPPORTED)  # of threaded code
_MAX_FRAME_BYTES: Final = 1 << 23  # the usual limit of a whole stack
_SUSPECT_AT_A_LEAF: Final = (Outcome.BAD_PC, Outcome.BAD_SP, Outcome.COMPLETE)
_WITHOUT_RULE: Final = (Outcome.NO_TABLE, Outcome.NO_ENTRY, Outcome.CODE_UNCLEAR)
_OUTSIDE_THE_COPY: Final = (Outcome.STACK_UNREADABLE, Outcome.COPY_LIMIT)


@mypyc_attr(acyclic=True)
class UnwindResult:
    """A sample's user stack trace, and how unwinding ended. Valid until the next walk."""

    def __init__(self, frames: FrameList | None, outcome: Outcome) -> None:
        self.frames = frames
        self.outcome = outcome
        self.native_outcome = outcome  # a runtime may change `outcome`
        self.first_sp: i64 = 0
        self.last_sp: i64 = 0
        if frames is not None and frames.count:
            self.first_sp, self.last_sp = frames.sp(0), frames.sp(frames.count - 1)
        self.missing: MissingFrames | None = None

    @property
    def sites(self) -> bytes:
        """Their numbers, leaf first."""
        return self.frames.numbers() if self.frames else b""

    def depth(self) -> i64:
        return self.frames.count if self.frames else i64(0)

    def has_root(self) -> bool:
        return self.native_outcome is _COMPLETE


class Unwinder:
    """Unwinds samples of any CPU: a 64-bit host also runs 32-bit code, and replays any capture."""

    def __init__(self, methods: frozenset[str] = frozenset(METHODS)) -> None:
        self.table = SiteTable()
        self._new = NewFrames(FrameListBuilder(self.table))
        self._last_walks = LastWalks(self._new.builder)
        self._methods = methods
        self._by_machine: IntMap[ArchUnwinder] = IntMap()

    def walk(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime] = _NO_RUNTIMES
    ) -> UnwindResult:
        unwinder = self._by_machine.get(sample.machine)
        if unwinder is None and (arch := BY_ELF_MACHINE.get(sample.machine)):
            unwinder = ArchUnwinder(arch, self._methods, self._new)
            self._by_machine.put(sample.machine, unwinder)
        if unwinder is not None:
            return unwinder.walk(sample, space, runtimes, self._last_walks.of(sample))
        if sample.lost:
            return UnwindResult(None, Outcome.LOST)
        if sample.machine == NO_USER_STACK:
            return UnwindResult(None, Outcome.KERNEL_ONLY)
        return UnwindResult(None, Outcome.UNSUPPORTED_CPU)

    def forget_walks(self) -> None:
        """The next sample of each stack is walked in full."""
        self._last_walks.clear()

    def forget(self, image: Image) -> list[Site]:
        """Drops an image's rules, and returns its sites."""
        sites: list[Site] = []
        for unwinder in self._by_machine.values():
            sites += unwinder.rule_cache.forget(image)
        self.table.retire(sites)
        self.forget_walks()
        return sites

    def keep_only(self, numbers: set[int]) -> None:
        """Drops all other sites."""
        for unwinder in self._by_machine.values():
            unwinder.rule_cache.keep_only(numbers)
        self.table.keep_only(numbers)
        self.forget_walks()


class ArchUnwinder:
    """Unwinds the samples of one CPU architecture. It applies rules, whatever method made them."""

    def __init__(self, arch: Arch, methods: frozenset[str], new: NewFrames) -> None:
        self._arch = arch
        self._table = new.builder.table
        self.rule_cache = RuleCache(arch, methods, self._table)
        self._word_size: i64 = arch.word_size
        self._syscall_result: i64 = arch.syscall_result
        self._return_register: i64 = arch.return_register
        # The state of the current walk. It is reused, to save allocations.
        self._stepper = Stepper(arch)
        self._stack = StackMemory(arch.word_size)
        self._new = new
        self._runtimes: list[Runtime] = []
        self._frame_runtime: Runtime | None = None  # the one that claimed the current frame
        self._cursor: FrameCursor | None = None  # only if there are runtimes

    def walk(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime], last: LastWalk
    ) -> UnwindResult:
        """Walks the machine's stack, and then lets the runtimes add their frames."""
        self._runtimes = runtimes
        changes = space.changes
        result = self._walk_once(sample, space, last)
        if space.changes != changes:  # a runtime has recognized moved text
            result = self._walk_once(sample, space, last)
        is_native_leaf_only = last.frames.count == 1 and self._frame_runtime is None
        if is_native_leaf_only and result.outcome in _SUSPECT_AT_A_LEAF:
            result = self._retry_leaf_by_code(sample, space, last) or result
        if result.outcome is not _COMPLETE and self._frame_runtime is None:
            result = self._retry_as_threaded_code(sample, space, last, result.outcome) or result
        frames = last.frames
        frames.count_steps()
        if frames.count and any(runtime.merges_frames() for runtime in runtimes):
            for runtime in runtimes:
                frames = runtime.merge_frames(sample, frames) or frames
            result.frames, result.outcome = frames, frames.outcome
            for runtime in runtimes:
                result.missing = preferred_reason(
                    result.missing, runtime.missing_frames_in(sample, frames)
                )
        missing = result.missing
        if missing is not None and missing.replaces(result.outcome):
            result.outcome = missing.outcome
            if missing.on_use is not None:
                missing.on_use(sample.thread)
        return result

    def _walk_once(self, sample: Sample, space: AddressSpace, last: LastWalk) -> UnwindResult:
        stepper = self._stepper
        stepper.start(sample)
        stack = self._stack
        stack.start(sample)
        stack.prefetch(stepper.sp())
        last.start(sample, space, self._runtimes, stack)
        self._new.start(last.frames)
        self._frame_runtime = None
        try:
            outcome = self._find_frames(sample, space, last)
        except StalledError:
            outcome = Outcome.FILE_STALLED
        result = UnwindResult(last.finish(self._new, outcome, stepper.sp_register), outcome)
        if self._cursor is not None:
            result.missing, self._cursor = self._cursor.missing, None
        return result

    def _find_frames(self, sample: Sample, space: AddressSpace, last: LastWalk) -> Outcome:
        """The loop over frames."""
        self._cursor = None
        stepper, new, stack = self._stepper, self._new, self._stack
        values = stepper.registers.values
        pc, sp = values[stepper.pc_register], stepper.sp()
        mapping = space.find(pc)
        if mapping is None:
            if sample.kernel_stack and not space.has_run:
                return Outcome.KERNEL_ONLY  # the end of exec, with the old program's registers
            new.add(self._table.unmapped(pc), sp)
            return (
                Outcome.MAPPINGS_LOST if sample.time < space.mappings_lost_until else Outcome.BAD_PC
            )
        space.has_run = True
        sites = self.rule_cache.sites_in(space, mapping)
        cursor: FrameCursor | None = None
        if self._runtimes:
            cursor = FrameCursor(sample, stepper.registers, stack, sites, space, self.rule_cache)
            self._cursor = cursor
        is_interrupted = True
        site = self._site_at(cursor, sites, pc + mapping.to_offset, None, is_interrupted)
        if mapping.start == space.uretprobe_trampoline:
            new.add(site, sp)
            return Outcome.PROBED
        if values[self._syscall_result] == 0 and sites.follows_clone(site):
            new.add(site, sp)
            return _COMPLETE  # a new thread, which has no caller yet

        is_native = not _is_runtime_code(sites, self._runtimes)
        has_tried_fast_path = False  # within the current run of plain rules
        while new.builder.count < MAX_FRAMES:
            new.add(site, sp)
            if not is_interrupted and site.is_entry_frame(sample.initial_sp, sp):
                self._note_if_repeatable(pc, ROOT, is_native)
                return _COMPLETE
            runtime = self._frame_runtime
            rule = (
                site.rule if runtime is None or cursor is None else runtime.rule_for(site, cursor)
            )
            if not is_interrupted:
                is_own = rule is site.rule
                is_root = is_own and rule.ending is _COMPLETE
                self._note_if_repeatable(pc, ROOT if is_root else rule, is_native and is_own)
                if last.join(new):
                    return _COMPLETE
            if not site.rule.is_plain:
                has_tried_fast_path = False
            elif is_native and not has_tried_fast_path:
                has_tried_fast_path = True
                if self._fast_path(site, space, mapping, sites, last):
                    return _COMPLETE
            outcome = stepper.step(rule, stack, site.address)
            if outcome is not None:
                if rule is PLANTED and self._is_fiber_root(1):
                    return _COMPLETE
                return self._final_outcome(outcome, site, sample)

            # SP must increase. But a leaf may have an empty frame, and so may a function that
            # keeps its return address in a spare register. A signal may switch stacks.
            may_be_empty = is_interrupted or rule.return_register != self._return_register
            lowest_sp = sp if may_be_empty else sp + 1
            pc, sp = values[stepper.pc_register], values[stepper.sp_register]
            if sp < lowest_sp and not (rule.is_signal_frame or rule.switches_stacks):
                return self._final_outcome(Outcome.BAD_SP, site, sample)
            is_interrupted = rule.is_signal_frame
            if pc > 0 and pc == space.uretprobe_trampoline:  # -1 means none, and is on many stacks
                new.set_unrepeatable()
                pc = values[stepper.pc_register] = self._original_return_address(sample, sp)
                if not pc:
                    return Outcome.PROBED

            instruction = pc if is_interrupted else pc - 1
            if not mapping.start <= instruction < mapping.end:
                mapping = space.find(instruction)
                if mapping is None:
                    if pc == 0 and not is_interrupted and self._is_fiber_root(0):
                        return _COMPLETE
                    ending = self._final_outcome(Outcome.BAD_PC, site, sample)
                    may_be_lost = (
                        ending is not _COMPLETE and sample.time < space.mappings_lost_until
                    )
                    return Outcome.MAPPINGS_LOST if may_be_lost else ending
                sites = self.rule_cache.sites_in(space, mapping)
                is_native = not _is_runtime_code(sites, self._runtimes)
            caller = self._site_at(cursor, sites, pc + mapping.to_offset, site, is_interrupted)
            if stepper.has_guessed and caller.location is None and not sites.follows_call(caller):
                return self._final_outcome(Outcome.BAD_PC, site, sample)
            site = caller
        return Outcome.TOO_DEEP

    def _fast_path(
        self,
        site: Site,
        space: AddressSpace,
        mapping: CodeMapping,
        sites: ImageSites,
        last: LastWalk,
    ) -> bool:
        """Tries to reach the root or the last walk by plain rules alone, as nearly every walk can.

        Plain rules need only SP and the frame pointer, so no other register is restored. At
        anything else this undoes its work and returns False. `_find_frames` then takes the same
        frames one at a time, and finds the reason for any failure.
        """
        stepper, new, stack = self._stepper, self._new, self._stack
        first_count = new.builder.count
        sp, frame_pointer = stepper.sp(), stepper.frame_pointer()
        if stepper.has_used_frame_record:
            return False
        rule = site.rule
        while new.builder.count < MAX_FRAMES:
            base = sp if rule.base == stepper.sp_register else frame_pointer
            if not 0 < base < ADDRESS_LIMIT:
                break
            cfa = base + rule.size
            if cfa <= sp or not stack.has_word(cfa + rule.return_slot):
                break
            pc = stack.word(cfa + rule.return_slot) & stepper.address_mask
            if rule.frame_pointer_slot:
                if not stack.has_word(cfa + rule.frame_pointer_slot):
                    break
                frame_pointer = stack.word(cfa + rule.frame_pointer_slot)
            if pc <= 0 or pc == space.uretprobe_trampoline:
                break
            if not mapping.start < pc <= mapping.end:
                other = space.find(pc - 1)
                if other is None:
                    break
                mapping, sites = other, self.rule_cache.sites_in(space, other)
                if _is_runtime_code(sites, self._runtimes):
                    break
            site, sp = sites.caller_of(site, pc + mapping.to_offset), cfa
            new.add(site, sp)
            rule = site.rule
            if rule.ending is _COMPLETE or site.is_entry_frame(stack.initial_sp, sp):
                new.set_repeatable(pc, frame_pointer, ROOT)
                return True
            if not rule.is_plain:
                break
            new.set_repeatable(pc, frame_pointer, rule)
            if last.join(new):
                return True
        new.builder.count = first_count
        return False

    def _note_if_repeatable(self, pc: i64, rule: Rule, is_native: bool) -> None:
        new, stepper, cursor = self._new, self._stepper, self._cursor
        until = i64(0) if cursor is None or cursor.is_marked else cursor.repeatable_until
        if (until == 0 and not is_native) or (rule.return_slot == 0 and rule is not ROOT):
            return
        if stepper.has_used_frame_record:
            if not stepper.has_exact_frame_records():
                return
            pc = -pc  # more of its callers are guesses, so it matches only another such walk
        new.set_repeatable(pc, stepper.frame_pointer(), rule)
        if until and until < new.valid_until:
            new.valid_until = until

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
            cursor.repeatable_until, cursor.is_marked = 0, False
            for runtime in self._runtimes:
                if site := runtime.site_at(cursor):
                    self._frame_runtime = runtime
                    self._table.intern(site)
                    return site
            self._frame_runtime = None
        if is_interrupted or callee is None:
            return sites.interrupted_at(offset)
        return sites.caller_of(callee, offset)

    def _retry_leaf_by_code(
        self, sample: Sample, space: AddressSpace, last: LastWalk
    ) -> UnwindResult | None:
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
        result = self._walk_once(sample, space, last)
        if result.outcome is not _COMPLETE or result.depth() == 1:
            site.rule, site.failure = by_table, None
            return self._walk_once(sample, space, last)
        site.method_failures = {"dwarf": Outcome.TABLE_DISAGREES}
        return result

    def _retry_as_threaded_code(
        self, sample: Sample, space: AddressSpace, last: LastWalk, outcome: Outcome
    ) -> UnwindResult | None:
        """Such code has no table, or one for a second stack that is not copied, as GHC's is."""
        frames = last.frames
        if not frames.count:
            return None
        site, sp = frames.site(frames.count - 1), frames.sp(frames.count - 1)
        has_second_stack = (
            outcome in _OUTSIDE_THE_COPY
            and site.rule.method == "dwarf"
            and not 0 <= self._stepper.cfa - sp < _MAX_FRAME_BYTES
        )
        sites = self.rule_cache.sites_of(site)
        if sites is None or not (outcome in _WITHOUT_RULE or has_second_stack):
            return None
        try:
            change = sites.sp_change_until_jump(site)
            if change is None or not 0 < sp < ADDRESS_LIMIT or abs(change) > _MAX_FRAME_BYTES:
                return None
            rule = rule_by_entry_stub(self.rule_cache, self._arch, space, self._stack, sp, change)
        except StalledError:
            return None
        if rule is None:
            return None
        site.rule, site.failure, site.missing = rule, None, _OWN_CALLERS
        return self._walk_once(sample, space, last)

    def _is_fiber_root(self, planted_frames: i64) -> bool:
        """A fiber's first function returns to 0, or to the start of a function.

        A wrong rule can find such a word too. So the rule must be a table's, and must belong to
        a true return address or agree with the instructions.
        """
        builder = self._new.builder
        index = builder.count - 1 - planted_frames
        if index < 0 or self._stepper.has_guessed:
            return False
        site = self._table.sites[builder.numbers[index]]
        sites = self.rule_cache.sites_of(site)
        if sites is None or site.rule.method != "dwarf" or site.rule.is_signal_frame:
            return False
        return sites.is_confirmed_by_code(site) if site.offset < 0 else sites.follows_call(site)

    def _original_return_address(self, sample: Sample, callers_sp: i64) -> i64:
        """The return address that a uretprobe has replaced, or 0 if it is not known."""
        pairs = sample.section(SECTION_HIDDEN_RETURNS)  # each is an SP and a return address
        for position in range(0, len(pairs) - 15, 16):
            if 0 <= callers_sp - read_i64_le(pairs, position) <= self._word_size:
                return read_i64_le(pairs, position + 8)
        return 0

    def _final_outcome(self, outcome: Outcome, site: Site, sample: Sample) -> Outcome:
        """Decides whether a site without a caller is the root, and if not, what to blame."""
        cfa, sp, rule = self._stepper.cfa, self._new.sp(), site.rule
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
