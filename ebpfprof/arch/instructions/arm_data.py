"""The data that compilers put between ARM and Thumb instructions."""

import re
from itertools import takewhile

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.idioms import code_before
from ebpfprof.arch.instructions.effects import aligned_matches

_LITERAL_REACH = 4096
_BOUNDS_CHECK_REACH = 32
_SHORT_LOAD_OPCODES = range(0x48, 0x50)
_THUMB_NOP = b"\x00\xbf"

# The operands by which the 256 words before a literal would load it.
_COUNTDOWN = bytes(range(256))[::-1]

# ldr REG, [pc, #N], or vldr. A pattern that opens with a fixed byte is searched ten times faster.
_THUMB_WIDE_LOADS = (re.compile(rb"\xdf[\xf8\xed]"), re.compile(rb"\x9f\xed"))
_ARM_LOAD = re.compile(rb"\x9f[\xe5\xed]")


def is_literal(read: ReadCode, address: int) -> bool:
    """Whether the word at `address`, or after the nop there, is a constant that code loads."""
    thumb, address = address & 1, address & ~1
    if address & 2:
        if read(address, 2) != _THUMB_NOP:
            return False
        address += 2
    if not thumb:
        loads = aligned_matches(_ARM_LOAD, read, address - _LITERAL_REACH, address - 4, 2)
        return any(at + 6 + _offset(read(at - 2, 2), read(at + 1, 1)) == address for at in loads)
    if _has_short_load(read, address):
        return True
    wide = (
        at
        for load in _THUMB_WIDE_LOADS
        for at in aligned_matches(load, read, address - _LITERAL_REACH, address - 4, 2)
    )
    return any((at + 4 & ~3) + _offset(read(at + 2, 2), read(at + 1, 1)) == address for at in wide)


def _has_short_load(read: ReadCode, literal: int) -> bool:
    code = code_before(read, literal, 4 * len(_COUNTDOWN))
    for half in (len(code) % 4, len(code) % 4 + 2):
        operands = code[half::4]
        # This runs for every call, so all the operands are compared at once.
        wanted = _COUNTDOWN[len(_COUNTDOWN) - len(operands) :]
        misses = (int.from_bytes(operands) ^ int.from_bytes(wanted)).to_bytes(len(operands))
        index = -1
        while (index := misses.find(0, index + 1)) >= 0:
            at = half + 4 * index
            if code[at + 1] in _SHORT_LOAD_OPCODES and starts_instruction(
                read, literal - len(code) + at
            ):
                return True
    return False


def starts_instruction(read: ReadCode, address: int) -> bool:
    """Halfwords from 0xe800 up begin wide instructions, so a run of them comes in pairs."""
    high_bytes = read(address - 16, 16)[::-2]
    return sum(1 for _ in takewhile(lambda byte: byte >= 0xE8, high_bytes)) % 2 == 0


def _offset(field: bytes, opcode: bytes) -> int:
    number = int.from_bytes(field, "little")
    return 4 * (number & 0xFF) if opcode == b"\xed" else number & 0xFFF


def _case_count(read: ReadCode, table: int, index: int) -> int:
    for address in range(table - 8, table - _BOUNDS_CHECK_REACH, -2):
        code = read(address, 4).ljust(4)
        if index < 8 and code[1] == 0x28 + index:  # cmp INDEX, #N
            return code[0] + 1
        if (code[0], code[1], code[3]) == (0xB0 + index, 0xF1, 0x0F):  # cmp.w INDEX, #N
            return code[2] + 1
    return 0


def table_targets(read: ReadCode, table: int, entry_size: int, index: int) -> tuple[int, ...]:
    """Where tbb or tbh leads, if the check of register `index` tells the table's length."""
    count = _case_count(read, table & ~1, index)
    entries = read(table & ~1, entry_size * count)
    distances = {
        2 * int.from_bytes(entries[position : position + entry_size], "little")
        for position in range(0, len(entries), entry_size)
    }
    return tuple(table + each for each in sorted(distances) if each >= len(entries))
