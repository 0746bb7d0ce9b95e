"""Decodes code objects and the strings in them."""

from collections.abc import Callable
from typing import Final

from ebpfprof.profile.model import Function
from ebpfprof.runtimes.cpython import lines
from ebpfprof.runtimes.cpython.layouts import Layout
from ebpfprof.runtimes.cpython.remote import word_in

Read = Callable[[int, int], bytes]  # takes an address and a size; gives all or nothing

_MAX_TEXT_LENGTH: Final = 4096
_MAX_TABLE_BYTES: Final = 4 << 20
_IS_COMPACT: Final = 8
_IS_ASCII: Final = 16
_ENCODINGS: Final = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


class Code:
    def __init__(self, function: Function, line_table: bytes) -> None:
        self.function = function
        self.line_table = line_table

    def line_at(self, layout: Layout, address: int, instruction: int) -> int:
        """`instruction` is as the frame has it, and `address` is this object's."""
        table, first = self.line_table, self.function.start_line
        if layout.minor >= 11:
            offset, find = instruction - address - layout.code_instructions, lines.line_from_3_11
            if not -2 <= offset < 1 << 31:  # a thread's own copy of the instructions
                return 0
        else:
            offset = instruction - (1 << 32) if instruction >> 31 else instruction
            find = lines.line_in_3_10 if layout.minor == 10 else lines.line_before_3_10
            offset *= 2 if layout.minor == 10 else 1
        if not table:
            return 0
        return first if offset < 0 else max(int(find(table, first, offset)), 0)


def read_function(layout: Layout, read: Read, address: int) -> Function | None:
    at = layout.offsets
    head = read(address, at.code_bytes)
    name = _text(layout, read, word_in(head, at.code_full_name))
    file = _text(layout, read, word_in(head, at.code_file))
    if name is None or file is None:
        return None
    # Without a system name, pprof leaves the brackets of <module> and <lambda> alone.
    return Function(name, "", file, word_in(head, at.code_first_line) & 0x7FFFFFFF)


def read_line_table(layout: Layout, read: Read, address: int) -> bytes:
    at = layout.offsets
    table = word_in(read(address, at.code_bytes), at.code_lines)
    size = word_in(read(table + at.bytes_length, 8), 0)
    return read(table + at.bytes_bytes, size) if size < _MAX_TABLE_BYTES else b""


def _text(layout: Layout, read: Read, address: int) -> str | None:
    at = layout.offsets
    head = read(address, at.string_bytes)
    state = word_in(head, at.string_hash + 8) >> layout.string_kind_bit
    width, length = state & 7, word_in(head, at.string_length)
    if width not in _ENCODINGS or not state & _IS_COMPACT or length > _MAX_TEXT_LENGTH:
        return None
    more_fields = 0 if state & _IS_ASCII else 24 if layout.minor < 12 else 16
    data = read(address + at.string_bytes + more_fields, length * width)
    return data.decode(_ENCODINGS[width], "replace") if len(data) == length * width else None
