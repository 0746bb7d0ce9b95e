"""Names Python frames: decodes code objects, their strings and their line tables."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.cpython.layouts import PythonLayout
from ebpfprof.runtimes.listing.reader import Code, Memory

_INIT_SHIM: Final = "__init__"  # the file of a frame that 3.13 puts under a call of __init__
_MAX_TEXT_LENGTH: Final = 4096
_MAX_TABLE_BYTES: Final = 4 << 20
# Bits in the state of a string, after its kind.
_IS_COMPACT: Final = 8
_IS_ASCII: Final = 16
_ENCODINGS: Final = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}

_NO_LINE_3_10: Final = -128
# The forms of an entry from 3.11 on. Lower forms do not change the line.
_ONE_LINE_FORMS: Final = 10
_NO_COLUMNS: Final = 13
_NO_LOCATION: Final = 15


class CodeObject(Code):
    def __init__(
        self, layout: PythonLayout, address: int, function: Function, line_table: bytes
    ) -> None:
        super().__init__(function, len(line_table))
        self._minor = layout.minor
        self._instructions = address + layout.code_instructions
        self._line_table = line_table

    def lines_at(self, position: int) -> list[Line]:
        if self._minor >= 13 and self.function.file == _INIT_SHIM:
            return []
        return [Line(self.function, max(self._line_at(position), 0) if self._line_table else 0)]

    def _line_at(self, instruction: int) -> int:
        table, first = self._line_table, self.function.start_line
        if self._minor >= 11:  # a pointer
            offset = instruction - self._instructions
            if not -2 <= offset < 1 << 31:  # into a thread's own copy of the instructions
                return 0
            return first if offset < 0 else int(_line_from_3_11(table, first, offset))
        index = instruction & 0xFFFFFFFF  # an int, which has another beside it
        if index >> 31:  # the code has not started
            return first
        if self._minor == 10:
            return int(_line_in_3_10(table, first, 2 * index))
        return int(_line_before_3_10(table, first, index))


def read_function(layout: PythonLayout, memory: Memory, address: int) -> Function | None:
    at = layout.offsets
    head = memory.read(address, at.code_bytes)
    name = read_string(layout, memory, memory.word_in(head, at.code_full_name))
    file = read_string(layout, memory, memory.word_in(head, at.code_file))
    if name is None or file is None:
        return None
    # With a system name, pprof would strip the brackets from <module> and <lambda>.
    return Function(name, "", file, memory.word_in(head, at.code_first_line) & 0x7FFFFFFF)


def read_line_table(layout: PythonLayout, memory: Memory, address: int) -> bytes:
    at = layout.offsets
    table = memory.word_in(memory.read(address, at.code_bytes), at.code_lines)
    size = memory.word(table + at.bytes_length)
    return memory.read(table + at.bytes_bytes, size) if size < _MAX_TABLE_BYTES else b""


def read_string(layout: PythonLayout, memory: Memory, address: int) -> str | None:
    at = layout.offsets
    head = memory.read(address, at.string_bytes)
    state = memory.word_in(head, at.string_hash + memory.word_size) >> at.string_kind_bit
    width, length = state & 7, memory.word_in(head, at.string_length)
    if width not in _ENCODINGS or not state & _IS_COMPACT or length > _MAX_TEXT_LENGTH:
        return None
    more_fields = 0 if state & _IS_ASCII else at.non_ascii_bytes
    data = memory.read(address + at.string_bytes + more_fields, length * width)
    return data.decode(_ENCODINGS[width], "replace") if len(data) == length * width else None


def _line_before_3_10(table: bytes, line: i64, offset: i64) -> i64:
    """Pairs of steps, in bytes and in lines, that lead to each line's start."""
    for position in range(0, len(table) - 1, 2):
        offset -= table[position]
        if offset < 0:
            break
        line += _signed(table[position + 1])
    return line


def _line_in_3_10(table: bytes, line: i64, offset: i64) -> i64:
    """Pairs of a range's size in bytes and the step to its line."""
    for position in range(0, len(table) - 1, 2):
        step = _signed(table[position + 1])
        if step != _NO_LINE_3_10:
            line += step
        offset -= table[position]
        if offset < 0:
            return 0 if step == _NO_LINE_3_10 else line
    return 0


def _line_from_3_11(table: bytes, line: i64, offset: i64) -> i64:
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
