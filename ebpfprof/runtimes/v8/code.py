"""Finds the compiled code that contains a PC, and the functions that it has inlined."""

# Compiled with mypyc.

from bisect import bisect_right
from struct import iter_unpack
from typing import Final

from ebpfprof.events import SPAN
from ebpfprof.native import i64, read_i64_le
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.v8.functions import Functions, JsFunction
from ebpfprof.runtimes.v8.heap import ADDRESS_MASK, PAGE_BYTES, Heap, HeapError, HeapObject
from ebpfprof.runtimes.v8.maglev import maglev_positions
from ebpfprof.runtimes.v8.positions import (
    PositionTable,
    baseline_positions,
    inlining_id,
    source_positions,
)

LEAD_BYTES: Final = 8  # kept from before the instructions, since BPF reads backward from a PC

_ALIGNMENT: Final = 16
_MAX_CODE_BYTES: Final = 1 << 20
_MAX_HEADER_BYTES: Final = 256
_MAX_INLININGS: Final = 4096
_MAX_INLINING_DEPTH: Final = 64
_POSITION_MASK: Final = (1 << 47) - 1
_INLINING_BYTES: Final = 16
_TRAPS: Final = (b"\xcc" * 4, b"\0\0\x20\xd4")  # int3 and brk
_MAX_REGEXP_FIELDS: Final = 12


class Code:
    """`evidence` has addresses, and bytes that stay there for as long as the code does."""

    def __init__(self, start: int, end: int, evidence: list[tuple[int, bytes]]) -> None:
        self.start: i64 = start
        self.end: i64 = end
        self.spans = b"".join([SPAN.pack(address, len(data)) for address, data in evidence])
        self.content = b"".join([data for _, data in evidence])
        self.header: HeapObject | None = None  # None for WebAssembly
        self.instructions = b""
        self.is_erased = False  # V8 14 fills deoptimized code with traps
        self.is_regexp = False
        self.attempts_left = 0  # to find its pattern
        self.is_stale = False
        self.trusted_until: i64 = 0
        self.function: JsFunction | None = None  # None for a stub or a regular expression
        self.stub: Function | None = None
        self.positions = PositionTable()
        self.inlinings: list[tuple[JsFunction, int]] = []  # each with the position of its call

    def read(self, address: int, size: int) -> bytes:
        """Pads with traps."""
        at = address - int(self.start) + LEAD_BYTES
        return (b"\xcc" * -at + self.instructions[max(at, 0) : at + size]).ljust(size, b"\xcc")

    def lines(self, function: JsFunction, offset: int) -> list[Line]:
        """Innermost first."""
        lines, position = list[Line](), self.positions.at(offset)
        if not len(self.positions.offsets):
            return [Line(function.function, 0)]
        while 0 <= (index := inlining_id(position)) < len(self.inlinings):
            if len(lines) == _MAX_INLINING_DEPTH:
                raise HeapError
            inlined, call = self.inlinings[index]
            if inlined.script is not None:
                lines.append(inlined.line(position))
            position = call
        if index >= 0:
            raise HeapError
        return [*lines, function.line(position)]


