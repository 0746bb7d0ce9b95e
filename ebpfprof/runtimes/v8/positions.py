"""Decodes V8's tables that lead from an offset in code to an offset in a script."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.int_map import bisect_left_i64
from ebpfprof.native import append, i64, vec

_MAX_NUMBER_BITS: Final = 49
_VALUE_MASK: Final = (1 << 47) - 1
_LAST_PREFIX: Final = 3  # Wide, ExtraWide, and their forms for the debugger


def make_position(offset: int, inlining: int) -> int:
    return (offset + 1 & 0x3FFFFFFF) << 1 | (inlining + 1 & 0xFFFF) << 31


def script_offset(position: int) -> int:
    """-1 if the position has none."""
    return -1 if position & 1 else (position >> 1 & 0x3FFFFFFF) - 1


def inlining_id(position: int) -> int:
    """-1 in the outermost function."""
    return (position >> 31 & 0xFFFF) - 1


class PositionTable:
    """A step function. It is empty if the table is damaged."""

    def __init__(self) -> None:
        self.offsets = vec[i64]()
        self.values = vec[i64]()

    def add(self, offset: i64, value: i64) -> None:
        self.offsets = append(self.offsets, offset)
        self.values = append(self.values, value)

    def at(self, offset: i64) -> int:
        """0 before the first entry."""
        index = bisect_left_i64(self.offsets, offset + 1)
        return int(self.values[index - 1]) if index else 0

    def last_offset(self) -> int:
        return int(self.offsets[len(self.offsets) - 1]) if len(self.offsets) else -1


def _numbers(data: bytes) -> vec[i64]:
    """Seven bits to a byte, the lowest first."""
    numbers = vec[i64]()
    number: i64 = 0
    shift: i64 = 0
    for index in range(i64(len(data))):
        byte: i64 = data[index]
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers = append(numbers, number)
            number = shift = 0
        elif shift >= _MAX_NUMBER_BITS:
            return vec[i64]()
    return numbers


def source_positions(data: bytes, flag_bits: i64) -> PositionTable:
    """Pairs of differences: the code offset above some flags, and the position in zigzag form."""
    table, numbers = PositionTable(), _numbers(data)
    offset: i64 = -1  # the entry of the function
    position: i64 = 0
    for index in range(0, i64(len(numbers)) - 1, 2):
        change = numbers[index + 1]
        offset += numbers[index] >> flag_bits & 0xFFFFFFF
        position = position + (change >> 1 ^ -(change & 1)) & _VALUE_MASK
        table.add(offset, position)
    return table


def baseline_positions(
    data: bytes, bytecodes: bytes, sizes: bytes, positions: PositionTable
) -> PositionTable:
    """`data` has the size of the prologue, and then that of each bytecode's machine code.

    `sizes` has a row of the bytecodes' own sizes for each width of operands.
    """
    table, numbers = PositionTable(), _numbers(data)
    count: i64 = len(sizes) // 3
    if not (count > _LAST_PREFIX and len(numbers)):
        return table
    table.add(0, positions.at(-1))
    pc: i64 = numbers[0]
    at: i64 = 0
    for index in range(1, i64(len(numbers))):
        if at >= len(bytecodes):
            return PositionTable()
        table.add(pc, positions.at(at))
        pc += numbers[index] & 0xFFFFFFF
        row: i64 = 0
        if bytecodes[at] <= _LAST_PREFIX and at + 1 < len(bytecodes):
            row = 1 + (bytecodes[at] & 1)
            at += 1
        if bytecodes[at] >= count:
            return PositionTable()
        at += sizes[row * count + bytecodes[at]]
    return table if at == len(bytecodes) else PositionTable()
