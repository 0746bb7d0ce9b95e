"""The bound on the work of one question.

It counts work and not time, and is charged whether or not a cache spares that work. So a
question has one answer, in a live recording as in its replay.
"""

# Compiled with mypyc.

import heapq
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Final, NamedTuple

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions.effects import (
    CALLS,
    Assign,
    Convention,
    Decoder,
    Flow,
    Instruction,
    Load,
    Store,
)
from ebpfprof.unwind.analysis.machine import MachineState, SymbolicValue

STEPS_PER_QUESTION: Final = 40_000  # a step is about the work of following one instruction


class OverBudgetError(Exception):
    pass


class StepBudget:
    def __init__(self) -> None:
        self.left = STEPS_PER_QUESTION

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise OverBudgetError


# MERGED: One file's instructions, decoded on first need.


_PAGE_BYTES: Final = 4096
_CLEAN_UP_REACH = 8
_CACHED_PAGES = 64
_CACHED_INSTRUCTIONS = 16384


class _Pages:
    def __init__(self, read: ReadCode) -> None:
        self._read_file = read
        self._page = lru_cache(_CACHED_PAGES)(read)

    def read(self, address: int, size: int) -> bytes:
        if address < 0:
            return b""
        offset = address % _PAGE_BYTES
        code = self._page(address - offset, _PAGE_BYTES)[offset : offset + size]
        return code if len(code) == size else self._read_file(address, size)


class CodeReader:
    def __init__(self, decoder: Decoder, read: ReadCode) -> None:
        self.convention = decoder.convention
        pages = _Pages(read)
        self.at = lru_cache(_CACHED_INSTRUCTIONS)(partial(decoder.decode, pages.read))
        self.prologues = partial(decoder.prologues, pages.read)

    def call_before(self, return_address: int) -> Instruction:
        """A call that looking back does not find is taken to be an ordinary, indirect one."""
        for size in self.convention.call_sizes:
            call = self.at(return_address - size)
            if call is not None and call.flow in CALLS and call.end == return_address:
                return call
        return Instruction(return_address, flow=Flow.CALL)

    def looks_final(self, call: Instruction, follows_push: bool) -> bool:
        """Whether padding follows it, or nothing takes off the arguments that were pushed."""
        following = self.at(call.end)
        if following is None or following.flow is Flow.PADDING:
            return True
        if not (follows_push and self.convention.call_pushes):
            return False
        for _ in range(_CLEAN_UP_REACH):
            if following is None or following.flow is not Flow.NEXT:
                break
            if change := self._sp_change(following):
                return change < 0
            following = self.at(following.end)
        return True

    def is_in_conditional_epilogue(self, pc: int) -> bool:
        """After `addeq sp, #8` and before `popeq {pc}`, only the flags tell where the frame is."""
        for start in range(pc - self.convention.conditional_reach, pc, 2):
            opening = self.at(start)
            if opening and opening.flow is Flow.NEXT and (opening.bypass or pc) > pc:
                address, has_moved_sp = start, False
                while address < pc and (instruction := self.at(address)):
                    has_moved_sp |= self._sp_change(instruction) != 0
                    address = instruction.end
                if has_moved_sp and address == pc:
                    return True
        return False

    def _sp_change(self, instruction: Instruction) -> int:
        """Taking SP from another register counts as a small rise."""
        sp = self.convention.sp
        moves = [each for each in instruction.effects if isinstance(each, Assign)]
        return sum(each.offset if each.source == sp else 1 for each in moves if each.target == sp)


# MERGED: Follows the ways that control can take from an address, the most trustworthy first.
#
# The one thing that code does not tell is whether a call returns. If it does not, what follows
# it is another block, or another function, and the stack there is not what the path makes it.
# So every call on a path adds to the doubt about that path.


_DOUBT_PER_CALL: Final = 1
_DOUBT_PER_PADDING: Final = 2
_DOUBT_IF_FINAL_LOOKING: Final = 32
_MOST_ARRIVALS: Final = 3
_SLOTS_PER_STEP: Final = 64  # a machine's memory is copied and searched as it runs


class CallSite:
    def __init__(self, instruction: Instruction, sp: SymbolicValue) -> None:
        self.instruction = instruction
        self.sp = sp


class CodePath:
    def __init__(self, address: int, machine: MachineState) -> None:
        self.address = address
        self.machine = machine
        self.calls: tuple[CallSite, ...] = ()
        self.doubt = 0
        self.has_pushed = False  # and neither called nor moved SP otherwise since
        self.declined: int | None = None  # the bypass whose condition this path takes to hold

    @property
    def is_doubtful(self) -> bool:
        return self.doubt >= _DOUBT_IF_FINAL_LOOKING

    def fork(self, address: int) -> "CodePath":
        twin = CodePath(address, self.machine.copy())
        twin.calls, twin.doubt, twin.has_pushed = self.calls, self.doubt, self.has_pushed
        return twin

    def after_exit(self, instruction: Instruction) -> MachineState:
        """The machine once this return, or tail call, has led back to the caller."""
        machine, convention = self.machine.copy(), self.machine.convention
        effects, sp = instruction.effects, convention.sp
        if convention.call_pushes:
            effects += (
                Load(convention.return_register, sp, 0),
                Assign(sp, sp, convention.word_size),
            )
        for effect in effects:
            machine.apply(effect, self.address)
        return machine