class CodeSpace:
    """The code of one process that samples have been in."""

    def __init__(self, heap: Heap, functions: Functions, bytecode_sizes: bytes) -> None:
        self._heap = heap
        self._layout = heap.layout
        self._functions = functions
        self._bytecode_sizes = bytecode_sizes
        self._starts: list[int] = []
        self._codes: list[Code] = []
        self.size = 0  # roughly, in bytes

    def clear(self) -> None:
        self._starts, self._codes, self.size = [], [], 0

    def known_at(self, address: int) -> Code | None:
        index = bisect_right(self._starts, address) - 1
        return self._codes[index] if index >= 0 and address < self._codes[index].end else None

    def read_at(self, address: int) -> Code | None:
        """Searches backward for the header of the instructions. None if there is none."""
        end = address + 1
        while end > address - _MAX_CODE_BYTES:
            page = (end - 1) & -PAGE_BYTES
            data = self._heap.read(page, PAGE_BYTES)
            for at in range(i64(end - 1 - page) & -_ALIGNMENT, -1, -_ALIGNMENT):
                word = read_i64_le(data, at)
                is_pointer = word & 7 == 1 and PAGE_BYTES < word <= ADDRESS_MASK
                if is_pointer and (header := self._header_at(page + int(at), word)) is not None:
                    return self._read_code(header, address, (page + int(at), data[at : at + 16]))
            end = page
        return None

    def add(self, code: Code) -> None:
        """Replaces what it overlaps."""
        first = bisect_right(self._starts, code.start)
        if first and self._codes[first - 1].end > code.start:
            first -= 1
        last = bisect_right(self._starts, code.end - 1)
        for old in self._codes[first:last]:
            old.is_stale = True
        self._starts[first:last], self._codes[first:last] = [code.start], [code]
        self.size += len(code.instructions) + 16 * len(code.positions.offsets) + 1000

    def kind_of(self, header: HeapObject) -> int:
        layout = self._layout
        return (header.int32(layout.code_flags) & layout.kind_mask) >> layout.kind_shift

    def name_baseline(self, code: Code, header: HeapObject, function: JsFunction) -> None:
        layout, bytecode = self._layout, self._functions.bytecode_in(header)
        table = self._heap.byte_array(header.child(layout.code_positions))
        bytecodes = bytecode.bytes_at(layout.bytecode_start, bytecode.length())
        positions = self._functions.read_positions(function, bytecode)
        code.positions = baseline_positions(table, bytecodes, self._bytecode_sizes, positions)
        code.function = function

    def has_inlinings(self, header: HeapObject) -> bool:
        """Up to V8 11, deoptimized code loses the table that names its functions."""
        return header.child(self._layout.code_data).length() > self._layout.inlinings_index

    def set_function(self, code: Code, header: HeapObject, function: JsFunction) -> None:
        table = self._heap.byte_array(header.child(self._layout.code_positions))
        code.function, code.positions = function, source_positions(table, self._functions.flag_bits)

    def name_optimized(self, code: Code, header: HeapObject, tid: int) -> None:
        layout, functions, heap = self._layout, self._functions, self._heap
        data = header.child(layout.code_data)
        shared = data.item(layout.inlinings_index - 1)
        if shared.type != layout.shared_type:  # a wrapper
            shared = shared.child(8).of_type(layout.shared_type)
        function = functions.function_of(shared, tid)
        table = heap.byte_array(data.item(layout.inlinings_index))
        if len(table) % _INLINING_BYTES or len(table) > _INLINING_BYTES * _MAX_INLININGS:
            raise HeapError
        literals, inlined = data.item(layout.literals_index), {-1: function}
        for position, index in iter_unpack("<qi4x", table):
            if index not in inlined:
                shared = literals.item(index).of_type(layout.shared_type)
                inlined[index] = functions.function_of(shared, tid)
            code.inlinings.append((inlined[index], position & _POSITION_MASK))
        self.set_function(code, header, function)
        if not len(code.positions.offsets):
            self._find_maglev_positions(code, header, data)
        if code.inlinings and not len(code.positions.offsets):
            raise HeapError

    def pattern_of(self, header: HeapObject, pointer: int) -> str:
        """The source of the regular expression at `pointer`, if it has this code. Else empty."""
        layout, heap = self._layout, self._heap
        try:
            data = heap.object_at(pointer)
            source = data.word(layout.regexp_data_source)
            if data.type == layout.regexp_type:
                source, data = data.word(layout.regexp_source), data.child(layout.regexp_source - 8)
            elif data.type != layout.regexp_data_type:
                return ""
            fields = [data.word(8 + 8 * n) for n in range(_MAX_REGEXP_FIELDS)]
            # Node 22 refers to the code through a wrapper, which follows its tables.
            own = header.address + 1, header.word(layout.code_positions + 8)
            return heap.name_at(source) if own[0] in fields or own[1] in fields else ""
        except HeapError:
            return ""

    def _find_maglev_positions(self, code: Code, header: HeapObject, data: HeapObject) -> None:
        """The safepoints follow the instructions, and the relocations hang from their header."""
        layout, heap = self._layout, self._heap
        size = header.int32(layout.code_size + 4)
        if layout.stream_type == layout.code_type or not 0 < size <= _MAX_CODE_BYTES:
            return
        code.positions = maglev_positions(
            code.instructions[LEAD_BYTES:],
            heap.read(code.end, size),
            heap.byte_array(header.child(layout.code_start - 8).child(16)),
            max(data.smi(16 + 8 * (layout.inlinings_index + 1)), 0),
            [call for _, call in code.inlinings],
        )

    def _header_at(self, address: int, map_word: int) -> HeapObject | None:
        """The Code whose instructions follow the object at this address."""
        layout, heap = self._layout, self._heap
        try:
            if heap.type_of_map(map_word) != layout.stream_type:
                return None
            header = heap.object_at(address + 1)
            if layout.stream_type != layout.code_type:
                header = header.child(8).of_type(layout.code_type)
            return header if 0 < self._start_of(header) - address <= _MAX_HEADER_BYTES else None
        except HeapError:
            return None

    def _start_of(self, header: HeapObject) -> int:
        layout = self._layout
        if layout.stream_type == layout.code_type:
            return header.address + layout.code_start
        return header.word(layout.code_start)

    def _read_code(self, header: HeapObject, address: int, stream: tuple[int, bytes]) -> Code:
        layout = self._layout
        start, size = self._start_of(header), header.int32(layout.code_size)
        if not (start <= address < start + size and size <= _MAX_CODE_BYTES):
            raise HeapError
        tables = header.address + layout.code_data, header.bytes_at(layout.code_data, 16)
        code = Code(start, start + size, [stream, tables])
        code.header = header
        code.instructions = self._heap.read(start - LEAD_BYTES, size + LEAD_BYTES)
        code.is_erased = code.instructions.startswith(_TRAPS, LEAD_BYTES)
        return code
