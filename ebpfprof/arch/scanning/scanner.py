"""What placing probes needs to know of instructions, in terms that fit every CPU."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub, ReadCode
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.scanning.scanner import Instructions

Instructions = dict[int, bytes]
"""By link address, in order. A gap is data, or bytes that are no instruction."""


class JumpOperand(NamedTuple):
    """base + index * scale + displacement, or the word there. -1 is no register."""

    base: int
    index: int = -1  # type: ignore[assignment]
    scale: int = 1
    displacement: int = 0
    is_memory: bool = False


class Transfer(NamedTuple):
    """An instruction after which another than the next may run."""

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
    def may_go_on(self) -> bool:
        return self.is_conditional or self.flow is Flow.CALL


class LinkInfo(NamedTuple):
    """What it takes to tell which addresses a file's code means."""

    read: ReadCode
    got: int
    is_absolute: bool  # it always runs at its link addresses, so constants can be addresses


class InstructionScanner(ABC):
    longest_instruction = 4
    pushed_by_call = 0
    alignment = 4
    has_literal_pools = True
    go_has_goroutine_register = True
    veneer_bytes = 0  # of a linker's detour for one instruction
    oldest_kernel = (5, 10)  # for which `can_probe` holds

    @abstractmethod
    def split(self, code: bytes, start: int) -> Instructions:
        """Straight through, leaving out the constants that the code itself loads."""

    @abstractmethod
    def transfers(self, instructions: Instructions) -> list[Transfer]: ...

    @abstractmethod
    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        """What looks like a call or a jump, with its target or its slot of the GOT.

        It is quick, since it does not split the code. So some are no instructions.
        """

    @abstractmethod
    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        """Those that the code computes or reads from. It may yield some that are none."""

    @abstractmethod
    def is_padding(self, instruction: bytes) -> bool:
        """Whether it does nothing, or only marks where a jump may land."""

    @abstractmethod
    def can_probe(self, instruction: bytes) -> bool:
        """Whether the kernel takes a probe on it, and then runs it rightly."""

    def always_fires(self, instruction: bytes) -> bool:
        """Whether a probe on it fires whatever the flags are."""
        return True

    def spares_arguments(self, instruction: bytes) -> bool:
        """Of one that takes no probe: whether a call looks the same from the next one."""
        return False

    def can_tell_if_taken(self, jump: Transfer) -> bool:
        """Whether a probe on a conditional jump learns which way it goes."""
        return False

    def through_helper(self, jump: Transfer, read: ReadCode) -> Transfer | None:
        """What a direct jump amounts to, if it leads to a compiler's stand-in for a transfer."""
        return None




def word_of(instruction: bytes) -> int:
    return int.from_bytes(instruction, "little")


def words_of(instructions: Instructions) -> Iterator[tuple[int, int]]:
    return ((address, int.from_bytes(code, "little")) for address, code in instructions.items())


def words_with_top(pattern: bytes, code: bytes, start: int) -> Iterator[tuple[int, int]]:
    """Those whose highest byte matches."""
    for match in re.finditer(pattern, code[3::4]):
        offset = 4 * match.start()
        yield start + offset, word_of(code[offset : offset + 4])


def split_words(
    code: bytes, start: int, constants: Callable[[int, int], range | None]
) -> Instructions:
    """`constants` gives the words that an instruction loads. Those are not asked in turn."""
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
