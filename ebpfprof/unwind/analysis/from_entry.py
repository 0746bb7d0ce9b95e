"""Finds a frame's layout by running from its function's start, known or guessed, to the address."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import CALLS, EXITS, Flow, Instruction
from ebpfprof.unwind.analysis.machine import MachineState, SymbolicValue
from ebpfprof.unwind.analysis.search import (
    STEPS_PER_QUERY,
    CalleeSummary,
    CallSite,
    CodePath,
    CodeReader,
    OverBudgetError,
    PathSearch,
    PathStep,
    QueryContext,
    entry_cfa,
    entry_path,
    is_balanced,
)

_STEPS = 12000  # for all the starts that one query tries
_STEPS_TO_CONFIRM = 200
_FUNCTION_ALIGNMENT = 16
_CASES_BEYOND_BYTES = 4096
_PENALTY_PER_CASE = 1_000_000  # more than calls can add up to
_FALLS_THROUGH = (Flow.NEXT, Flow.PADDING, Flow.CALL, Flow.HELPER_CALL)

# For guessing a function's start.
_LOOK_BACK_BYTES = 32768
_LONGEST_PROLOGUE = 32
_MAX_MISSES = 2
_MAX_PUSHES = 8
_STEPS_PER_START = 8
_STEPS_TO_A_PROLOGUE = 200

_STEPS_FROM_A_BLOCK = 300


class FrameQuery(NamedTuple):
    context: QueryContext
    address: int  # a return address, unless interrupted
    is_interrupted: bool


def from_start(query: FrameQuery, start: int) -> FrameLayout | None:
    return EntrySearch(query, start, _STEPS, is_guess=False).layout(may_assume_cases=True)


class EntrySearch:
    """One attempt to get from a function's start to the queried address."""

    def __init__(
        self,
        query: FrameQuery,
        start: int,
        steps: int,
        is_guess: bool,
        *,
        next_prologue: int | None = None,
        paths: list[CodePath] | None = None,  # to resume, instead of starting at `start`
    ) -> None:
        self._context, self._address, self._is_interrupted = query
        self._code = self._context.code
        self._cfa = entry_cfa(self._code.convention)
        self._start = start
        # Unless arguments are pushed, a frame is the same throughout its function's body.
        self._may_start_anywhere = self._is_interrupted and not self._code.convention.call_pushes
        self._is_guess = is_guess
        self._next_prologue = next_prologue
        self._jumped_over: int | None = None  # the address after the last jump
        self.has_arrived = self.has_arrived_realigned = False
        self.has_returned = False  # with a balanced stack, so a function does start there
        self.switch: CodePath | None = None  # a path that has reached a computed jump
        self.search = self._context.search(steps)
        self.search.watched = (self._address, next_prologue)
        for path in paths or [entry_path(self._code.convention, start)]:
            self.search.add(path)

    def layout(self, may_assume_cases: bool) -> FrameLayout | None:
        span = range(self._start, self._address + _CASES_BEYOND_BYTES)
        steps = self._while_plausible(
            self._with_cases(lambda gap: gap in span) if may_assume_cases else iter(self.search)
        )
        for path, instruction in steps:
            arrived = self._arrival(path, instruction)
            if arrived is None:
                continue
            self.has_arrived |= not _is_assumed(arrived)
            self.has_arrived_realigned |= arrived.machine.sp.is_moved_sp and not arrived.calls
            if not self._is_plausible(arrived):
                continue
            if self._is_interrupted and not self._is_confirmed(arrived):
                continue
            is_aligned = all(self._context.is_aligned(call, self._cfa) for call in arrived.calls)
            if not is_aligned or _pointers_into_stack(arrived.machine):
                # Only an epilogue confirms a misaligned call, or a frame pointer.
                while not self.has_returned and next(steps, None):
                    pass
            if is_aligned or self.has_returned:
                return layout_since_entry(arrived.machine, self.search)
        return None

    def steps(self, may_be_case: Callable[[int], bool]) -> Iterator[PathStep]:
        return self._while_plausible(self._with_cases(may_be_case))

    def layout_at_start(self, needs_proof: bool) -> FrameLayout | None:
        """An empty frame, if nothing ahead needs one. Saving the link register proves it."""
        at_entry = entry_path(self._code.convention, self._start)
        frameless = layout_since_entry(at_entry.machine, self.search)
        for path, instruction in self.search:
            is_call = instruction.flow in (Flow.CALL, Flow.FINAL_CALL)
            if is_call or _is_switch(path, instruction):
                if self._has_saved_link(_inside_call(path, instruction)):
                    return frameless
                needs_proof |= is_call
            if instruction.flow in EXITS and not is_balanced(path, instruction):
                return None
            if instruction.flow is Flow.COMPUTED_JUMP or instruction.flow is Flow.JUMP:
                layout = layout_since_entry(path.machine, self.search)
                needs_proof |= layout is None or _loses_registers(path.machine, layout)
        return None if needs_proof else frameless

    def _while_plausible(self, steps: Iterator[PathStep]) -> Iterator[PathStep]:
        for path, instruction in steps:
            if path.address == self._next_prologue and path.calls:
                return  # this is the previous function, whose last call does not return
            if instruction.flow in EXITS:
                if is_balanced(path, instruction):
                    self.has_returned |= self._context.are_plausible(path.calls, self._cfa)
                elif not path.calls and not _is_assumed(path):
                    return  # so no function starts there
            elif instruction.flow is Flow.COMPUTED_JUMP and path.calls:  # a tail call, if balanced
                self.has_returned |= is_balanced(path, instruction)
            elif _always_jumps(instruction):
                self._jumped_over = instruction.end
            yield path, instruction

    def _with_cases(self, may_be_case: Callable[[int], bool]) -> Iterator[PathStep]:
        """Continues into unreached code, assuming that it is a case of the function's switch."""
        search, address = self.search, self._address
        # Code before the address is certainly in its function, so it is tried first.
        gaps: list[tuple[bool, int, int]] = []
        nearest = self._start
        while search.steps_left:
            for path, instruction in search:
                yield path, instruction
                if instruction.flow not in _FALLS_THROUGH and may_be_case(instruction.end):
                    gap = instruction.end
                    heapq.heappush(gaps, (gap > address, abs(gap - address), gap))
                may_have_ended = self._is_guess and nearest <= address
                if may_have_ended and self._is_other_function(path, instruction):
                    self.switch = None  # its function has ended before the address
                    return
                if self.switch is None and _is_switch(path, instruction):
                    self.switch = self._at_switch(path, instruction)
            while gaps and search.has_reached(gaps[0][2]):
                heapq.heappop(gaps)
            # The chain of gaps breaks at data, and the address may lie after that.
            is_lost = self._may_start_anywhere and not search.has_reached(address)
            if self.switch is None or not (gaps or is_lost):
                return
            nearest = gaps[0][2] if gaps else address
            search.add(self.switch.fork(nearest))

    def _is_other_function(self, path: CodePath, instruction: Instruction) -> bool:
        """Whether an assumed case exits unbalanced, with no noreturn call to explain that."""
        if self.switch is None or instruction.flow not in EXITS or not _is_assumed(path):
            return False
        return path.calls is self.switch.calls and not is_balanced(path, instruction)

    def _at_switch(self, path: CodePath, jump: Instruction) -> CodePath:
        # Once the link register is saved, count it as lost: the next prologue then ends a path.
        calling = _inside_call(path, jump)
        switch = calling if self._has_saved_link(calling) else path.fork(path.address)
        switch.penalty += _PENALTY_PER_CASE
        return switch

    def _has_saved_link(self, calling: CodePath) -> bool:
        return not self._code.convention.call_pushes and self._is_plausible(calling)

    def _arrival(self, path: CodePath, instruction: Instruction) -> CodePath | None:
        if self._is_interrupted:
            return path.fork(path.address) if path.address == self._address else None
        if instruction.end != self._address or instruction.flow not in CALLS:
            return None
        is_helper = instruction.flow is Flow.HELPER_CALL
        return path.fork(path.address) if is_helper else _inside_call(path, instruction)

    def _is_plausible(self, path: CodePath) -> bool:
        layout = layout_since_entry(path.machine, self.search)
        if layout is None:
            return False
        # Where calls push, any word on the stack could pass for a return address.
        needs_proof = self._is_guess and self._code.convention.call_pushes
        if needs_proof and _loses_registers(path.machine, layout):
            return False
        if needs_proof and not self._context.may_all_return(path.calls[:-1]):
            return False
        return self._context.are_plausible(path.calls, self._cfa)

    def _is_confirmed(self, arrived: CodePath) -> bool:
        """Checks an arrival against the next call or return.

        That shows whether a frame already existed at the start, as in the cold part of a
        function, and whether an assumed case really is one.
        """
        if arrived.calls and not _is_assumed(arrived):
            return True
        verdict = self._verdict_ahead(arrived, cases_precede=False)
        if verdict is not None:
            return verdict or self._verdict_ahead(arrived, cases_precede=True) is True
        # There is no evidence either way. On x86, any byte may look like a prologue.
        is_unaligned = self._code.convention.call_pushes and self._start % _FUNCTION_ALIGNMENT != 0
        return not (self._is_guess and (is_unaligned or _is_assumed(arrived)))

    def _verdict_ahead(self, arrived: CodePath, cases_precede: bool) -> bool | None:
        """A switch's cases follow its jump, unless that is shared and ends the function."""
        search, jumped_over = self._context.search(_STEPS_TO_CONFIRM), self._jumped_over
        search.add(arrived.fork(arrived.address))
        for path, instruction in search:
            if instruction.flow in EXITS:
                return is_balanced(path, instruction)
            if instruction.flow is Flow.CALL or instruction.flow is Flow.FINAL_CALL:
                calling = _inside_call(path, instruction)
                if self._context.is_aligned(calling.calls[-1], self._cfa):
                    return self._is_plausible(calling)
                if not self._is_plausible(calling):
                    return False
            if _always_jumps(instruction):
                jumped_over = instruction.end
            if (self._is_guess or _is_assumed(path)) and _is_switch(path, instruction):
                case = jumped_over if cases_precede else instruction.end
                if case is not None and case <= instruction.end:
                    search.add(path.fork(case))
        return None


