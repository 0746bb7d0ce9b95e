"""Frames or names of a language runtime that a stack lacks, however its walk has ended."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.events import Thread
from ebpfprof.unwind.outcome import GAPS, Outcome

# A walk fails like this in code that we know nothing of, and then the gap is the better reason.
_UNKNOWN_CODE: Final = (Outcome.RUNTIME_UNSUPPORTED, Outcome.NO_JIT_MAP, Outcome.CALLER_GUESSED)
_FAILURES_IN_UNKNOWN_CODE: Final = (
    Outcome.NO_TABLE,
    Outcome.NO_ENTRY,
    Outcome.CANNOT_UNWIND,
    Outcome.CODE_UNCLEAR,
    Outcome.UNKNOWN_REGISTER,
    Outcome.BAD_SP,
    Outcome.BAD_FP,
    Outcome.BAD_PC,
    Outcome.STACK_UNREADABLE,
)
_COMPLETE: Final = Outcome.COMPLETE


class MissingFrames:
    """`on_use` is called for each stack that gets it as its reason."""

    def __init__(self, outcome: Outcome, on_use: Callable[[Thread], None] | None = None) -> None:
        self.outcome = outcome
        self.on_use = on_use
        self.rank: int = GAPS.index(outcome)

    def replaces(self, ending: Outcome) -> bool:
        return ending is _COMPLETE or (
            self.outcome in _UNKNOWN_CODE and ending in _FAILURES_IN_UNKNOWN_CODE
        )


UNKNOWN_FUNCTION: Final = MissingFrames(Outcome.UNKNOWN_FUNCTION)


def first_of(known: MissingFrames | None, new: MissingFrames | None) -> MissingFrames | None:
    """Of two with one reason, that with advice."""
    if known is None or new is None:
        return known or new
    if known.rank == new.rank:
        return known if known.on_use is not None else new
    return known if known.rank < new.rank else new