PathStep = tuple[CodePath, Instruction]


class CalleeSummary(NamedTuple):
    returns: bool | None = None  # None if there is no telling
    popped_arguments: int = 0
    is_leaf: bool = False  # as far as was seen
    steps: int = 0  # that it took to find out


UNKNOWN_CALLEE: Final = CalleeSummary()


class PathSearch:
    def __init__(
        self,
        code: CodeReader,
        budget: StepBudget,
        callee_of: Callable[[Instruction], CalleeSummary],
        steps: int,
    ) -> None:
        self.watched: tuple[int | None, ...] = ()  # addresses
        self.blocks: dict[int, list[CodePath]] | None = None  # if wanted: the paths that enter each
        self.steps_left = steps
        self.sp_drifts = False  # a loop moves SP, as those do that probe a large frame
        self.sp_sources: set[int] = set()  # the registers that SP has been set from
        self._code = code
        self._budget = budget
        self._callee_of = callee_of
        self._queue: list[tuple[int, int, CodePath]] = []
        self._arrivals: dict[int, list[tuple[SymbolicValue, tuple[CallSite, ...]]]] = {}
        self._added = 0

    def has_reached(self, address: int) -> bool:
        return address in self._arrivals

    def add(self, path: CodePath) -> None:
        if self._is_new(path, path.address):
            self._enqueue(path)

    def add_after_call(self, path: CodePath, call: Instruction) -> None:
        if call.flow is Flow.HELPER_CALL:
            if self._is_next_prologue(path, call):
                return
            self._budget.spend(len(call.effects))
            self._apply(path, call)
        else:
            if call.flow is Flow.FINAL_CALL or (callee := self._callee_of(call)).returns is False:
                return
            path.doubt += _DOUBT_PER_CALL
            if self._code.looks_final(call, path.has_pushed):
                path.doubt += _DOUBT_IF_FINAL_LOOKING
            path.has_pushed = False
            path.calls += (CallSite(call, path.machine.sp),)
            path.machine.call()
            if callee.popped_arguments:
                sp = self._code.convention.sp
                path.machine.apply(Assign(sp, sp, callee.popped_arguments), path.address)
        path.address = call.end
        self.add(path)

    def __iter__(self) -> Iterator[PathStep]:
        """Each path, each time that it is at a watched address or may do other than run on."""
        while self._queue and self.steps_left:
            path = heapq.heappop(self._queue)[2]
            if self.blocks is not None:
                self.blocks.setdefault(path.address, []).append(path.fork(path.address))
            while instruction := self._run_straight(path):
                yield path, instruction
                if not self._advance(path, instruction):
                    break

    def _run_straight(self, path: CodePath) -> Instruction | None:
        """Up to the next instruction of note. Most of all time is spent here."""
        at, steps, runs_on, watched = self._code.at, self.steps_left, Flow.NEXT, self.watched
        noted = None
        while steps and (instruction := at(path.address)):
            steps -= 1
            if instruction.flow is not runs_on or instruction.bypass or path.address in watched:
                noted = instruction
                break
            if not self._run(path, instruction):
                break
        cost = 1 + len(path.machine.memory) // _SLOTS_PER_STEP
        self._budget.spend(cost * (self.steps_left - steps))
        self.steps_left = steps
        return noted

    def _advance(self, path: CodePath, instruction: Instruction) -> bool:
        """Returns whether the path goes straight on."""
        flow, bypass = instruction.flow, instruction.bypass
        if flow is Flow.JUMP or flow is Flow.COMPUTED_JUMP:
            self._budget.spend(len(instruction.targets))
            for target in instruction.targets:
                self._branch(path, target)
        if bypass is not None and bypass != path.declined:
            path.declined = bypass
            self._branch(path, bypass)
        if flow is Flow.JUMP:
            return False
        if flow is Flow.NEXT:
            return self._run(path, instruction)
        if flow is Flow.CALL or flow is Flow.HELPER_CALL:
            self.add_after_call(path, instruction)
        elif flow is Flow.PADDING:  # may end a function, or be a call that the linker took out
            path.address = instruction.end
            path.doubt += _DOUBT_PER_PADDING
            self.add(path)
        return False

    def _branch(self, path: CodePath, address: int) -> None:
        if self._is_new(path, address):
            self._enqueue(path.fork(address))

    def _enqueue(self, path: CodePath) -> None:
        self._added += 1
        heapq.heappush(self._queue, (path.doubt, -self._added, path))

    def _run(self, path: CodePath, instruction: Instruction) -> bool:
        """Returns whether the path lives on."""
        if path.machine.has_lost_link and self._is_next_prologue(path, instruction):
            return False
        self._apply(path, instruction)
        end = path.address = instruction.end
        return (end not in self._arrivals and end not in self.watched) or self._is_new(path, end)

    def _is_next_prologue(self, path: CodePath, instruction: Instruction) -> bool:
        """Only a function's start saves the link register, and no call comes before that."""
        link = self._code.convention.return_register
        for effect in instruction.effects:
            if effect[0] == link:
                return isinstance(effect, Store) and path.machine.has_lost_link
        return False

    def _apply(self, path: CodePath, instruction: Instruction) -> None:
        sp = self._code.convention.sp
        for effect in instruction.effects:
            if effect[0] == sp and not isinstance(effect, Store):
                self.sp_sources.add(effect[1])
                path.has_pushed = any(isinstance(each, Store) for each in instruction.effects)
            path.machine.apply(effect, path.address)

    def _is_new(self, path: CodePath, address: int) -> bool:
        """A second arrival counts if its SP differs: one of the two came past a final call."""
        sp = path.machine.sp
        arrivals = self._arrivals.setdefault(address, [])
        for earlier_sp, earlier_calls in arrivals:
            if earlier_sp == sp:
                return False
            if earlier_sp.origin == sp.origin and earlier_calls is path.calls:
                self.sp_drifts = True
                return False
        if len(arrivals) == _MOST_ARRIVALS:
            return False
        arrivals.append((sp, path.calls))
        return True


