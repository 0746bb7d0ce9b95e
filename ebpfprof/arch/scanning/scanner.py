"""The interface of a CPU's scanner, and helpers for CPUs with 4-byte instructions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub, ReadCode
from ebpfprof.arch.instructions.effects import Flow

Instructions = dict[int, bytes]
"""By link address, in order. A gap is data, or bytes that cannot be decoded."""


class JumpOperand(NamedTuple):
    """base + index * scale + displacement, or the word there. -1 is no register."""

    base: int
    index: int = -1  # type: ignore[assignment]
    scale: int = 1
    displacement: int = 0
    is_memory: bool = False


class Transfer(NamedTuple):
    """A control transfer: a call, jump, return or trap."""

    address: int
    end: int
    flow: Flow
    target: int | None = None  # of a direct call or jump
    is_conditional: bool = False
    condition: int = -1  # where a probe has to test it against the flags
    sp_offset: int = 0  # how much it takes off the stack, apart from what the call put there
    operand: JumpOperand | None = None  # None for a computed jump that is surely a switch
    slot: PltStub | None = None  # of a jump through the GOT

    @property
    def may_fall_through(self) -> bool:
        return self.is_conditional or self.flow is Flow.CALL


class LinkInfo(NamedTuple):
    """What is needed to resolve the addresses that a file's code computes."""

    read: ReadCode
    got: int
    is_absolute: bool  # it always runs at its link addresses, so constants can be addresses


class InstructionScanner(ABC):
    """Each CPU's module in this package has a subclass named `Scanner`."""

    longest_instruction = 4
    pushed_by_call = 0
    alignment = 4
    padding: tuple[int, ...] = ()
    has_literal_pools = True
    veneer_bytes = 0  # the size of a linker's veneer for one instruction
    oldest_kernel = (5, 10)  # for which `can_probe` is correct

    def __init__(self, word_size: int) -> None:
        self._word_size = word_size

    @abstractmethod
    def split(self, code: bytes, start: int) -> Instructions:
        """Decodes linearly, and leaves out the constants that the code itself loads."""

    @abstractmethod
    def transfers(self, instructions: Instructions) -> list[Transfer]: ...

    @abstractmethod
    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        """Byte patterns that look like a call or a jump, each with its target or GOT slot.

        The code is not decoded, which is fast but gives false matches.
        """

    @abstractmethod
    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        """The addresses that the code computes or reads from, with some false matches."""

    def is_padding(self, instruction: bytes) -> bool:
        """Whether it does nothing, or only marks where a jump may land."""
        return word_of(instruction) in self.padding

    @abstractmethod
    def can_probe(self, instruction: bytes) -> bool:
        """Whether the kernel accepts a probe on it, and then runs it correctly."""

    def always_fires(self, instruction: bytes) -> bool:
        """Whether a probe on it fires whatever the flags are."""
        return True

    def preserves_arguments(self, instruction: bytes) -> bool:
        """For one that cannot be probed: whether it leaves SP and the arguments alone."""
        return False

    def can_test_condition(self, jump: Transfer) -> bool:
        """Whether a probe on a conditional jump can find out if the jump is taken."""
        return False

    def resolve_thunk(self, jump: Transfer, read: ReadCode) -> Transfer | None:
        """The transfer that a direct jump performs through a thunk, such as a retpoline."""
        return None


def word_of(instruction: bytes) -> int:
    return int.from_bytes(instruction, "little")


def words_of(instructions: Instructions) -> Iterator[tuple[int, int]]:
    return ((address, int.from_bytes(code, "little")) for address, code in instructions.items())


def words_with_top(pattern: bytes, code: bytes, start: int) -> Iterator[tuple[int, int]]:
    """The words whose highest byte matches, with their addresses."""
    for match in re.finditer(pattern, code[3::4]):
        offset = 4 * match.start()
        yield start + offset, word_of(code[offset : offset + 4])


def split_words(
    code: bytes, start: int, constants: Callable[[int, int], range | None]
) -> Instructions:
    """`constants` gives the addresses that an instruction loads, which are skipped as data."""
    instructions: Instructions = {}
    data: set[int] = set()
    for offset, word in enumerate(memoryview(code[: len(code) & ~3]).cast("I")):
        address = start + 4 * offset
        if address not in data:
            instructions[address] = code[4 * offset : 4 * offset + 4]
            if loaded := constants(address, word):
                data.update(loaded)
    for address in data & instructions.keys():
        del instructions[address]
    return instructions
