"""The three formats of a code object's line table. Each gives 0 for code that has no line."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64

_NO_LINE_3_10: Final = -128
# The forms of an entry from 3.11 on. Those below the first stay on their line.
_ONE_LINE_FORMS: Final = 10
_NO_COLUMNS: Final = 13
_NO_LOCATION: Final = 15


def line_before_3_10(table: bytes, line: i64, offset: i64) -> i64:
    """Pairs of steps, in bytes and in lines, that lead to each line's start."""
    for position in range(0, len(table) - 1, 2):
        offset -= table[position]
        if offset < 0:
            break
        line += _signed(table[position + 1])
    return line


def line_in_3_10(table: bytes, line: i64, offset: i64) -> i64:
    """Pairs of a range's size in bytes and the step to its line."""
    for position in range(0, len(table) - 1, 2):
        step = _signed(table[position + 1])
        if step != _NO_LINE_3_10:
            line += step
        offset -= table[position]
        if offset < 0:
            return 0 if step == _NO_LINE_3_10 else line
    return 0


def line_from_3_11(table: bytes, line: i64, offset: i64) -> i64:
    """Only an entry's first byte has its top bit set: 1, the form in 4 bits, a size in 3."""
    for position in range(len(table)):
        first: i64 = table[position]
        if first < 0x80:
            continue
        form = first >> 3 & 15
        if _ONE_LINE_FORMS <= form < _NO_COLUMNS:
            line += form - _ONE_LINE_FORMS
        elif _NO_COLUMNS <= form < _NO_LOCATION:
            line += _signed_varint(table, position + 1)
        offset -= 2 * ((first & 7) + 1)
        if offset < 0:
            return 0 if form == _NO_LOCATION else line
    return 0


def _signed(byte: i64) -> i64:
    return byte - 256 if byte >= 128 else byte


def _signed_varint(table: bytes, start: i64) -> i64:
    value: i64 = 0
    for position in range(start, min(start + 6, len(table))):
        byte: i64 = table[position]
        value |= (byte & 63) << 6 * (position - start)
        if byte < 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
