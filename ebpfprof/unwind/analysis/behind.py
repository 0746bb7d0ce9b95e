"""Reads a frame's layout off the way from its function's start, known or guessed."""

from collections.abc import Iterator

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
from ebpfprof.unwind.analysis.paths import Call, Path, Search

_STEPS = 12000  # for all the starts that one question tries
_STEPS_TO_CONFIRM = 200
_LOOK_BACK_BYTES = 32768
_MOST_MISSES = 2
_DOUBT_PER_CASE = 1000
_FALLS_THROUGH = (Flow.NEXT, Flow.PADDING, Flow.CALL, Flow.HELPER_CALL)


class WayIn:
    """One question: the frame at `address`, which is a return address unless interrupted."""

    def __init__(self, code: Code, callees: Callees, address: int, is_interrupted: bool) -> None:
        self._code = code
        self._callees = callees
        self._address = address
        self._is_interrupted = is_interrupted
        self._cfa = entry_cfa(code.convention)
        self._steps_left = _STEPS
        self._has_returned = False  # on some path from the start that was last tried
        self._prologue: int | None = None  # the best guess so far

    def from_start(self, start: int) -> FrameLayout | None:
        return self._from(start, is_guess=False, may_assume_cases=True)

    def from_some_prologue(self) -> FrameLayout | None:
        """The earliest prologue that leads here counts: a later one is only a part of it."""
        layout, misses = None, 0
        starts = self._code.prologues(self._address - _LOOK_BACK_BYTES, self._address)
        for start in reversed(starts):
            if found := self._from(start, is_guess=True, may_assume_cases=start == starts[-1]):
                layout, misses, self._prologue = found, 0, start
            elif layout or self._has_returned:  # else it was no prologue at all
                misses += 1
            if misses == _MOST_MISSES or not self._steps_left:
                break
        return layout

    def _from(self, start: int, is_guess: bool, may_assume_cases: bool) -> FrameLayout | None:
        search = Search(self._code, self._callees.popped_by, self._steps_left)
        search.add(entering(self._code.convention, start))
        layout = None
        self._has_returned = False
        steps = self._with_cases(search, start) if may_assume_cases else iter(search)
        for path, instruction in steps:
            if path.address == self._prologue and path.calls:
                break  # this is the function before, whose last call does not return
            if self._has_arrived(path, instruction):
                arrived = self._arrival(path, instruction)
                if self._is_sound(arrived, search, is_guess):
                    if may_have_frame_pointer(arrived.machine) and not self._has_returned:
                        _see_an_epilogue(steps)
                    layout = layout_since_entry(arrived.machine, search)
                    break
            if instruction.flow in EXITS:
                if is_balanced(path, instruction):
                    self._has_returned = True
                elif not path.calls:
                    break  # so this is no function's start
        self._steps_left = search.steps_left
        return layout

    def _with_cases(self, search: Search, start: int) -> Iterator[tuple[Path, Instruction]]:
        """Goes on into code that nothing leads to, as the cases of the function's switch."""
        switch: Path | None = None
        gaps: list[int] = []
        while search.steps_left:
            for path, instruction in search:
                yield path, instruction
                if (
                    instruction.flow not in _FALLS_THROUGH
                    and start < instruction.end <= self._address
                ):
                    gaps.append(instruction.end)
                is_switch = instruction.flow is Flow.COMPUTED_JUMP
                if is_switch and switch is None and not is_balanced(path, instruction):
                    switch = path.fork(path.address)
                    switch.doubt += _DOUBT_PER_CASE
            gaps = sorted(gap for gap in gaps if not search.has_reached(gap))
            if switch is None or not gaps:
                return
            search.add(switch.fork(gaps.pop()))

    def _has_arrived(self, path: Path, instruction: Instruction) -> bool:
        if self._is_interrupted:
            return path.address == self._address
        return instruction.end == self._address and instruction.flow in CALLS

    def _arrival(self, path: Path, instruction: Instruction) -> Path:
        if self._is_interrupted or instruction.flow is Flow.HELPER_CALL:
            return path.fork(path.address)
        return _inside_call(path, instruction)

    def _is_sound(self, path: Path, search: Search, is_guess: bool) -> bool:
        layout = layout_since_entry(path.machine, search)
        if layout is None:
            return False
        # Where calls push, any word on the stack could pass for a return address.
        if is_guess and self._code.convention.call_pushes and loses_registers(path.machine, layout):
            return False
        if not path.calls:
            return self._is_borne_out(path, is_guess)
        return all(self._callees.is_aligned(call, self._cfa) for call in path.calls)

    def _is_borne_out(self, arrived: Path, is_guess: bool) -> bool:
        """The next call or return shows whether there was a frame already at the start, as
        there is in the cold part of a function.
        """
        search = Search(self._code, self._callees.popped_by, _STEPS_TO_CONFIRM)
        search.add(arrived.fork(arrived.address))
        for path, instruction in search:
            if instruction.flow in EXITS:
                return is_balanced(path, instruction)
            if instruction.flow is Flow.CALL or instruction.flow is Flow.FINAL_CALL:
                return self._is_sound(_inside_call(path, instruction), search, is_guess)
        return not (is_guess and arrived.doubt >= _DOUBT_PER_CASE)


def _see_an_epilogue(steps: Iterator[tuple[Path, Instruction]]) -> None:
    """Only there does gcc's Thumb code show whether r7 is a frame pointer."""
    for _, instruction in steps:
        if instruction.flow in EXITS:
            return


def _inside_call(path: Path, call: Instruction) -> Path:
    inside = path.fork(call.end)
    inside.calls += (Call(call, path.machine.sp),)
    inside.machine.call()
    return inside
