"""What the CPUs with 4-byte instructions share."""

import re
from collections.abc import Callable, Iterator

from ebpfprof.arch.scanning.scanner import Instructions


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
