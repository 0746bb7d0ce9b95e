"""A run that begins at a function's start, and the frame that it has built."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import CALLS, EXITS, Flow, Instruction
from ebpfprof.unwind.analysis.machine import MachineState, SymbolicValue
from ebpfprof.unwind.analysis.search import (
    STEPS_PER_QUESTION,
    CalleeSummary,
    CallSite,
    CodePath,
    CodeReader,
    OverBudgetError,
    PathSearch,
    PathStep,
    QueryContext,
    entering,
    entry_cfa,
    is_balanced,
)


def layout_since_entry(machine: MachineState, search: PathSearch) -> FrameLayout | None:
    """Describes the frame that a path from the function's start has built."""
    convention = machine.convention
    anchor = _anchor(machine, search)
    if anchor is None:
        return None
    base, position = anchor
    slots = _saved_slots(machine, position)
    top = entry_cfa(convention)
    if position.origin != top.origin:  # realigned, so the CFA has to come from a slot as well
        if convention.sp not in slots or convention.return_register not in slots:
            return None
        top = slots[convention.return_register].plus(convention.word_size)
    else:
        slots.pop(convention.sp, None)

    return_register = -1
    if convention.return_register not in slots:
        holders = machine.holders(SymbolicValue(convention.return_register))
        if convention.call_pushes:
            holders = [each for each in holders if each != convention.return_register]
        if not holders:
            return None
        return_register = -1 if convention.return_register in holders else holders[0]
    if any(slot.offset >= top.offset for slot in slots.values()):
        return None  # a spill into a frame that was there before the start
    saved = tuple((register, slot.offset - top.offset) for register, slot in slots.items())
    return FrameLayout(base, top.offset - position.offset, saved, return_register=return_register)


def loses_registers(machine: MachineState, layout: FrameLayout) -> bool:
    """Whether one of the caller's registers was overwritten without being saved."""
    saved = dict(layout.saved)
    kept = machine.convention.callee_saved
    return any(
        each not in saved and machine.registers[each] != SymbolicValue(each) for each in kept
    )


def may_have_frame_pointer(machine: MachineState) -> bool:
    return bool(_pointers_into_stack(machine))


def _pointers_into_stack(machine: MachineState) -> list[tuple[int, SymbolicValue]]:
    values = [(each, machine.registers[each]) for each in machine.convention.frame_pointers]
    sp = machine.convention.sp
    return [
        (register, value)
        for register, value in values
        if value and (value.origin == sp or value.is_moved_sp)
    ]


def _anchor(machine: MachineState, search: PathSearch) -> tuple[int, SymbolicValue] | None:
    """The register to measure from, and its value.

    Another path may have called alloca, so a true frame pointer is better than SP. But the
    same register may point at a local on this path only, so it must point at a frame record,
    or have been seen to restore SP.
    """
    convention = machine.convention
    cfa = entry_cfa(convention)
    pointers = _pointers_into_stack(machine)
    for register, value in pointers:
        record = (SymbolicValue(register), SymbolicValue(convention.return_register))
        if value == cfa or machine.memory.get(value) in record or register in search.sp_sources:
            return register, value
    if machine.sp.origin == convention.sp and not search.sp_drifts:
        return (convention.sp, machine.sp) if machine.sp.offset <= cfa.offset else None
    for register, value in pointers:
        if value.origin == convention.sp:
            return register, value
    return next(
        ((register, cfa) for register in machine.holders(cfa) if not search.sp_drifts), None
    )


def _saved_slots(machine: MachineState, position: SymbolicValue) -> dict[int, SymbolicValue]:
    """Where each of the caller's registers was first stored."""
    convention = machine.convention
    wanted = {
        SymbolicValue(each): each for each in (*convention.callee_saved, convention.return_register)
    }
    wanted[entry_cfa(convention)] = convention.sp
    slots: dict[int, SymbolicValue] = {}
    for slot, value in machine.memory.items():
        if value in wanted and slot.origin == position.origin:
            slots.setdefault(wanted[value], slot)
    return slots


