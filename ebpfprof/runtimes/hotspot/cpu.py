"""What the JVM's generated code does on one CPU. `x86_64` and `arm64` implement this.

On both, a complete frame ends in a frame record:

    | caller's frame  |
    | return address  |
    | caller's FP     |
    | ...             |  <- SP

A call on x86_64 pushes the return address. On arm64 it is in the link register until the record
is saved, and again once that is restored.
"""

# Compiled with mypyc.

from collections.abc import Callable, Sequence
from typing import Final

from ebpfprof.native import i64, vec
from ebpfprof.runtimes.hotspot.rules import CallerGuess, register, via_return_slot, word
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

PROLOGUE_BYTES: Final = 160
AHEAD_BYTES: Final = 768  # a barrier's slow path saves and restores every live register

# The bytes from SP to the return address's slot, and whether the frame record is saved.
FrameDepth = tuple[int, bool]

# The states of an interpreted frame in a range of code.
COMPLETE: Final = 0
CALLED: Final = 1  # the return address is on top of the stack
PUSHING_LOCALS: Final = 2  # the return address is in a register
LINKING: Final = 3  # SP points at the frame record
LINKED: Final = 4  # FP does, and the caller's SP is only in a register
FILLING: Final = 5  # the caller's SP is in the frame
LEAVING: Final = 6  # as LINKED
LEFT: Final = 7  # FP is the caller's again
RETURNING: Final = 8  # and the return address is in a register
FRAMELESS: Final = 9  # an intrinsic method, which makes no frame


class InterpreterRange:
    """A range of the interpreter's code, by its offsets, in which the frame is in one state."""

    def __init__(
        self, start: int, end: int, state: int, sp_register: int, return_register: int
    ) -> None:
        self.start = start
        self.end = end
        self.state = state
        self.sp_register = sp_register  # has the caller's SP
        self.return_register = return_register


class Prologue:
    """The offsets from an entry at which its code begins to build the frame, and has done so."""

    def __init__(self, entry: int, start: int, end: int, saves_record_last: bool) -> None:
        self.entry = entry
        self.start = start
        self.end = end
        self.saves_record_last = saves_record_last


class JvmCpu:
    """Registers have their DWARF numbers."""

    def __init__(
        self, sp: int, frame_pointer: int, return_register: int, pushed_bytes: int
    ) -> None:
        self.sp = sp
        self.frame_pointer = frame_pointer
        self.return_register = return_register
        self.pushed_bytes = pushed_bytes  # by a call
        self.no_frame: FrameDepth = (pushed_bytes - 8, False)
        # Set by each CPU:
        self.method_register = 0  # at a method's interpreted entry
        self.bytecode_register = 0
        self.exception_register = 0  # has the PC at which an exception continues
        self.call_bytes = 0  # of the longest sequence that makes a call
        self.call_stub_rule = self.record_rule([])

    def prologue(self, entry: int, code: bytes) -> Prologue:
        raise NotImplementedError

    def depth_from_code_ahead(self, code: bytes, frame_bytes: int) -> FrameDepth:
        """Follows `code` without branching, through an epilogue or the pops of extra words.

        The JVM gives the frame's size, so only the difference is needed. `unwind.analysis` works
        out the whole size, by searching the function's paths with capstone.
        """
        raise NotImplementedError

    def extra_bytes_in_call(self, read: Callable[[int, int], bytes], return_address: int) -> int:
        """What a compiled method has pushed beyond its frame, for a call that has a record."""
        return 0

    def call_target(self, before: bytes, return_address: int) -> int:
        """The target of the call that ends `before`: 0 if it is indirect, -1 without a call."""
        raise NotImplementedError

    def trampoline_target(self, read: Callable[[int, int], bytes], address: int) -> int:
        """Where a call of an address in the caller's own blob leads."""
        return address

    def is_poll(self, code: bytes, at: int) -> bool:
        raise NotImplementedError

    def branches(self, code: bytes, is_trap: Callable[[int], bool]) -> dict[int, list[int]]:
        """Where control goes from each instruction that ends a block, by the offset past it.

        An uncommon trap never returns, and unrelated code follows it.
        """
        raise NotImplementedError

    def entry_ranges(self, code: bytes, start: int, end: int) -> list[InterpreterRange]:
        """For the interpreter's entry of one kind of method."""
        raise NotImplementedError

    def exit_ranges(self, code: bytes) -> list[InterpreterRange]:
        raise NotImplementedError

    def saved_bytecode_slots(self, code: bytes) -> list[int]:
        """The offset from FP in each of the interpreter's stores of its bytecode register."""
        raise NotImplementedError

    def adapter_caller(self, ahead: bytes, cursor: FrameCursor) -> CallerGuess:
        """For an adapter, which passes arguments between compiled and interpreted code.

        It moves SP. The code `ahead` shows how far it has come.
        """
        raise NotImplementedError

    def upcall_stub_rule(self, ahead: bytes) -> Rule:
        """An upcall stub keeps a frame pointer. `ahead` is the code that it is about to run."""
        raise NotImplementedError

    def depth_in(self, prologue: Prologue, pc: int, frame_bytes: int) -> FrameDepth | None:
        """None once the frame is built."""
        offset = pc - prologue.entry
        if offset < prologue.start:
            return self.no_frame
        if offset >= prologue.end:
            return None
        return (frame_bytes - 8, False) if prologue.saves_record_last else (8, True)

    def caller_on_entry(self, sp: int) -> CallerGuess:
        """For code that has no frame."""
        return (
            via_return_slot(sp) if self.pushed_bytes else CallerGuess(sp, 0, self.return_register)
        )

    def return_address_on_entry(self, cursor: FrameCursor) -> int:
        if self.pushed_bytes:
            return word(cursor, int(cursor.sp))
        return register(cursor, self.return_register)

    def sized_rule(self, frame_bytes: int, has_record: bool) -> Rule:
        if not (has_record or self.pushed_bytes):
            return self._rule(self.sp, frame_bytes, [])
        saved = [self.return_register, -8, *([self.frame_pointer, -16] if has_record else [])]
        return self._repeatable_rule(self.sp, frame_bytes, saved, ())

    def record_rule(self, also_saved: list[int], other_slots: Sequence[int] = ()) -> Rule:
        """For a frame whose FP points at its record. Offsets are from the record's end."""
        saved = [self.return_register, -8, self.frame_pointer, -16, *also_saved]
        return self._repeatable_rule(self.frame_pointer, 16, saved, other_slots)

    def rule_of(self, guess: CallerGuess, cursor: FrameCursor) -> Rule:
        sp = guess.callers_sp
        saved = [self.return_register, guess.return_slot - sp] if guess.return_slot else []
        if guess.fp_slot:
            saved += [self.frame_pointer, guess.fp_slot - sp]
        rule = self._rule(self.sp, sp - int(cursor.sp), saved)
        if not guess.return_slot:
            rule.return_register = guess.return_register
        return rule

    def _rule(self, base: int, size: int, saved: list[int]) -> Rule:
        rule = Rule("hotspot")
        rule.base, rule.size, rule.return_register = base, size, self.return_register
        rule.saved = vec[i64]([i64(each) for each in saved])
        return rule

    def _repeatable_rule(
        self, base: int, size: int, saved: list[int], other_slots: Sequence[int]
    ) -> Rule:
        rule = self._rule(base, size, saved)
        rule.return_slot, rule.frame_pointer_slot = -8, -16 if self.frame_pointer in saved else 0
        rule.other_slots = vec[i64]([i64(each) for each in other_slots])
        return rule
