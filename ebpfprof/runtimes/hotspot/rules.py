"""Reads a sample's stack and registers, and describes guesses at the position of a caller."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import ending_rule
from ebpfprof.unwind.runtime import FrameCursor

UNREADABLE: Final = ending_rule(Outcome.RUNTIME_UNREADABLE)
UNREADABLE.method = "hotspot"

_ADDRESS_LIMIT: Final = 1 << 60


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


class CallerGuess:
    """Where the caller may be. The return address is in a stack slot, or else in a register."""

    def __init__(self, callers_sp: int, return_slot: int, return_register: int = 0) -> None:
        self.callers_sp = callers_sp
        self.return_slot = return_slot
        self.return_register = return_register
        self.fp_slot = 0  # if the caller's is no longer in the register

    def return_address(self, cursor: FrameCursor) -> int:
        if self.return_slot:
            return word(cursor, self.return_slot)
        return register(cursor, self.return_register)


def via_return_slot(slot: int) -> CallerGuess:
    return CallerGuess(slot + 8, slot)


def via_frame_pointer(frame: int) -> CallerGuess:
    guess = via_return_slot(frame + 8)
    guess.fp_slot = frame
    return guess
