"""How a walk goes and ends. The names are stable: they appear in options, profiles and --stats."""

from enum import StrEnum

METHODS = ("dwarf", "ehabi", "code", "fp")  # in the order in which they are asked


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

    @property
    def is_failure(self) -> bool:
        return self not in (Outcome.COMPLETE, Outcome.KERNEL_ONLY)


ADVICE = {
    Outcome.NO_TABLE: "no table that --unwind allows covers the code; its debug file may have one",
    Outcome.NO_ENTRY: "the unwind table leaves this function out; its debug file may not",
    Outcome.CANNOT_UNWIND: "the function was built without -funwind-tables; install its debug file",
    Outcome.CORRUPT_TABLE: "the file's unwind table is damaged; reinstall the file",
    Outcome.UNSUPPORTED_OPCODE: "the unwind table uses an instruction that no standard defines",
    Outcome.UNSUPPORTED_PERSONALITY: "the unwind table uses a model that EHABI does not define",
    Outcome.TABLE_DISAGREES: "the unwind table does not describe the code; install the debug file",
    Outcome.CODE_UNCLEAR: "the instructions do not tell where the caller is; allow more --unwind",
    Outcome.FILE_UNREADABLE: "the mapped file is gone or closed to us; a replay takes --sysroot",
    Outcome.UNKNOWN_REGISTER: "the unwind table needs a register that a callee did not save",
    Outcome.BAD_SP: "the unwind table leads to an impossible stack pointer",
    Outcome.BAD_FP: "the frame pointer register holds something else; allow more --unwind",
    Outcome.BAD_PC: "a return address lies outside all code; the unwind table may be wrong",
    Outcome.STACK_UNREADABLE: "the callers are swapped out or lie on another stack",
    Outcome.COPY_LIMIT: "the stack is larger than the copy; raise --stack-limit",
    Outcome.TOO_DEEP: "the stack has more frames than a profile holds",
    Outcome.PROBED: "another tool's uprobe hides the caller; record while that tool is not running",
    Outcome.UNSUPPORTED_CPU: "the process runs code for a CPU that ebpfprof cannot unwind",
    Outcome.NOT_CAPTURED: "the event was counted, but its stack could not be copied in time",
}


class UnwindError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome
