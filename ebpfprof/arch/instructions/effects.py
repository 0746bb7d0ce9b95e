"""What unwinding needs to know about an instruction, in terms that fit every CPU.

Registers are identified by their DWARF numbers. Loads and stores move whole words.
"""

# Compiled with mypyc.

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Final, NamedTuple, Protocol

from ebpfprof.arch.descriptor import Arch, ReadCode

ZERO: Final = -1
"""A register that always reads as 0, so that constants need no effect of their own."""
OTHER: Final = -2
"""Any operand whose value is not tracked."""

_PIECE_BYTES = 1024
_CONTEXT_BYTES = 20  # how far a pattern may look around its match


class Assign(NamedTuple):
    """target = source + offset"""

    target: int
    source: int
    offset: int = 0


class Combine(NamedTuple):
    """target = left + sign * right"""

    target: int
    left: int
    right: int
    sign: int


class Load(NamedTuple):
    target: int
    base: int
    offset: int


class Store(NamedTuple):
    source: int
    base: int
    offset: int


Effect = Assign | Combine | Load | Store


def clobber(register: int) -> Effect:
    return Assign(register, OTHER)


def signed(number: int, bits: int) -> int:
    return number - (number >> (bits - 1) << bits)


class Flow(Enum):
    NEXT = auto()
    PADDING = auto()  # like NEXT; after a call it hints that the call does not return
    CALL = auto()
    FINAL_CALL = auto()  # does not return; data follows it
    HELPER_CALL = auto()  # does nothing but the instruction's effects, and needs no frame
    JUMP = auto()
    COMPUTED_JUMP = auto()  # either a switch or a tail call
    TAIL_CALL = auto()  # through a pointer, as in a PLT stub
    RETURN = auto()
    TRAP = auto()


CALLS: Final = (Flow.CALL, Flow.FINAL_CALL, Flow.HELPER_CALL)
EXITS: Final = (Flow.RETURN, Flow.TAIL_CALL)


class Instruction:
    __slots__ = ("bypass", "effects", "end", "flow", "popped_arguments", "targets")

    def __init__(
        self,
        end: int,
        effects: tuple[Effect, ...] = (),
        flow: Flow = Flow.NEXT,
        targets: tuple[int, ...] = (),
        bypass: int | None = None,
    ) -> None:
        self.end = end
        self.effects = effects
        self.flow = flow
        self.targets = targets  # of a direct call or a jump; of a computed one, any that are known
        self.bypass = bypass  # the next address if a condition fails; neighbours may share it
        self.popped_arguments = 0  # bytes that a return takes off its caller's stack


class Convention:
    """The parts of the calling convention that code analysis relies on."""

    def __init__(
        self, arch: Arch, callee_saved: tuple[int, ...], call_sizes: tuple[int, ...] = (4,)
    ) -> None:
        self.word_size = arch.word_size
        self.sp = arch.sp
        self.return_register = arch.return_register
        self.callee_saved = callee_saved
        self.frame_pointers = sorted([layouts[0].base for layouts in arch.frame_records])
        self.call_sizes = call_sizes  # of the calls to recognize from their return address
        self.call_pushes = arch.return_register == arch.pc  # instead of using a link register
        self.passes_on_stack = not arch.calling.arguments  # a callee may pop one, for a struct
        self.stack_alignment = 16  # of SP at a call
        self.conditional_reach = 0  # how many bytes of an epilogue may depend on one condition


class Decoder(Protocol):
    """Addresses are link addresses, with whatever low bit selects the instruction set."""

    convention: Convention

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        """None where there is no valid instruction."""

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        """The addresses from `end` back to `start` that look like a prologue."""


def matches_backward(
    pattern: re.Pattern[bytes], read: ReadCode, start: int, end: int, alignment: int
) -> Iterator[int]:
    """Searches a piece at a time, since the first few matches are nearly always enough."""
    for last in range(end, max(start, 0) - 1, -_PIECE_BYTES):
        first = max(last - _PIECE_BYTES + 1, start)
        found = aligned_matches(pattern, read, first - _CONTEXT_BYTES, last, alignment)
        yield from (address for address in reversed(found) if address >= first)


def aligned_matches(
    pattern: re.Pattern[bytes], read: ReadCode, start: int, end: int, alignment: int
) -> list[int]:
    """Where `pattern` matches from `start` to `end`, or in as much of that as the file has."""
    start = max(start, 0)
    while len(code := read(start, end - start + _CONTEXT_BYTES)) < end - start:
        start = (start + end + 1) // 2
    found = (start + match.start() for match in pattern.finditer(code))
    return [address for address in found if address % alignment == 0 and address <= end]
