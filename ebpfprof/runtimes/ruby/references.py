"""Finds what a function's machine code refers to, for the symbols that stripping removes."""

import re
from collections.abc import Iterator
from struct import iter_unpack

from ebpfprof.arch.patterns import pattern, signed_number
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.frame_table import eh_frame

Bounds = tuple[int, int]  # a function's start and size

_MAX_FUNCTION_BYTES = 1 << 14
# These also match within other instructions, so the caller must check each result.
_X86_BRANCH = pattern(rb"(?=[\xe8\xe9](....))")
_X86_RELATIVE_OPERAND = pattern(rb"(?=[\x39\x3b\x8b\x8d][\x05\x0d\x15\x1d\x25\x2d\x35\x3d](....))")


class References:
    """For x86_64 and arm64."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self._table = eh_frame(elf)
        self._is_x86 = elf.machine == X86_64.elf_machine

    def code(self, function: Bounds) -> bytes:
        return self._elf.read_at(function[0], min(function[1], _MAX_FUNCTION_BYTES))

    def callees(self, function: Bounds) -> list[Bounds]:
        """The functions that it calls or jumps to directly, in the order of its code."""
        code, start, table = self.code(function), function[0], self._table
        targets = _x86_targets(_X86_BRANCH, code) if self._is_x86 else _arm64_branches(code)
        found = []
        for target in targets:
            fde = table.find(start + target) if table else None
            if fde and fde.start == start + target != start:
                found.append((fde.start, fde.end - fde.start))
        return found

    def variables(self, function: Bounds) -> list[int]:
        """The addresses that it loads from or computes, in the order of its code."""
        code, start = self.code(function), function[0]
        if self._is_x86:
            return [start + target for target in _x86_targets(_X86_RELATIVE_OPERAND, code)]
        return list(_arm64_addresses(code, start))


def _x86_targets(instruction: re.Pattern[bytes], code: bytes) -> Iterator[int]:
    return (match.end(1) + signed_number(match[1]) for match in instruction.finditer(code))


def _words(code: bytes) -> Iterator[tuple[int, int]]:
    return ((4 * n, word) for n, (word,) in enumerate(iter_unpack("<I", code[: len(code) & ~3])))


def _signed(value: int, bits: int) -> int:
    return value - (value >> bits - 1 << bits)


def _arm64_branches(code: bytes) -> Iterator[int]:
    for offset, word in _words(code):
        if word >> 26 & 0x1F == 0b00101:  # b and bl
            yield offset + 4 * _signed(word & 0x3FFFFFF, 26)


def _arm64_addresses(code: bytes, start: int) -> Iterator[int]:
    """Follows `adrp` through the `add` or `ldr` that completes the address."""
    known: dict[int, int] = {}
    for offset, word in _words(code):
        result, base, immediate = word & 31, word >> 5 & 31, word >> 10 & 0xFFF
        if word & 0x9F000000 == 0x90000000:  # adrp
            pages = _signed(word >> 3 & 0x1FFFFC | word >> 29 & 3, 21)
            known[result] = (start + offset & -4096) + 4096 * pages
        elif base in known and word >> 22 == 0x244:  # add
            known[result] = known[base] + immediate
            yield known[result]
        elif base in known and word >> 22 in (0x2E5, 0x3E5):  # ldr of 4 or 8 bytes
            yield known[base] + (immediate << (word >> 30))
            known.pop(result, None)