# MERGED: Reads a frame's layout off the way from its function's start, known or guessed.


STEPS = 12000  # for all the starts that one question tries
_STEPS_TO_CONFIRM = 200
_FUNCTION_ALIGNMENT = 16
_CASES_BEYOND_BYTES = 4096
_DOUBT_PER_CASE = 1_000_000  # more than calls can add up to
_FALLS_THROUGH = (Flow.NEXT, Flow.PADDING, Flow.CALL, Flow.HELPER_CALL)


class FrameQuery(NamedTuple):
    code: CodeReader
    callees: QueryContext
    address: int  # a return address, unless interrupted
    is_interrupted: bool


def from_start(question: FrameQuery, start: int) -> FrameLayout | None:
    return EntrySearch(question, start, STEPS, is_guess=False).layout(may_assume_cases=True)


class EntrySearch:
    """One attempt to get from a start to the address in question."""

    def __init__(
        self,
        question: FrameQuery,
        start: int,
        steps: int,
        is_guess: bool,
        *,
        next_prologue: int | None = None,
        paths: list[CodePath] | None = None,  # from the start, if some have been followed already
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
        self.switch: CodePath | None = None  # a path that has come to a computed jump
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

    def steps(self, may_be_case: Callable[[int], bool]) -> Iterator[PathStep]:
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

    def _while_credible(self, steps: Iterator[PathStep]) -> Iterator[PathStep]:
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

    def _with_cases(self, may_be_case: Callable[[int], bool]) -> Iterator[PathStep]:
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

    def _is_foreign(self, path: CodePath, instruction: Instruction) -> bool:
        """Whether a supposed case leaves out of balance, with no final call to explain that."""
        if self.switch is None or instruction.flow not in EXITS or not is_assumed(path):
            return False
        return path.calls is self.switch.calls and not is_balanced(path, instruction)

    def _at_switch(self, path: CodePath, jump: Instruction) -> CodePath:
        # Once the link register is saved, count it as lost: the next prologue then ends a path.
        calling = _inside_call(path, jump)
        has_saved_link = not self._code.convention.call_pushes and self._is_sound(calling)
        switch = calling if has_saved_link else path.fork(path.address)
        switch.doubt += _DOUBT_PER_CASE
        return switch

    def _arrival(self, path: CodePath, instruction: Instruction) -> CodePath | None:
        if self._is_interrupted:
            return path.fork(path.address) if path.address == self._address else None
        if instruction.end != self._address or instruction.flow not in CALLS:
            return None
        is_helper = instruction.flow is Flow.HELPER_CALL
        return path.fork(path.address) if is_helper else _inside_call(path, instruction)

    def _is_sound(self, path: CodePath) -> bool:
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

    def _is_borne_out(self, arrived: CodePath) -> bool:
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

    def _verdict_ahead(self, arrived: CodePath, cases_precede: bool) -> bool | None:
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


def is_assumed(path: CodePath) -> bool:
    return path.doubt >= _DOUBT_PER_CASE


def _always_jumps(instruction: Instruction) -> bool:
    return instruction.flow is Flow.JUMP and instruction.bypass is None


def _is_switch(path: CodePath, instruction: Instruction) -> bool:
    """With a frame in place, a computed jump is no tail call."""
    return instruction.flow is Flow.COMPUTED_JUMP and not is_balanced(path, instruction)


def _inside_call(path: CodePath, call: Instruction) -> CodePath:
    inside = path.fork(call.end)
    inside.calls += (CallSite(call, path.machine.sp),)
    inside.machine.call()
    return inside


# MERGED: Finds a function's start where no symbol tells it: the prologue that leads to the address.


_LOOK_BACK_BYTES = 32768
_LONGEST_PROLOGUE = 32
_MOST_MISSES = 2
_MOST_PUSHES = 8
_STEPS_TO_SET_OUT = 8
_STEPS_TO_A_PROLOGUE = 200


def from_some_prologue(question: FrameQuery) -> FrameLayout | None:
    """The earliest prologue that leads here counts: a later one is only a part of it."""
    code, address = question.code, question.address
    prologue: int | None = None
    layout, misses, steps = None, 0, STEPS
    may_have_frame = False
    for start in _starts(code, address):
        if prologue is not None and start > prologue:
            continue
        question.callees.budget.spend(_STEPS_TO_SET_OUT)
        way_in = EntrySearch(question, start, steps, is_guess=True, next_prologue=prologue)
        found = way_in.layout(may_assume_cases=prologue is None)
        may_have_frame |= way_in.has_arrived or way_in.switch is not None
        if found or way_in.has_arrived_realigned:
            layout, prologue, misses = found, start, 0
        elif way_in.has_returned and not way_in.has_arrived:
            misses += 1  # a function that lies wholly before this one
        steps = way_in.search.steps_left
        if not steps and prologue is not None and 0 < prologue - start < _LONGEST_PROLOGUE:
            return None  # what was found may be only the later half
        if misses == _MOST_MISSES or not steps:
            break
    if prologue is not None or not question.is_interrupted:
        return layout
    # No prologue leads here, so it is yet to come, or there is none.
    return as_function_start(question, needs_proof=may_have_frame or not steps)


def _starts(code: CodeReader, address: int) -> Iterator[int]:
    """The nearest first. But each push of one prologue looks like a start, and trying one can
    take a run through the whole function, so there the first push comes before the others.
    """
    run: list[int] = []
    for start in code.prologues(address - _LOOK_BACK_BYTES, address):
        if run and (len(run) == _MOST_PUSHES or not _runs_into(code, start, run[-1])):
            yield from (run.pop(), *run)
            run = []
        run.append(start)
    yield from run[-1:] + run[:-1]


def _runs_into(code: CodeReader, address: int, later: int) -> bool:
    while 0 < later - address < _LONGEST_PROLOGUE and (instruction := code.at(address)):
        if instruction.flow is not Flow.NEXT:
            return False
        address = instruction.end
    return address == later


def as_function_start(question: FrameQuery, needs_proof: bool) -> FrameLayout | None:
    way_in = EntrySearch(question, question.address, _STEPS_TO_A_PROLOGUE, is_guess=True)
    return way_in.layout_at_start(needs_proof)


# MERGED: One run through all of a large function, which later questions take up near their addresses.
#
# An interpreter's loop has thousands of hot addresses, from few of which a return is in reach.


_STEPS_FROM_A_BLOCK: Final = 300


class FunctionSurvey:
    def __init__(
        self,
        code: CodeReader,
        callee_cache: Callable[[int], CalleeSummary],
        function_start: Callable[[int], int | None],
        start: int,
    ) -> None:
        question = FrameQuery(code, QueryContext(code, callee_cache), start, False)
        self._start = start
        self._blocks: dict[int, list[CodePath]] = {}
        whole = EntrySearch(question, start, STEPS_PER_QUESTION, is_guess=False)
        whole.search.blocks = self._blocks
        self._sp_drifts = False
        with suppress(OverBudgetError):  # what it has seen by then still serves
            for path, _ in whole.steps(lambda gap: function_start(gap) == start):
                if not is_assumed(path):  # some supposed cases are data, and move SP at random
                    self._sp_drifts = whole.search.sp_drifts
        self._addresses = sorted(self._blocks)
        self._has_returned = whole.has_returned
        self._sp_sources = whole.search.sp_sources

    def layout(self, question: FrameQuery) -> FrameLayout | None:
        # The block of a return address is that of its call.
        index = bisect_right(self._addresses, question.address - (not question.is_interrupted))
        block = self._addresses[max(index - 1, 0)]
        paths = [path.fork(block) for path in self._blocks[block]]
        way_in = EntrySearch(
            question, self._start, _STEPS_FROM_A_BLOCK, is_guess=False, paths=paths
        )
        way_in.has_returned = self._has_returned
        way_in.search.sp_drifts = self._sp_drifts
        way_in.search.sp_sources |= self._sp_sources
        return way_in.layout(may_assume_cases=False)