def _is_assumed(path: CodePath) -> bool:
    return path.penalty >= _PENALTY_PER_CASE


def _always_jumps(instruction: Instruction) -> bool:
    return instruction.flow is Flow.JUMP and instruction.bypass is None


def _is_switch(path: CodePath, instruction: Instruction) -> bool:
    """With a frame in place, a computed jump is not a tail call."""
    return instruction.flow is Flow.COMPUTED_JUMP and not is_balanced(path, instruction)


def _inside_call(path: CodePath, call: Instruction) -> CodePath:
    inside = path.fork(call.end)
    inside.calls += (CallSite(call, path.machine.sp),)
    inside.machine.call()
    return inside


def from_guessed_start(query: FrameQuery) -> FrameLayout | None:
    """For code without symbols. Uses the earliest prologue that leads to the address."""
    code, address = query.context.code, query.address
    prologue: int | None = None
    layout, misses, steps = None, 0, _STEPS
    may_have_frame = False
    for start in _starts(code, address):
        if prologue is not None and start > prologue:
            continue
        query.context.budget.spend(_STEPS_PER_START)
        entry_search = EntrySearch(query, start, steps, is_guess=True, next_prologue=prologue)
        found = entry_search.layout(may_assume_cases=prologue is None)
        may_have_frame |= entry_search.has_arrived or entry_search.switch is not None
        if found or entry_search.has_arrived_realigned:
            layout, prologue, misses = found, start, 0
        elif entry_search.has_returned and not entry_search.has_arrived:
            misses += 1  # a function that lies wholly before this one
        steps = entry_search.search.steps_left
        if not steps and prologue is not None and 0 < prologue - start < _LONGEST_PROLOGUE:
            return None  # what was found may be only the second half of a prologue
        if misses == _MAX_MISSES or not steps:
            break
    if prologue is not None or not query.is_interrupted:
        return layout
    # No prologue leads here, so it is yet to come, or there is none.
    return as_function_start(query, needs_proof=may_have_frame or not steps)


