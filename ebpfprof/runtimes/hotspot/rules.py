"""Unwind rules for the JVM's frames, and guesses at the position of a caller."""

# Compiled with mypyc.

import re
from collections.abc import Sequence
from typing import Final

from ebpfprof.native import i64, vec
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule
from ebpfprof.unwind.runtime import FrameCursor

# As DWARF numbers them.
RAX: Final = 0
RDX: Final = 1
RBX: Final = 3
RBP: Final = 6
RSP: Final = 7
R13: Final = 13
RIP: Final = 16

_ADDRESS_LIMIT: Final = 1 << 60

# In adapters:
# mov %rsp, %r13; sub $N, %rsp; and $-16, %rsp; and then push %rax, or mov %rax, (%rsp)
_MOVES_RETURN_ADDRESS: Final = re.compile(
    rb"(?P<keep>\x4c\x8b\xec)?(?:\x48\x83\xec.|\x48\x81\xec..\0\0)?(?:\x48\x83\xe4\xf0)?"
    rb"(?:\x50|\x48\x89\x04\x24)",
    re.DOTALL,
)
# mov %rsp, %r13, or lea 8(%rsp), %r13; mov %r13, %rsp; the jump into either kind of code
_NEXT_STEP: Final = re.compile(
    rb"\x4c\x8b\xec|\x4c\x8d\x6c\x24\x08|(?P<back>\x49\x8b\xe5)|(?P<interpret>\xff\xe1)|\x41\xff\xe3"
)


def word(cursor: FrameCursor, address: int) -> int:
    """A word of the copied stack, or 0 if it was not copied."""
    stack = cursor.stack
    return (
        int(stack.word(address)) if 0 < address < _ADDRESS_LIMIT and stack.has_word(address) else 0
    )


def register(cursor: FrameCursor, number: int) -> int:
    """A register's value, or 0 if it is unknown."""
    registers = cursor.registers
    return int(registers.values[number]) if registers.has(number) else 0


def make_rule(base: int, size: int, saved: list[int]) -> Rule:
    rule = Rule("hotspot")
    rule.base, rule.size, rule.return_register = base, size, RIP
    rule.saved = vec[i64]([i64(each) for each in saved])
    return rule


def fixed_rule(base: int, size: int, saved: list[int], other_slots: Sequence[int] = ()) -> Rule:
    """For frames that can be repeatable."""
    rule = make_rule(base, size, saved)
    rule.return_slot, rule.frame_pointer_slot = -8, -16 if RBP in saved else 0
    rule.other_slots = vec[i64]([i64(each) for each in other_slots])
    return rule


def sized_rule(frame_bytes: int, has_saved_rbp: bool) -> Rule:
    return fixed_rule(RSP, frame_bytes, [RIP, -8, RBP, -16] if has_saved_rbp else [RIP, -8])


UNREADABLE: Final = ending_rule(Outcome.RUNTIME_UNREADABLE)
UNREADABLE.method = "hotspot"
_BY_RBP: Final = make_rule(RBP, 16, [RIP, -8, RBP, -16])
# The call stub's native caller also needs RBX and R12 to R15.
CALL_STUB_RULE: Final = fixed_rule(
    RBP, 16, [RIP, -8, RBP, -16, RBX, -72, 12, -80, R13, -88, 14, -96, 15, -104]
)


def upcall_stub_rule(ahead: bytes) -> Rule:
    """An upcall stub keeps a frame pointer. `ahead` is the code that it is about to run."""
    if ahead.startswith((b"\x55\x48\x8b\xec", b"\xc3")):  # push %rbp; mov %rsp, %rbp. Or ret
        return sized_rule(8, False)
    return sized_rule(16, True) if ahead.startswith(b"\x48\x8b\xec") else _BY_RBP


class CallerGuess:
    """Where the caller may be. The return address is in a stack slot, or else in a register."""

    def __init__(self, callers_sp: int, return_slot: int, return_register: int = RIP) -> None:
        self.callers_sp = callers_sp
        self.return_slot = return_slot
        self.return_register = return_register
        self.rbp_slot = 0  # if the caller's is no longer in the register

    def return_address(self, cursor: FrameCursor) -> int:
        if self.return_slot:
            return word(cursor, self.return_slot)
        return register(cursor, self.return_register)

    def rule(self, cursor: FrameCursor) -> Rule:
        saved = [RIP, self.return_slot - self.callers_sp] if self.return_slot else []
        if self.rbp_slot:
            saved += [RBP, self.rbp_slot - self.callers_sp]
        rule = make_rule(RSP, self.callers_sp - int(cursor.sp), saved)
        rule.return_register = self.return_register
        return rule


def via_return_slot(slot: int) -> CallerGuess:
    return CallerGuess(slot + 8, slot)


def via_frame_pointer(frame: int) -> CallerGuess:
    guess = via_return_slot(frame + 8)
    guess.rbp_slot = frame
    return guess


def adapter_caller(ahead: bytes, cursor: FrameCursor) -> CallerGuess:
    """For an adapter, which passes arguments between compiled and interpreted code.

    It moves the return address through RAX, and keeps the caller's SP in R13. The code `ahead`
    shows how far it has come.
    """
    sp, kept = int(cursor.sp), register(cursor, R13)
    step = _NEXT_STEP.search(ahead)
    if step is not None and step["back"]:  # it is calling the VM to patch its caller
        return via_return_slot(kept)
    if moving := _MOVES_RETURN_ADDRESS.match(ahead):
        return CallerGuess(sp if moving["keep"] else kept, 0, RAX)
    # An interpreted caller is found by RBP, so its moved SP does not matter.
    return CallerGuess(kept, sp) if step is not None and step["interpret"] else via_return_slot(sp)
