"""How a walk ends. The values are stable: they appear in profiles and in --stats."""

from enum import StrEnum


class Outcome(StrEnum):
    COMPLETE = "complete"
    KERNEL_ONLY = "kernel-only"

    NO_TABLE = "no-table"
    NO_ENTRY = "no-entry"
    CORRUPT_TABLE = "corrupt-table"
    UNSUPPORTED_OPCODE = "unsupported-opcode"
    FILE_UNREADABLE = "file-unreadable"
    UNKNOWN_REGISTER = "unknown-register"
    BAD_SP = "bad-sp"
    BAD_PC = "bad-pc"
    STACK_UNREADABLE = "stack-unreadable"
    COPY_LIMIT = "copy-limit"
    TOO_DEEP = "too-deep"
    UNSUPPORTED_CPU = "unsupported-cpu"

    @property
    def is_failure(self) -> bool:
        return self not in (Outcome.COMPLETE, Outcome.KERNEL_ONLY)


ADVICE = {
    Outcome.NO_TABLE: "the code has neither unwind tables nor frame pointers",
    Outcome.NO_ENTRY: "the unwind table leaves this function out, and it keeps no frame pointer",
    Outcome.CORRUPT_TABLE: "the file's .eh_frame is damaged",
    Outcome.UNSUPPORTED_OPCODE: "the unwind table uses an instruction that DWARF does not define",
    Outcome.FILE_UNREADABLE: "the mapped file is gone or closed to us; root can open more",
    Outcome.UNKNOWN_REGISTER: "the unwind table needs a register that a callee did not save",
    Outcome.BAD_SP: "the unwind table leads to an impossible stack pointer",
    Outcome.BAD_PC: "a return address lies outside all code; the unwind table may be wrong",
    Outcome.STACK_UNREADABLE: "the callers are swapped out or lie on another stack",
    Outcome.COPY_LIMIT: "the stack is larger than the copy; raise --stack-limit",
    Outcome.TOO_DEEP: "the stack has more frames than a profile holds",
    Outcome.UNSUPPORTED_CPU: "the process runs code for a CPU that ebpfprof cannot unwind",
}


class UnwindError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome
