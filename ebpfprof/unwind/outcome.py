"""How unwinding can end. The names are stable: they appear in options, profiles and --stats."""

# Compiled with mypyc.

from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Final

from ebpfprof.profile.reasons import MEANINGS

if TYPE_CHECKING:  # --help imports this module
    from ebpfprof.events import Thread

METHODS: Final = ("go", "dwarf", "ehabi", "code", "fp")  # in the order in which they are tried


class Outcome(StrEnum):
    COMPLETE = "complete"
    KERNEL_ONLY = "kernel-only"

    NO_TABLE = "no-table"
    NO_ENTRY = "no-entry"
    CANNOT_UNWIND = "cannot-unwind"
    CORRUPT_TABLE = "corrupt-table"
    UNSUPPORTED_OPCODE = "unsupported-opcode"
    UNSUPPORTED_PERSONALITY = "unsupported-personality"
    TABLE_DISAGREES = "table-disagrees"
    CODE_UNCLEAR = "code-unclear"
    FILE_UNREADABLE = "file-unreadable"
    UNKNOWN_REGISTER = "unknown-register"
    BAD_SP = "bad-sp"
    BAD_FP = "bad-fp"
    BAD_PC = "bad-pc"
    STACK_UNREADABLE = "stack-unreadable"
    COPY_LIMIT = "copy-limit"
    TOO_DEEP = "too-deep"
    PROBED = "probed"
    UNSUPPORTED_CPU = "unsupported-cpu"
    NOT_CAPTURED = "not-captured"
    RUNTIME_UNREADABLE = "runtime-unreadable"
    RUNTIME_UNSUPPORTED = "runtime-unsupported"
    RUNTIME_LATE = "runtime-late"
    NO_JIT_MAP = "no-jit-map"
    FROZEN_FRAMES = "frozen-frames"
    UNKNOWN_FUNCTION = "unknown-function"
    CALLER_GUESSED = "caller-guessed"
    NOT_IN_JIT_MAP = "not-in-jit-map"
    LOST = "lost"
    MAPPINGS_LOST = "mappings-lost"
    INTERNAL_ERROR = "internal-error"
    FILE_STALLED = "file-stalled"

    @property
    def is_failure(self) -> bool:
        return self not in (Outcome.COMPLETE, Outcome.KERNEL_ONLY)


# A runtime's frames or names are missing, although the walk may have reached the root.
# If a stack has several of these, the first in this list is reported.
GAPS: Final = (
    Outcome.RUNTIME_UNSUPPORTED,
    Outcome.RUNTIME_LATE,
    Outcome.NO_JIT_MAP,
    Outcome.FROZEN_FRAMES,
    Outcome.UNKNOWN_FUNCTION,
    Outcome.CALLER_GUESSED,
    Outcome.NOT_IN_JIT_MAP,
)

ADVICE = {outcome: MEANINGS[outcome] for outcome in Outcome if outcome.is_failure}


class UnwindError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


# Failures in a runtime's unknown code are better explained by the runtime's reason.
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
    """The reason that a stack lacks a runtime's frames or names.

    `on_use` is called for each stack that is reported with this reason.
    """

    def __init__(self, outcome: Outcome, on_use: "Callable[[Thread], None] | None" = None) -> None:
        self.outcome = outcome
        self.on_use = on_use
        self.rank: int = GAPS.index(outcome)

    def replaces(self, ending: Outcome) -> bool:
        return ending is _COMPLETE or (
            self.outcome in _UNKNOWN_CODE and ending in _FAILURES_IN_UNKNOWN_CODE
        )


UNKNOWN_FUNCTION: Final = MissingFrames(Outcome.UNKNOWN_FUNCTION)


def preferred_reason(
    known: MissingFrames | None, new: MissingFrames | None
) -> MissingFrames | None:
    """The one to report. With equal reasons, the one that logs advice."""
    if known is None or new is None:
        return known or new
    if known.rank == new.rank:
        return known if known.on_use is not None else new
    return known if known.rank < new.rank else new
