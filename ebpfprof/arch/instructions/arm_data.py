"""The data that compilers put between ARM and Thumb instructions."""

import re

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions.effects import aligned_matches

_LITERAL_REACH = 4096
_SHORT_LITERAL_REACH = 1024
_MOST_CASES = 256
_THUMB_NOP = b"\x00\xbf"

# Each finds the loads of one encoding: ldr REG, [pc, #N], or vldr.
_THUMB_LOAD = re.compile(rb"(?=.[\x48-\x4f])", re.DOTALL)
_THUMB_WIDE_LOAD = re.compile(rb"\xdf\xf8|[\x9f\xdf]\xed")
_ARM_LOAD = re.compile(rb"\x9f[\xe5\xed]")


def is_literal(read: ReadCode, address: int) -> bool:
    """Whether a literal pool starts at `address`, as one does after a function's last call."""
    thumb, address = address & 1, address & ~1
    if address & 2:
        if read(address, 2) != _THUMB_NOP:
            return False
        address += 2
    if not thumb:
        loads = aligned_matches(_ARM_LOAD, read, address - _LITERAL_REACH, address - 4, 2)
        return any(at + 6 + _offset(read(at - 2, 2), read(at + 1, 1)) == address for at in loads)
    short = aligned_matches(_THUMB_LOAD, read, address - _SHORT_LITERAL_REACH, address - 2, 2)
    if any((at + 4 & ~3) + 4 * read(at, 1)[0] == address for at in short):
        return True
    wide = aligned_matches(_THUMB_WIDE_LOAD, read, address - _LITERAL_REACH, address - 4, 2)
    return any((at + 4 & ~3) + _offset(read(at + 2, 2), read(at + 1, 1)) == address for at in wide)


def _offset(field: bytes, opcode: bytes) -> int:
    number = int.from_bytes(field, "little")
    return 4 * (number & 0xFF) if opcode == b"\xed" else number & 0xFFF


def table_targets(read: ReadCode, table: int, entry_size: int) -> tuple[int, ...]:
    """Where tbb or tbh leads. Its table has no stated length, but ends before the first case."""
    entries = read(table & ~1, entry_size * _MOST_CASES)
    distances: set[int] = set()
    end = len(entries)
    for position in range(0, len(entries), entry_size):
        distance = 2 * int.from_bytes(entries[position : position + entry_size], "little")
        if position >= end or distance <= position:  # the latter is padding
            break
        distances.add(distance)
        end = min(end, distance)
    return tuple(table + distance for distance in sorted(distances))
