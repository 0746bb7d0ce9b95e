"""Names Python frames: decodes code objects, their strings and their line tables."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.events import Section
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.cpython.builds import PythonLayout
from ebpfprof.runtimes.cpython.remote import RemoteInterpreter, word_in
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import Site

UNNAMED: Final = Function("[unknown]", "")

# At either limit the cache is emptied, and code that still runs is read again.
_MAX_SITES: Final = 1 << 17
_MAX_CODE_BYTES: Final = 16 << 20
_BYTES_PER_CODE: Final = 400  # besides its line table

_RULE: Final = Rule("cpython")

Read = Callable[[int, int], bytes]  # takes an address and a size; gives all or nothing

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


class CodeObject:
    def __init__(self, function: Function, line_table: bytes) -> None:
        self.function = function
        self.line_table = line_table

    def line_at(self, layout: PythonLayout, address: int, instruction: int) -> int:
        """The line, or 0. `instruction` is the frame's field, and `address` is this object's."""
        table, first = self.line_table, self.function.start_line
        if not table:
            return 0
        if layout.minor >= 11:  # a pointer
            offset = instruction - address - layout.code_instructions
            if not -2 <= offset < 1 << 31:  # into a thread's own copy of the instructions
                return 0
            line = first if offset < 0 else int(_line_from_3_11(table, first, offset))
        elif instruction >> 31:  # a negative index: the code has not started
            line = first
        elif layout.minor == 10:
            line = int(_line_in_3_10(table, first, 2 * instruction))
        else:
            line = int(_line_before_3_10(table, first, instruction))
        return max(line, 0)


class PythonSymbolizer:
    """Caches the sites of Python frames. All processes that run one build share it."""

    def __init__(self, layout: PythonLayout) -> None:
        self.sites: IntMap[Site] = IntMap()  # by the sum of code hash and instruction
        self.listed_samples = self.missed_samples = 0  # with and without BPF's list of frames
        self._layout = layout
        self._codes: dict[int, CodeObject] = {}  # by code hash
        self._code_bytes = 0
        self._by_line: dict[tuple[Function, int], Site] = {}

    def has_read(self, code_hashes: set[int]) -> bool:
        return code_hashes <= self._codes.keys()

    def read_code(
        self, code_hash: int, address: int, copies: list[Section], remote: RemoteInterpreter
    ) -> None:
        """Reads a code object from BPF's copies, or else from the process if it still exists."""
        if code_hash in self._codes:
            return

        def read_copy(start: int, size: int) -> bytes:
            for copy in copies:
                offset = start - int(copy.address)
                if 0 <= offset <= len(copy.data) - size:
                    return copy.data[offset : offset + size]
            missed.append(start)
            return remote.context.read(remote.pid, start, size)

        missed: list[int] = []
        function = _read_function(self._layout, read_copy, address)
        was_copied = not missed
        table = _read_line_table(self._layout, read_copy, address)
        if missed and remote.is_freed(address, code_hash):
            function, table = function if was_copied else None, b""
        if function:
            self._add(code_hash, CodeObject(function, table))
        elif missed:
            self._add(code_hash, CodeObject(UNNAMED, b""))

    def site_at(
        self, code_hash: int, address: int, instruction: int, remote: RemoteInterpreter
    ) -> Site:
        if self.sites.count >= _MAX_SITES:
            self.sites = IntMap()
            self._by_line.clear()
        code = self._codes.get(code_hash) or CodeObject(UNNAMED, b"")
        key = (code.function, code.line_at(self._layout, address, instruction))
        if key not in self._by_line:
            self._by_line[key] = remote.context.make_site("[python]", [Line(*key)], _RULE)
        self.sites.put(code_hash + instruction, self._by_line[key])
        return self._by_line[key]

    def _add(self, code_hash: int, code: CodeObject) -> None:
        if self._code_bytes > _MAX_CODE_BYTES:
            self._codes, self._code_bytes = {}, 0
        self._codes[code_hash] = code
        self._code_bytes += _BYTES_PER_CODE + len(code.line_table)


def _read_function(layout: PythonLayout, read: Read, address: int) -> Function | None:
    at = layout.offsets
    head = read(address, at.code_bytes)
    name = _read_string(layout, read, word_in(head, at.code_full_name))
    file = _read_string(layout, read, word_in(head, at.code_file))
    if name is None or file is None:
        return None
    # With a system name, pprof would strip the brackets from <module> and <lambda>.
    return Function(name, "", file, word_in(head, at.code_first_line) & 0x7FFFFFFF)


def _read_line_table(layout: PythonLayout, read: Read, address: int) -> bytes:
    at = layout.offsets
    table = word_in(read(address, at.code_bytes), at.code_lines)
    size = word_in(read(table + at.bytes_length, 8), 0)
    return read(table + at.bytes_bytes, size) if size < _MAX_TABLE_BYTES else b""


def _read_string(layout: PythonLayout, read: Read, address: int) -> str | None:
    at = layout.offsets
    head = read(address, at.string_bytes)
    state = word_in(head, at.string_hash + 8) >> layout.string_kind_bit
    width, length = state & 7, word_in(head, at.string_length)
    if width not in _ENCODINGS or not state & _IS_COMPACT or length > _MAX_TEXT_LENGTH:
        return None
    more_fields = 0 if state & _IS_ASCII else layout.non_ascii_bytes
    data = read(address + at.string_bytes + more_fields, length * width)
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
