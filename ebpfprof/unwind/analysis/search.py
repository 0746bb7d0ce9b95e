"""Follows the control flow from an address, the most reliable path first.

The code does not show whether a call returns. If it does not, another block or function follows
it, and the path's idea of the stack is wrong there. So each call adds to a path's penalty.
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

STEPS_PER_QUERY: Final = 40_000  # a step is about the work of following one instruction


_PAGE_BYTES: Final = 4096
_CLEAN_UP_REACH: Final = 8
_CACHED_PAGES: Final = 64
_CACHED_INSTRUCTIONS: Final = 16384

_PENALTY_PER_CALL: Final = 1
_PENALTY_PER_PADDING: Final = 2
_PENALTY_IF_NORETURN_LIKELY: Final = 32
_MAX_ARRIVALS: Final = 3
_SLOTS_PER_STEP: Final = 64  # a machine's memory is copied and searched as it runs

_STEPS_PER_CALLEE: Final = 300
_CALLS_PER_STEP: Final = 16


class OverBudgetError(Exception):
    pass


class StepBudget:
    """Limits the work of one query.

    It counts steps and not time, and is charged even when a cache saves the work. So a query has
    the same answer in a live recording and in its replay.
    """

    def __init__(self) -> None:
        self.left = STEPS_PER_QUERY

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise OverBudgetError


class _PageCache:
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
    """The instructions of one file, decoded on first use."""

    def __init__(self, decoder: Decoder, read: ReadCode) -> None:
        self.convention = decoder.convention
        pages = _PageCache(read)
        self.at = lru_cache(_CACHED_INSTRUCTIONS)(partial(decoder.decode, pages.read))
        self.prologues = partial(decoder.prologues, pages.read)

    def call_before(self, return_address: int) -> Instruction:
        """The call before a return address. If none is found, an indirect call is assumed."""
        for size in self.convention.call_sizes:
            call = self.at(return_address - size)
            if call is not None and call.flow in CALLS and call.end == return_address:
                return call
        return Instruction(return_address, flow=Flow.CALL)

    def looks_noreturn(self, call: Instruction, follows_push: bool) -> bool:
        """Whether padding follows the call, or nothing pops the arguments that were pushed."""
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
        """Between `addeq sp, #8` and `popeq {pc}`, the frame's position depends on the flags."""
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
        """Setting SP from another register counts as a small increase."""
        sp = self.convention.sp
        moves = [each for each in instruction.effects if isinstance(each, Assign)]
        return sum(each.offset if each.source == sp else 1 for each in moves if each.target == sp)


class CallSite:
    def __init__(self, instruction: Instruction, sp: SymbolicValue) -> None:
        self.instruction = instruction
        self.sp = sp


class CodePath:
    """One path through the code, with the machine state at its current address."""

    def __init__(self, address: int, machine: MachineState) -> None:
        self.address = address
        self.machine = machine
        self.calls: tuple[CallSite, ...] = ()
        self.penalty = 0
        self.has_pushed = False  # since the last call or other change of SP
        self.assumed_condition: int | None = None  # the bypass that this path does not take

    @property
    def is_doubtful(self) -> bool:
        return self.penalty >= _PENALTY_IF_NORETURN_LIKELY

    def fork(self, address: int) -> "CodePath":
        copy = CodePath(address, self.machine.copy())
        copy.calls, copy.penalty, copy.has_pushed = self.calls, self.penalty, self.has_pushed
        return copy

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
    returns: bool | None = None  # None if unknown
    popped_arguments: int = 0
    is_leaf: bool = False  # in the part that was analyzed
    steps: int = 0  # the cost of the analysis


UNKNOWN_CALLEE: Final = CalleeSummary()


