"""Names JavaScript functions, and finds their files and lines."""

# Compiled with mypyc.

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from ebpfprof.int_map import IntMap, bisect_left_i64
from ebpfprof.native import append, i64, vec
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.lister import mix
from ebpfprof.runtimes.v8.heap import Heap, HeapError, HeapObject
from ebpfprof.runtimes.v8.positions import PositionTable, script_offset, source_positions
from ebpfprof.unwind.sites import Site

ANONYMOUS: Final = "(anonymous)"

_MAX_SOURCE_LENGTH: Final = 64 << 20
_MAX_LINES: Final = 2 << 20
_MAX_INLINE_LOCALS: Final = 75  # the names of more are in a hash table
_SCOPE_TAIL_WORDS: Final = 6
_FUNCTION_DATA: Final = 8
_MAX_DATA_LINKS: Final = 3
_DEBUG_INFO_SCRIPT: Final = 24
_FLAG_BITS: Final = (1, 2)  # in a table of positions
_CHECK_ATTEMPTS: Final = 20
_ASTRAL: Final = re.compile("[\U00010000-\U0010ffff]")
_OTHER_LINE_ENDS: Final = re.compile("\r(?!\n)|[\u2028\u2029]")


def file_of(url: str) -> str:
    if not url.startswith("file:///"):
        return url
    from urllib.parse import unquote  # noqa: PLC0415 - only for ES modules

    return unquote(url.removeprefix("file://"))


class Script:
    def __init__(self, file: str, first_line: int, ends: vec[i64]) -> None:
        self.file = file
        self._first_line = first_line
        self._line_ends = ends

    def line_at(self, offset: int) -> int:
        """0 if it is not known."""
        ends = self._line_ends
        if not (len(ends) and 0 <= offset <= ends[len(ends) - 1]):
            return 0
        return max(self._first_line + int(bisect_left_i64(ends, offset)), 0)


class JsFunction:
    def __init__(self, key: i64, function: Function, script: Script | None) -> None:
        self.key = key
        self.function = function
        self.script = script  # None for a builtin
        self.positions: PositionTable | None = None  # of its bytecode
        self.bytecode_length: i64 = 0
        self.sites: IntMap[Site] | None = None  # of interpreted frames, by bytecode offset

    def line(self, position: int) -> Line:
        """Code that has no position counts for the first line, as in V8's own profiler."""
        script, offset = self.script, script_offset(position)
        return Line(
            self.function,
            script.line_at(offset) if script and offset >= 0 else self.function.start_line,
        )

    def bytecode_line(self, offset: int) -> Line:
        table = self.positions
        return (
            self.line(table.at(offset)) if table and len(table.offsets) else Line(self.function, 0)
        )


