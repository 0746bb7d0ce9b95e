"""Finds a function's start where no symbol tells it: the prologue that leads to the address."""

from collections.abc import Iterator

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.unwind.analysis.behind import STEPS, Question, WayIn
from ebpfprof.unwind.analysis.code import Code

_LOOK_BACK_BYTES = 32768
_LONGEST_PROLOGUE = 32
_MOST_MISSES = 2
_MOST_PUSHES = 8
_STEPS_TO_SET_OUT = 8
_STEPS_TO_A_PROLOGUE = 200


def from_some_prologue(question: Question) -> FrameLayout | None:
    """The earliest prologue that leads here counts: a later one is only a part of it."""
    code, address = question.code, question.address
    prologue: int | None = None
    layout, misses, steps = None, 0, STEPS
    may_have_frame = False
    for start in _starts(code, address):
        if prologue is not None and start > prologue:
            continue
        question.callees.budget.spend(_STEPS_TO_SET_OUT)
        way_in = WayIn(question, start, steps, is_guess=True, next_prologue=prologue)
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


def _starts(code: Code, address: int) -> Iterator[int]:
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


def _runs_into(code: Code, address: int, later: int) -> bool:
    while 0 < later - address < _LONGEST_PROLOGUE and (instruction := code.at(address)):
        if instruction.flow is not Flow.NEXT:
            return False
        address = instruction.end
    return address == later


def as_function_start(question: Question, needs_proof: bool) -> FrameLayout | None:
    way_in = WayIn(question, question.address, _STEPS_TO_A_PROLOGUE, is_guess=True)
    return way_in.layout_at_start(needs_proof)
