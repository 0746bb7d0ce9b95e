"""Reads a frame's layout off the way from its function's start, known or guessed."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import CALLS, EXITS, Flow, Instruction
from ebpfprof.unwind.analysis.callees import Callees
from ebpfprof.unwind.analysis.code import Code
from ebpfprof.unwind.analysis.entry import (
    entering,
    entry_cfa,
    is_balanced,
    layout_since_entry,
    loses_registers,
    may_have_frame_pointer,
)
from ebpfprof.unwind.analysis.paths import Call, Path, Step

STEPS = 12000  # for all the starts that one question tries
_STEPS_TO_CONFIRM = 200
_FUNCTION_ALIGNMENT = 16
_CASES_BEYOND_BYTES = 4096
_DOUBT_PER_CASE = 1_000_000  # more than calls can add up to
_FALLS_THROUGH = (Flow.NEXT, Flow.PADDING, Flow.CALL, Flow.HELPER_CALL)


class Question(NamedTuple):
    code: Code
    callees: Callees
    address: int  # a return address, unless interrupted
    is_interrupted: bool


def from_start(question: Question, start: int) -> FrameLayout | None:
    return WayIn(question, start, STEPS, is_guess=False).layout(may_assume_cases=True)


class WayIn:
    """One attempt to get from a start to the address in question."""

    def __init__(
        self,
        question: Question,
        start: int,
        steps: int,
        is_guess: bool,
        *,
        next_prologue: int | None = None,
        paths: list[Path] | None = None,  # from the start, if some have been followed already
    ) -> None:
        self._code, self._callees, self._address, self._is_interrupted = question
        self._cfa = entry_cfa(self._code.convention)
        self._start = start
        # Unless arguments are pushed, a frame is the same throughout its function's body.
        self._may_start_anywhere = self._is_interrupted and not self._code.convention.call_pushes
        self._is_guess = is_guess
        self._next_prologue = next_prologue
        self._jumped_over: int | None = None  # the code behind the last jump
        self.has_arrived = self.has_arrived_realigned = False
        self.has_returned = False  # in balance, which shows that a function does start there
        self.switch: Path | None = None  # a path that has come to a computed jump
        self.search = self._callees.search(steps)
        self.search.watched = (self._address, next_prologue)
        for path in paths or [entering(self._code.convention, start)]:
            self.search.add(path)

    def layout(self, may_assume_cases: bool) -> FrameLayout | None:
        span = range(self._start, self._address + _CASES_BEYOND_BYTES)
        steps = self._while_credible(
            self._with_cases(lambda gap: gap in span) if may_assume_cases else iter(self.search)
        )
        for path, instruction in steps:
            arrived = self._arrival(path, instruction)
            if arrived is None:
                continue
            self.has_arrived |= not is_assumed(arrived)
            self.has_arrived_realigned |= arrived.machine.sp.is_moved_sp and not arrived.calls
            if not self._is_sound(arrived):
                continue
            if self._is_interrupted and not self._is_borne_out(arrived):
                continue
            is_aligned = all(self._callees.is_aligned(call, self._cfa) for call in arrived.calls)
            if not is_aligned or may_have_frame_pointer(arrived.machine):
                # Only an epilogue vouches for the first, and tells the second for sure.
                while not self.has_returned and next(steps, None):
                    pass
            if is_aligned or self.has_returned:
                return layout_since_entry(arrived.machine, self.search)
        return None

    def steps(self, may_be_case: Callable[[int], bool]) -> Iterator[Step]:
        return self._while_credible(self._with_cases(may_be_case))

    def layout_at_start(self, needs_proof: bool) -> FrameLayout | None:
        """No frame, if nothing ahead relies on one. To save the link register is proof."""
        convention = self._code.convention
        frameless = layout_since_entry(entering(convention, self._start).machine, self.search)
        for path, instruction in self.search:
            is_call = instruction.flow in (Flow.CALL, Flow.FINAL_CALL)
            if is_call or _is_switch(path, instruction):
                if not convention.call_pushes and self._is_sound(_inside_call(path, instruction)):
                    return frameless
                needs_proof |= is_call
            if instruction.flow in EXITS and not is_balanced(path, instruction):
                return None
            if instruction.flow is Flow.COMPUTED_JUMP or instruction.flow is Flow.JUMP:
                layout = layout_since_entry(path.machine, self.search)
                needs_proof |= layout is None or loses_registers(path.machine, layout)
        return None if needs_proof else frameless

    def _while_credible(self, steps: Iterator[Step]) -> Iterator[Step]:
        for path, instruction in steps:
            if path.address == self._next_prologue and path.calls:
                return  # this is the function before, whose last call does not return
            if instruction.flow in EXITS:
                if is_balanced(path, instruction):
                    self.has_returned |= self._callees.are_plausible(path.calls, self._cfa)
                elif not path.calls and not is_assumed(path):
                    return  # so this is no function's start
            elif instruction.flow is Flow.COMPUTED_JUMP and path.calls:  # a tail call, if balanced
                self.has_returned |= is_balanced(path, instruction)
            elif _always_jumps(instruction):
                self._jumped_over = instruction.end
            yield path, instruction

    def _with_cases(self, may_be_case: Callable[[int], bool]) -> Iterator[Step]:
        """Goes on into code that nothing leads to, as the cases of the function's switch."""
        search, address = self.search, self._address
        # What lies before the address is surely in its function, so that comes first.
        gaps: list[tuple[bool, int, int]] = []
        nearest = self._start
        while search.steps_left:
            for path, instruction in search:
                yield path, instruction
                if instruction.flow not in _FALLS_THROUGH and may_be_case(instruction.end):
                    gap = instruction.end
                    heapq.heappush(gaps, (gap > address, abs(gap - address), gap))
                if self._is_guess and nearest <= address and self._is_foreign(path, instruction):
                    self.switch = None  # its function has ended before the address
                    return
                if self.switch is None and _is_switch(path, instruction):
                    self.switch = self._at_switch(path, instruction)
            while gaps and search.has_reached(gaps[0][2]):
                heapq.heappop(gaps)
            # The chain of gaps breaks at data, and the address may lie behind that.
            is_lost = self._may_start_anywhere and not search.has_reached(address)
            if self.switch is None or not (gaps or is_lost):
                return
            nearest = gaps[0][2] if gaps else address
            search.add(self.switch.fork(nearest))

    def _is_foreign(self, path: Path, instruction: Instruction) -> bool:
        """Whether a supposed case leaves out of balance, with no final call to explain that."""
        if self.switch is None or instruction.flow not in EXITS or not is_assumed(path):
            return False
        return path.calls is self.switch.calls and not is_balanced(path, instruction)

    def _at_switch(self, path: Path, jump: Instruction) -> Path:
        # Once the link register is saved, count it as lost: the next prologue then ends a path.
        calling = _inside_call(path, jump)
        has_saved_link = not self._code.convention.call_pushes and self._is_sound(calling)
        switch = calling if has_saved_link else path.fork(path.address)
        switch.doubt += _DOUBT_PER_CASE
        return switch

    def _arrival(self, path: Path, instruction: Instruction) -> Path | None:
        if self._is_interrupted:
            return path.fork(path.address) if path.address == self._address else None
        if instruction.end != self._address or instruction.flow not in CALLS:
            return None
        is_helper = instruction.flow is Flow.HELPER_CALL
        return path.fork(path.address) if is_helper else _inside_call(path, instruction)

    def _is_sound(self, path: Path) -> bool:
        layout = layout_since_entry(path.machine, self.search)
        if layout is None:
            return False
        # Where calls push, any word on the stack could pass for a return address.
        needs_proof = self._is_guess and self._code.convention.call_pushes
        if needs_proof and loses_registers(path.machine, layout):
            return False
        if needs_proof and not self._callees.may_all_return(path.calls[:-1]):
            return False
        return self._callees.are_plausible(path.calls, self._cfa)

    def _is_borne_out(self, arrived: Path) -> bool:
        """The next call or return shows whether there was a frame already at the start, as
        there is in the cold part of a function, and whether a supposed case is one.
        """
        if arrived.calls and not is_assumed(arrived):
            return True
        verdict = self._verdict_ahead(arrived, cases_precede=False)
        if verdict is not None:
            return verdict or self._verdict_ahead(arrived, cases_precede=True) is True
        # With no evidence either way. Where calls push, any byte may look like a prologue.
        is_shaky = self._code.convention.call_pushes and self._start % _FUNCTION_ALIGNMENT != 0
        return not (self._is_guess and (is_shaky or is_assumed(arrived)))

    def _verdict_ahead(self, arrived: Path, cases_precede: bool) -> bool | None:
        """A switch's cases follow its jump, unless that is shared and ends the function."""
        search, jumped_over = self._callees.search(_STEPS_TO_CONFIRM), self._jumped_over
        search.add(arrived.fork(arrived.address))
        for path, instruction in search:
            if instruction.flow in EXITS:
                return is_balanced(path, instruction)
            if instruction.flow is Flow.CALL or instruction.flow is Flow.FINAL_CALL:
                calling = _inside_call(path, instruction)
                if self._callees.is_aligned(calling.calls[-1], self._cfa):
                    return self._is_sound(calling)
                if not self._is_sound(calling):
                    return False
            if _always_jumps(instruction):
                jumped_over = instruction.end
            if (self._is_guess or is_assumed(path)) and _is_switch(path, instruction):
                case = jumped_over if cases_precede else instruction.end
                if case is not None and case <= instruction.end:
                    search.add(path.fork(case))
        return None


def is_assumed(path: Path) -> bool:
    return path.doubt >= _DOUBT_PER_CASE


def _always_jumps(instruction: Instruction) -> bool:
    return instruction.flow is Flow.JUMP and instruction.bypass is None


def _is_switch(path: Path, instruction: Instruction) -> bool:
    """With a frame in place, a computed jump is no tail call."""
    return instruction.flow is Flow.COMPUTED_JUMP and not is_balanced(path, instruction)


def _inside_call(path: Path, call: Instruction) -> Path:
    inside = path.fork(call.end)
    inside.calls += (Call(call, path.machine.sp),)
    inside.machine.call()
    return inside
