"""Sites for Python frames, shared by all the processes that run one build."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.events import Section
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.cpython import code_objects
from ebpfprof.runtimes.cpython.builds import Layout
from ebpfprof.runtimes.cpython.remote import Remote, word_in
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import Site

UNNAMED: Final = Function("[unknown]", "")

# Past either, we start afresh, and read again what is still running.
_MAX_PLACES: Final = 1 << 17
_MAX_CODE_BYTES: Final = 16 << 20
_BYTES_PER_CODE: Final = 400  # besides its line table

_RULE: Final = Rule("cpython")


class Names:
    def __init__(self, layout: Layout) -> None:
        self.by_place: IntMap[Site] = IntMap()  # by the sum of stamp and instruction
        self.listed_samples = self.missed_samples = 0  # with and without BPF's list of frames
        self._layout = layout
        self._codes: dict[int, Code] = {}  # by stamp
        self._code_bytes = 0
        self._by_line: dict[tuple[Function, int], Site] = {}

    def knows(self, stamps: set[int]) -> bool:
        return stamps <= self._codes.keys()

    def learn(self, stamp: int, address: int, copies: list[Section], remote: Remote) -> None:
        """From the copies that BPF has made, or else from the process, if it still has it."""
        if stamp in self._codes:
            return

        def read_copy(start: int, size: int) -> bytes:
            for copy in copies:
                offset = start - int(copy.address)
                if 0 <= offset <= len(copy.data) - size:
                    return copy.data[offset : offset + size]
            missed.append(start)
            return remote.host.read(remote.pid, start, size)

        missed: list[int] = []
        function = read_function(self._layout, read_copy, address)
        was_copied = not missed
        table = read_line_table(self._layout, read_copy, address)
        if missed and remote.stamp_of(address) != stamp:  # it is gone for good
            function, table = function if was_copied else None, b""
        if function or missed:
            self._keep(stamp, Code(function, table) if function else Code(UNNAMED, b""))

    def site_at(self, stamp: int, address: int, instruction: int, remote: Remote) -> Site:
        if self.by_place.count >= _MAX_PLACES:
            self.by_place = IntMap()
            self._by_line.clear()
        code = self._codes.get(stamp) or Code(UNNAMED, b"")
        key = (code.function, code.line_at(self._layout, address, instruction))
        if key not in self._by_line:
            self._by_line[key] = remote.host.make_site("[python]", [Line(*key)], _RULE)
        self.by_place.put(stamp + instruction, self._by_line[key])
        return self._by_line[key]

    def _keep(self, stamp: int, code: Code) -> None:
        if self._code_bytes > _MAX_CODE_BYTES:
            self._codes, self._code_bytes = {}, 0
        self._codes[stamp] = code
        self._code_bytes += _BYTES_PER_CODE + len(code.line_table)


# MERGED: Decodes code objects and the strings in them.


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
            offset, find = (
                instruction - address - layout.code_instructions,
                code_objects.line_from_3_11,
            )
            if not -2 <= offset < 1 << 31:  # a thread's own copy of the instructions
                return 0
        else:
            offset = instruction - (1 << 32) if instruction >> 31 else instruction
            find = (
                code_objects.line_in_3_10 if layout.minor == 10 else code_objects.line_before_3_10
            )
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


# MERGED: The three formats of a code object's line table. Each gives 0 for code that has no line.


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
