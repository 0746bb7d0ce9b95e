"""Follows the ways that control can take from an address, the most trustworthy first.

The one thing that code does not tell is whether a call returns. If it does not, what follows
it is another block, or another function, and the stack there is not what the path makes it.
So every call on a path adds to the doubt about that path.
"""

# Compiled with mypyc.

import heapq
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from ebpfprof.arch.instructions.effects import Assign, Flow, Instruction, Load, Store
from ebpfprof.unwind.analysis.budget import Budget
from ebpfprof.unwind.analysis.code import Code
from ebpfprof.unwind.analysis.machine import Machine, Value

_DOUBT_PER_CALL: Final = 1
_DOUBT_PER_PADDING: Final = 2
_DOUBT_IF_FINAL_LOOKING: Final = 32
_MOST_ARRIVALS: Final = 3
_SLOTS_PER_STEP: Final = 64  # a machine's memory is copied and searched as it runs


class Call:
    def __init__(self, instruction: Instruction, sp: Value) -> None:
        self.instruction = instruction
        self.sp = sp


class Path:
    def __init__(self, address: int, machine: Machine) -> None:
        self.address = address
        self.machine = machine
        self.calls: tuple[Call, ...] = ()
        self.doubt = 0
        self.has_pushed = False  # and neither called nor moved SP otherwise since
        self.declined: int | None = None  # the bypass whose condition this path takes to hold

    @property
    def is_doubtful(self) -> bool:
        return self.doubt >= _DOUBT_IF_FINAL_LOOKING

    def fork(self, address: int) -> "Path":
        twin = Path(address, self.machine.copy())
        twin.calls, twin.doubt, twin.has_pushed = self.calls, self.doubt, self.has_pushed
        return twin

    def after_exit(self, instruction: Instruction) -> Machine:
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


Step = tuple[Path, Instruction]


class Callee(NamedTuple):
    returns: bool | None = None  # None if there is no telling
    popped_arguments: int = 0
    is_leaf: bool = False  # as far as was seen
    steps: int = 0  # that it took to find out


UNKNOWN_CALLEE: Final = Callee()


class Search:
    def __init__(
        self, code: Code, budget: Budget, callee_of: Callable[[Instruction], Callee], steps: int
    ) -> None:
        self.watched: tuple[int | None, ...] = ()  # addresses
        self.blocks: dict[int, list[Path]] | None = None  # if wanted: the paths that enter each
        self.steps_left = steps
        self.sp_drifts = False  # a loop moves SP, as those do that probe a large frame
        self.sp_sources: set[int] = set()  # the registers that SP has been set from
        self._code = code
        self._budget = budget
        self._callee_of = callee_of
        self._queue: list[tuple[int, int, Path]] = []
        self._arrivals: dict[int, list[tuple[Value, tuple[Call, ...]]]] = {}
        self._added = 0

    def has_reached(self, address: int) -> bool:
        return address in self._arrivals

    def add(self, path: Path) -> None:
        if self._is_new(path, path.address):
            self._enqueue(path)

    def add_after_call(self, path: Path, call: Instruction) -> None:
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
            path.calls += (Call(call, path.machine.sp),)
            path.machine.call()
            if callee.popped_arguments:
                sp = self._code.convention.sp
                path.machine.apply(Assign(sp, sp, callee.popped_arguments), path.address)
        path.address = call.end
        self.add(path)

    def __iter__(self) -> Iterator[Step]:
        """Each path, each time that it is at a watched address or may do other than run on."""
        while self._queue and self.steps_left:
            path = heapq.heappop(self._queue)[2]
            if self.blocks is not None:
                self.blocks.setdefault(path.address, []).append(path.fork(path.address))
            while instruction := self._run_straight(path):
                yield path, instruction
                if not self._advance(path, instruction):
                    break

    def _run_straight(self, path: Path) -> Instruction | None:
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

    def _advance(self, path: Path, instruction: Instruction) -> bool:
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

    def _branch(self, path: Path, address: int) -> None:
        if self._is_new(path, address):
            self._enqueue(path.fork(address))

    def _enqueue(self, path: Path) -> None:
        self._added += 1
        heapq.heappush(self._queue, (path.doubt, -self._added, path))

    def _run(self, path: Path, instruction: Instruction) -> bool:
        """Returns whether the path lives on."""
        if path.machine.has_lost_link and self._is_next_prologue(path, instruction):
            return False
        self._apply(path, instruction)
        end = path.address = instruction.end
        return (end not in self._arrivals and end not in self.watched) or self._is_new(path, end)

    def _is_next_prologue(self, path: Path, instruction: Instruction) -> bool:
        """Only a function's start saves the link register, and no call comes before that."""
        link = self._code.convention.return_register
        for effect in instruction.effects:
            if effect[0] == link:
                return isinstance(effect, Store) and path.machine.has_lost_link
        return False

    def _apply(self, path: Path, instruction: Instruction) -> None:
        sp = self._code.convention.sp
        for effect in instruction.effects:
            if effect[0] == sp and not isinstance(effect, Store):
                self.sp_sources.add(effect[1])
                path.has_pushed = any(isinstance(each, Store) for each in instruction.effects)
            path.machine.apply(effect, path.address)

    def _is_new(self, path: Path, address: int) -> bool:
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