# MERGED: What a look into a called function tells about the call.


_STEPS = 300
_CALLS_PER_STEP = 16
_CACHED_CALLEES = 4096


def callee_cache(code: CodeReader) -> Callable[[int], CalleeSummary]:
    return lru_cache(_CACHED_CALLEES)(partial(_study, code))


class QueryContext:
    """Those that one question meets. It pays for each of them once."""

    def __init__(self, code: CodeReader, cache: Callable[[int], CalleeSummary]) -> None:
        self.budget = StepBudget()
        self._code = code
        self._convention = code.convention
        self._cache = cache
        self._paid_for: dict[int, CalleeSummary] = {}

    def search(self, steps: int) -> PathSearch:
        return PathSearch(self._code, self.budget, self._glance_at, steps)

    def _glance_at(self, call: Instruction) -> CalleeSummary:
        """Looks only where calls move SP. Elsewhere the answer seldom matters, and costs."""
        return self._of(call) if self._convention.passes_on_stack else UNKNOWN_CALLEE

    def is_aligned(self, call: CallSite, cfa: SymbolicValue) -> bool:
        distance = cfa.offset - call.sp.offset
        return call.sp.origin != cfa.origin or distance % self._convention.stack_alignment == 0

    def are_plausible(self, calls: tuple[CallSite, ...], cfa: SymbolicValue) -> bool:
        """Whether a frame with this CFA would make these calls.

        A misaligned call betrays a path that has strayed into another function, unless the
        callee is in the same file: then the compiler may have known that it does not mind.
        """
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(self.is_aligned(call, cfa) or self._may_not_mind(call, cfa) for call in calls)

    def may_all_return(self, calls: tuple[CallSite, ...]) -> bool:
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(self._of(call.instruction).returns is not False for call in calls)

    def _may_not_mind(self, call: CallSite, cfa: SymbolicValue) -> bool:
        callee = self._of(call.instruction)
        # To run on into the next function is to find that this one has no frame at all.
        is_frameless = cfa.offset - call.sp.offset <= self._convention.word_size
        if is_frameless and self._code.looks_final(call.instruction, follows_push=False):
            return callee.is_leaf
        return callee.returns is True

    def _of(self, call: Instruction) -> CalleeSummary:
        if not call.targets:
            return UNKNOWN_CALLEE
        start = call.targets[0]
        callee = self._paid_for.get(start)
        if callee is None:
            callee = self._paid_for[start] = self._cache(start)
            self.budget.spend(callee.steps)
        return callee


def _study(code: CodeReader, start: int) -> CalleeSummary:
    search = PathSearch(code, StepBudget(), lambda call: UNKNOWN_CALLEE, _STEPS)
    search.add(entering(code.convention, start))
    is_leaf, may_return = True, code.at(start) is None
    for path, instruction in search:
        if instruction.flow is Flow.RETURN and is_balanced(path, instruction):
            return CalleeSummary(
                True, instruction.popped_arguments, is_leaf, _STEPS - search.steps_left
            )
        is_leaf &= instruction.flow is not Flow.CALL
        may_return |= instruction.flow in (Flow.COMPUTED_JUMP, Flow.TAIL_CALL)
    returns = None if may_return or not search.steps_left else False
    return CalleeSummary(returns, steps=_STEPS - search.steps_left)


def entry_cfa(convention: Convention) -> SymbolicValue:
    return SymbolicValue(convention.sp, convention.word_size if convention.call_pushes else 0)


def entering(convention: Convention, start: int) -> CodePath:
    machine = MachineState(convention)
    if convention.call_pushes:
        machine.memory[machine.sp] = SymbolicValue(convention.return_register)
    return CodePath(start, machine)


def is_balanced(path: CodePath, instruction: Instruction) -> bool:
    """Whether this exit takes down just what was built, and goes back where the call came from."""
    machine, convention = path.after_exit(instruction), path.machine.convention
    link = convention.return_register
    return machine.sp == entry_cfa(convention) and machine.registers[link] == SymbolicValue(link)