class PathSearch:
    """A best-first search over paths. Iterate over it to run it."""

    def __init__(
        self,
        code: CodeReader,
        budget: StepBudget,
        callee_of: Callable[[Instruction], CalleeSummary],
        steps: int,
    ) -> None:
        self.watched: tuple[int | None, ...] = ()
        self.blocks: dict[int, list[CodePath]] | None = None  # if set: the paths into each block
        self.steps_left = steps
        self.sp_drifts = False  # a loop moves SP, as stack probing does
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
            path.penalty += _PENALTY_PER_CALL
            if self._code.looks_noreturn(call, path.has_pushed):
                path.penalty += _PENALTY_IF_NORETURN_LIKELY
            path.has_pushed = False
            path.calls += (CallSite(call, path.machine.sp),)
            path.machine.call()
            if callee.popped_arguments:
                sp = self._code.convention.sp
                path.machine.apply(Assign(sp, sp, callee.popped_arguments), path.address)
        path.address = call.end
        self.add(path)

    def __iter__(self) -> Iterator[PathStep]:
        """Yields a path whenever it reaches a watched address or a change of control flow."""
        while self._queue and self.steps_left:
            path = heapq.heappop(self._queue)[2]
            if self.blocks is not None:
                self.blocks.setdefault(path.address, []).append(path.fork(path.address))
            while instruction := self._run_straight(path):
                yield path, instruction
                if not self._advance(path, instruction):
                    break

    def _run_straight(self, path: CodePath) -> Instruction | None:
        """Runs to the next instruction that `__iter__` yields. Most time is spent here."""
        at, steps, next_flow, watched = self._code.at, self.steps_left, Flow.NEXT, self.watched
        stop = None
        while steps and (instruction := at(path.address)):
            steps -= 1
            if instruction.flow is not next_flow or instruction.bypass or path.address in watched:
                stop = instruction
                break
            if not self._run(path, instruction):
                break
        cost = 1 + len(path.machine.memory) // _SLOTS_PER_STEP
        self._budget.spend(cost * (self.steps_left - steps))
        self.steps_left = steps
        return stop

    def _advance(self, path: CodePath, instruction: Instruction) -> bool:
        """Returns whether the path goes straight on."""
        flow, bypass = instruction.flow, instruction.bypass
        if flow is Flow.JUMP or flow is Flow.COMPUTED_JUMP:
            self._budget.spend(len(instruction.targets))
            for target in instruction.targets:
                self._branch(path, target)
        if bypass is not None and bypass != path.assumed_condition:
            path.assumed_condition = bypass
            self._branch(path, bypass)
        if flow is Flow.JUMP:
            return False
        if flow is Flow.NEXT:
            return self._run(path, instruction)
        if flow is Flow.CALL or flow is Flow.HELPER_CALL:
            self.add_after_call(path, instruction)
        elif flow is Flow.PADDING:  # may end a function, or be a call that the linker took out
            path.address = instruction.end
            path.penalty += _PENALTY_PER_PADDING
            self.add(path)
        return False

    def _branch(self, path: CodePath, address: int) -> None:
        if self._is_new(path, address):
            self._enqueue(path.fork(address))

    def _enqueue(self, path: CodePath) -> None:
        self._added += 1
        heapq.heappush(self._queue, (path.penalty, -self._added, path))

    def _run(self, path: CodePath, instruction: Instruction) -> bool:
        """Returns whether the path continues."""
        if path.machine.has_lost_link and self._is_next_prologue(path, instruction):
            return False
        self._apply(path, instruction)
        end = path.address = instruction.end
        return (end not in self._arrivals and end not in self.watched) or self._is_new(path, end)

    def _is_next_prologue(self, path: CodePath, instruction: Instruction) -> bool:
        """Only a prologue saves the link register, and no call precedes a prologue."""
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
        """A second arrival counts if its SP differs: one of the two passed a noreturn call."""
        sp = path.machine.sp
        arrivals = self._arrivals.setdefault(address, [])
        for earlier_sp, earlier_calls in arrivals:
            if earlier_sp == sp:
                return False
            if earlier_sp.origin == sp.origin and earlier_calls is path.calls:
                self.sp_drifts = True
                return False
        if len(arrivals) == _MAX_ARRIVALS:
            return False
        arrivals.append((sp, path.calls))
        return True