def _starts(code: CodeReader, address: int) -> Iterator[int]:
    """Possible function starts, the nearest first.

    Each push of one prologue looks like a start, and trying one can cost a run through the whole
    function. So within a prologue the first push comes first.
    """
    run: list[int] = []
    for start in code.prologues(address - _LOOK_BACK_BYTES, address):
        if run and (len(run) == _MAX_PUSHES or not _runs_into(code, start, run[-1])):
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


def as_function_start(query: FrameQuery, needs_proof: bool) -> FrameLayout | None:
    entry_search = EntrySearch(query, query.address, _STEPS_TO_A_PROLOGUE, is_guess=True)
    return entry_search.layout_at_start(needs_proof)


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
        holders = machine.registers_with(SymbolicValue(convention.return_register))
        if convention.call_pushes:
            holders = [each for each in holders if each != convention.return_register]
        if not holders:
            return None
        return_register = -1 if convention.return_register in holders else holders[0]
    if any(slot.offset >= top.offset for slot in slots.values()):
        return None  # a spill into a frame that was there before the start
    saved = tuple((register, slot.offset - top.offset) for register, slot in slots.items())
    return FrameLayout(base, top.offset - position.offset, saved, return_register=return_register)


def _loses_registers(machine: MachineState, layout: FrameLayout) -> bool:
    """Whether one of the caller's registers was overwritten without being saved."""
    saved = dict(layout.saved)
    kept = machine.convention.callee_saved
    return any(
        each not in saved and machine.registers[each] != SymbolicValue(each) for each in kept
    )