class Functions:
    """Those of one process, by a hash that stays the same when the collector moves them."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._layout = heap.layout
        self.by_key: IntMap[JsFunction] = IntMap()
        self._scripts: dict[int, Script] = {}
        self.size = 0  # roughly, in bytes
        self.flag_bits = heap.layout.position_flag_bits
        self._has_flag_bits = False
        self._has_passed = False
        self._checks = 0

    def clear(self) -> None:
        self.by_key, self._scripts, self.size = IntMap(), {}, 0

    def has_wrong_layout(self) -> bool:
        return self._checks >= _CHECK_ATTEMPTS and not self._has_passed

    def shared_of(self, closure: int) -> HeapObject:
        """Reads no map: the closure may have been copied."""
        return self.shared_at(self._heap.word(closure - 1 + self._layout.function_shared))

    def shared_at(self, pointer: int) -> HeapObject:
        return self._heap.object_at(pointer).of_type(self._layout.shared_type)

    def function_of(self, shared: HeapObject, tid: int) -> JsFunction:
        layout = self._layout
        script = shared.child(layout.shared_script)
        if script.type == layout.debug_info_type:  # before V8 12, while the inspector is in use
            script = script.child(_DEBUG_INFO_SCRIPT)
        if script.type != layout.script_type:
            name = self._heap.name_at(shared.word(layout.shared_scope)) or ANONYMOUS
            return JsFunction(0, Function(name, name), None)
        script_key = self._hash_of_script(script, tid)
        key = _mix(script_key, shared.int32(layout.shared_literal_id)) >> 4
        function = self.by_key.get(key)
        if function is None:
            if not self._has_flag_bits:
                self._check_layout(shared, script)
            if script_key not in self._scripts:
                self._scripts[script_key] = self._read_script(script)
            source = self._scripts[script_key]
            name, start = self._name_and_start(shared)
            plain = Function(name, name, source.file, source.line_at(start))
            function = JsFunction(key, plain, source)
            self.by_key.put(key, function)
            self.size += 500
        return function

    def bytecode_of(self, shared: HeapObject) -> HeapObject:
        return self.bytecode_in(shared.child(_FUNCTION_DATA))

    def bytecode_in(self, data: HeapObject) -> HeapObject:
        layout = self._layout
        for _ in range(_MAX_DATA_LINKS):
            if data.type == layout.code_type:
                data = data.child(layout.code_data)
            elif data.type == layout.interpreter_data_type:
                data = data.child(8)
        return data.of_type(layout.bytecode_type)

    def read_positions(self, function: JsFunction, bytecode: HeapObject) -> PositionTable:
        if function.positions is not None:
            return function.positions
        data = self._position_bytes(bytecode)
        function.bytecode_length = bytecode.length()
        positions = function.positions = source_positions(data, self.flag_bits)
        self.size += 8 * len(data)
        return positions

    def _position_bytes(self, bytecode: HeapObject) -> bytes:
        """Empty in an embedder that lets V8 collect positions only on demand."""
        pointer = bytecode.word(self._layout.bytecode_positions)
        table = self._heap.object_at(pointer) if pointer & 1 else bytecode
        return self._heap.byte_array(table) if table.type in self._layout.byte_array_types else b""

    def _hash_of_script(self, script: HeapObject, tid: int) -> int:
        """As in bpf/v8.h. Each worker has its own heap, which numbers its scripts from 1."""
        layout, source = self._layout, script.word(self._layout.script_source)
        length = self._heap.object_at(source).int32(12) if source & 1 else 0
        return _mix(_mix(_mix(0, tid), script.int32(layout.script_id + 4)), length)

    def _check_layout(self, shared: HeapObject, script: HeapObject) -> None:
        """The script must list the function under its id. Its last position is at its return."""
        layout = self._layout
        self._checks += 1
        script.smi(layout.script_id)
        listed = script.child(layout.script_functions).item(shared.int32(layout.shared_literal_id))
        if listed.address != shared.address:
            raise HeapError
        self._name_and_start(shared)
        self._has_passed = True
        with suppress(HeapError):  # its bytecode may have been flushed
            bytecode = self.bytecode_of(shared)
            data = self._position_bytes(bytecode)
            for bits in _FLAG_BITS:
                if source_positions(data, bits).last_offset() == bytecode.length() - 1:
                    self.flag_bits, self._has_flag_bits = bits, True

    def _name_and_start(self, shared: HeapObject) -> tuple[str, int]:
        """A scope has its locals, the name, its slot, an inferred name, and the position."""
        layout, heap = self._layout, self._heap
        scope = shared.child(layout.shared_scope).of_type(layout.scope_type)
        count = scope.smi(8 + 8 * layout.scope_local_count)
        names = count if count < _MAX_INLINE_LOCALS else 1
        at = 8 + 8 * (layout.scope_first_local + names + count)
        if not shared.int32(layout.shared_literal_id):
            return ANONYMOUS, 0  # the whole script
        scope.smi(at + 8)
        name = heap.name_at(scope.word(at)) or heap.name_at(scope.word(at + 16))
        has_position_first = layout.scope_first_local > layout.scope_local_count + 2
        start = scope.smi(16 + 8 * layout.scope_local_count if has_position_first else at + 24)
        return name or ANONYMOUS, start

    def _read_script(self, script: HeapObject) -> Script:
        """V8 lists the line ends of few scripts, so they are counted in the source."""
        layout, heap = self._layout, self._heap
        file = file_of(heap.name_at(script.word(layout.script_name)))
        source, ends = script.child(layout.script_source), vec[i64]()
        if heap.is_string(source):
            ends = line_ends(heap.string_parts(source, _MAX_SOURCE_LENGTH))
        self.size += 8 * len(ends) + 500
        return Script(file, script.smi(layout.script_name + 8) + 1, ends)


def _mix(key: int, value: int) -> int:
    return mix(key, value & 0xFFFFFFFF)


def line_ends(parts: Iterator[tuple[bytes, bool]]) -> vec[i64]:
    """The last one is the end of the text."""
    ends, held = vec[i64](), ""
    start: i64 = 0
    for data, is_wide in parts:
        text = held + (_code_units(data) if is_wide else data.decode("latin-1"))
        held = "\r" if text.endswith("\r") else ""  # a line feed may follow in the next part
        if "\r" in text or "\u2028" in text or "\u2029" in text:
            text = _OTHER_LINE_ENDS.sub("\n", text.removesuffix(held))
        at = text.find("\n")
        while at >= 0:
            ends = append(ends, start + at)
            if len(ends) == _MAX_LINES:
                return ends
            at = text.find("\n", at + 1)
        start += len(text)
    return append(ends, start + len(held))


def _code_units(data: bytes) -> str:
    """One character for each, as V8 counts. Decoding joins surrogate pairs."""
    text = data.decode("utf-16-le", "surrogatepass")
    return text if 2 * len(text) == len(data) else _ASTRAL.sub("??", text)