class QueryContext:
    """The budget of one query, and the called functions that it has been charged for."""

    def __init__(self, code: CodeReader, cache: Callable[[int], CalleeSummary]) -> None:
        self.budget = StepBudget()
        self.code = code
        self._convention = code.convention
        self._cache = cache
        self._charged: dict[int, CalleeSummary] = {}

    def search(self, steps: int) -> PathSearch:
        return PathSearch(self.code, self.budget, self._callee_if_needed, steps)

    def _callee_if_needed(self, call: Instruction) -> CalleeSummary:
        """Only where callees can pop arguments. Elsewhere the answer is rarely worth its cost."""
        return self._callee(call) if self._convention.passes_on_stack else UNKNOWN_CALLEE

    def is_aligned(self, call: CallSite, cfa: SymbolicValue) -> bool:
        distance = cfa.offset - call.sp.offset
        return call.sp.origin != cfa.origin or distance % self._convention.stack_alignment == 0

    def are_plausible(self, calls: tuple[CallSite, ...], cfa: SymbolicValue) -> bool:
        """Whether a frame with this CFA would make these calls.

        A misaligned call shows that the path has run into another function. The exception is a
        callee in the same file, which the compiler may know to need no alignment.
        """
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(
            self.is_aligned(call, cfa) or self._may_accept_misalignment(call, cfa) for call in calls
        )

    def may_all_return(self, calls: tuple[CallSite, ...]) -> bool:
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(self._callee(call.instruction).returns is not False for call in calls)

    def _may_accept_misalignment(self, call: CallSite, cfa: SymbolicValue) -> bool:
        callee = self._callee(call.instruction)
        # A path that runs into the next function finds no frame at all.
        is_frameless = cfa.offset - call.sp.offset <= self._convention.word_size
        if is_frameless and self.code.looks_noreturn(call.instruction, follows_push=False):
            return callee.is_leaf
        return callee.returns is True

    def _callee(self, call: Instruction) -> CalleeSummary:
        if not call.targets:
            return UNKNOWN_CALLEE
        start = call.targets[0]
        callee = self._charged.get(start)
        if callee is None:
            callee = self._charged[start] = self._cache(start)
            self.budget.spend(callee.steps)
        return callee


def summarize_callee(code: CodeReader, start: int) -> CalleeSummary:
    search = PathSearch(code, StepBudget(), lambda call: UNKNOWN_CALLEE, _STEPS_PER_CALLEE)
    search.add(entry_path(code.convention, start))
    is_leaf, may_return = True, code.at(start) is None
    for path, instruction in search:
        if instruction.flow is Flow.RETURN and is_balanced(path, instruction):
            steps = _STEPS_PER_CALLEE - search.steps_left
            return CalleeSummary(True, instruction.popped_arguments, is_leaf, steps)
        is_leaf &= instruction.flow is not Flow.CALL
        may_return |= instruction.flow in (Flow.COMPUTED_JUMP, Flow.TAIL_CALL)
    returns = None if may_return or not search.steps_left else False
    return CalleeSummary(returns, steps=_STEPS_PER_CALLEE - search.steps_left)


def entry_cfa(convention: Convention) -> SymbolicValue:
    return SymbolicValue(convention.sp, convention.word_size if convention.call_pushes else 0)


def entry_path(convention: Convention, start: int) -> CodePath:
    """A path at a function's first instruction."""
    machine = MachineState(convention)
    if convention.call_pushes:
        machine.memory[machine.sp] = SymbolicValue(convention.return_register)
    return CodePath(start, machine)


def is_balanced(path: CodePath, instruction: Instruction) -> bool:
    """Whether this exit removes exactly the frame that was built, and returns to the caller."""
    machine, convention = path.after_exit(instruction), path.machine.convention
    link = convention.return_register
    return machine.sp == entry_cfa(convention) and machine.registers[link] == SymbolicValue(link)