def _pointers_into_stack(machine: MachineState) -> list[tuple[int, SymbolicValue]]:
    values = [(each, machine.registers[each]) for each in machine.convention.frame_pointers]
    sp = machine.convention.sp
    return [
        (register, value)
        for register, value in values
        if value and (value.origin == sp or value.is_moved_sp)
    ]


def _anchor(machine: MachineState, search: PathSearch) -> tuple[int, SymbolicValue] | None:
    """The register that the CFA is based on, and its value.

    Another path may have called alloca, so a true frame pointer is better than SP. But the same
    register may point at a local on this path only. So it must point at a frame record, or have
    been seen to restore SP.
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
        ((register, cfa) for register in machine.registers_with(cfa) if not search.sp_drifts), None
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


class FunctionSurvey:
    """One run through a large function, from which later queries resume near their addresses.

    An interpreter's loop has thousands of hot addresses, and few of them are near a return.
    """

    def __init__(
        self,
        code: CodeReader,
        callee_cache: Callable[[int], CalleeSummary],
        function_start: Callable[[int], int | None],
        start: int,
    ) -> None:
        query = FrameQuery(QueryContext(code, callee_cache), start, False)
        self._start = start
        self._blocks: dict[int, list[CodePath]] = {}
        whole = EntrySearch(query, start, STEPS_PER_QUERY, is_guess=False)
        whole.search.blocks = self._blocks
        self._sp_drifts = False
        with suppress(OverBudgetError):  # the blocks found so far are still useful
            for path, _ in whole.steps(lambda gap: function_start(gap) == start):
                if not _is_assumed(path):  # some assumed cases are data, and move SP at random
                    self._sp_drifts = whole.search.sp_drifts
        self._addresses = sorted(self._blocks)
        self._has_returned = whole.has_returned
        self._sp_sources = whole.search.sp_sources

    def layout(self, query: FrameQuery) -> FrameLayout | None:
        # The block of a return address is that of its call.
        index = bisect_right(self._addresses, query.address - (not query.is_interrupted))
        block = self._addresses[max(index - 1, 0)]
        paths = [path.fork(block) for path in self._blocks[block]]
        entry_search = EntrySearch(
            query, self._start, _STEPS_FROM_A_BLOCK, is_guess=False, paths=paths
        )
        entry_search.has_returned = self._has_returned
        entry_search.search.sp_drifts = self._sp_drifts
        entry_search.search.sp_sources |= self._sp_sources
        return entry_search.layout(may_assume_cases=False)
