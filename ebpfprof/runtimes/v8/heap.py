"""Reads objects from V8's heap. Any of them may have been moved or freed since the sample."""

# Compiled with mypyc.

from collections.abc import Iterator
from typing import Final

from ebpfprof.native import read_i32_le, read_i64_le, read_u16_le
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.v8.layout import Layout

ADDRESS_MASK: Final = (1 << 56) - 1
PAGE_BYTES: Final = 4096

_HEAD_BYTES: Final = 128  # has the fields of most objects, and all of a short string
_DATA: Final = 16  # of an array or a string
_MAP_TYPE: Final = 12
_MAX_MAPS: Final = 4096
_MAX_OBJECT_BYTES: Final = 4 << 20
_MAX_NAME_LENGTH: Final = 1024
_MAX_STRING_PARTS: Final = 4096
_READ_BYTES: Final = 256 << 10

# The low bits of a string's type.
_REPRESENTATION: Final = 7
_SEQUENTIAL: Final = 0
_CONS: Final = 1
_EXTERNAL: Final = 2
_SLICED: Final = 3
_THIN: Final = 5
_ONE_BYTE: Final = 8
_UNCACHED: Final = 16


class HeapError(Exception):
    """An object cannot be read, or is not what it should be."""


class HeapObject:
    def __init__(self, heap: "Heap", address: int, kind: int, data: bytes) -> None:
        self._heap = heap
        self.address = address  # without its tag
        self.type = kind
        self._data = data

    def bytes_at(self, offset: int, size: int) -> bytes:
        end = offset + size
        if not 0 <= offset <= end <= _MAX_OBJECT_BYTES:
            raise HeapError
        if end > len(self._data):
            return self._heap.read(self.address + offset, size) if size else b""
        return self._data[offset:end]

    def word(self, offset: int) -> int:
        return int(read_i64_le(self.bytes_at(offset, 8), 0))

    def int32(self, offset: int) -> int:
        return int(read_i32_le(self.bytes_at(offset, 4), 0))

    def smi(self, offset: int) -> int:
        word = self.word(offset)
        if word & 0xFFFFFFFF:
            raise HeapError
        return word >> 32

    def child(self, offset: int) -> "HeapObject":
        return self._heap.object_at(self.word(offset))

    def length(self) -> int:
        """Of an array: a Smi, or a plain integer in its low half."""
        return self.int32(8) or self.int32(12)

    def item(self, index: int) -> "HeapObject":
        if not 0 <= index < self.length():
            raise HeapError
        return self.child(_DATA + 8 * index)

    def of_type(self, kind: int) -> "HeapObject":
        if self.type != kind:
            raise HeapError
        return self


class Heap:
    def __init__(self, context: RuntimeContext, pid: int, layout: Layout) -> None:
        self.layout = layout
        self._context = context
        self._pid = pid
        self._types: dict[int, int] = {}  # by map

    def read(self, address: int, size: int) -> bytes:
        data = self._context.read(self._pid, address, size)
        if not data:
            raise HeapError
        return data

    def word(self, address: int) -> int:
        return int(read_i64_le(self.read(address, 8), 0))

    def object_at(self, pointer: int) -> HeapObject:
        """Takes a tagged pointer, strong or weak."""
        if not (pointer & 1 and PAGE_BYTES < pointer <= ADDRESS_MASK):
            raise HeapError
        address = pointer & ~3
        data = self._context.read(self._pid, address, _HEAD_BYTES)
        data = data or self.read(address, min(_HEAD_BYTES, PAGE_BYTES - address % PAGE_BYTES))
        if len(data) < 8:
            raise HeapError
        map_word = int(read_i64_le(data, 0))
        if not map_word & 1:  # the collector has copied it, and has left the other fields intact
            map_word = self.word(map_word)
        return HeapObject(self, address, self.type_of_map(map_word), data)

    def type_of_map(self, pointer: int) -> int:
        kind = self._types.get(pointer)
        if kind is None:
            if pointer & 7 != 1:
                raise HeapError
            kind = int(read_u16_le(self.read(pointer - 1, _MAP_TYPE + 2), _MAP_TYPE))
            if len(self._types) == _MAX_MAPS:
                self._types.clear()
            self._types[pointer] = kind
        return kind

    def byte_array(self, array: HeapObject) -> bytes:
        if array.type not in self.layout.byte_array_types:
            raise HeapError
        return array.bytes_at(_DATA, array.length())

    def is_string(self, value: HeapObject) -> bool:
        return value.type < self.layout.first_nonstring_type

    def name_at(self, pointer: int) -> str:
        """Empty if the value is not a string."""
        if not pointer & 1 or not self.is_string(value := self.object_at(pointer)):
            return ""
        parts = self.string_parts(value, _MAX_NAME_LENGTH)
        name = "".join(
            [data.decode("utf-16-le" if wide else "latin-1", "replace") for data, wide in parts]
        )
        if "\0" in name:  # the string has moved since its head was read
            raise HeapError
        return name

    def string_parts(self, string: HeapObject, limit: int) -> Iterator[tuple[bytes, bool]]:
        """Up to `limit` characters, in runs. The flag is set if each takes two bytes."""
        pending = [(string, 0, min(string.int32(12), limit))]
        for _ in range(_MAX_STRING_PARTS):
            if not pending:
                return
            string, start, end = pending.pop()
            if not (self.is_string(string) and 0 <= start <= end <= string.int32(12)):
                raise HeapError
            representation = string.type & _REPRESENTATION
            if representation == _CONS:
                first = string.child(_DATA)
                middle = first.int32(12)
                if end > middle:
                    pending.append((string.child(_DATA + 8), max(start - middle, 0), end - middle))
                if start < middle:
                    pending.append((first, start, min(end, middle)))
            elif representation in (_THIN, _SLICED):
                skipped = string.smi(_DATA + 8) if representation == _SLICED else 0
                pending.append((string.child(_DATA), start + skipped, end + skipped))
            else:
                is_wide = not string.type & _ONE_BYTE
                start, end = start << is_wide, end << is_wide
                if representation == _SEQUENTIAL and end <= _HEAD_BYTES:
                    yield string.bytes_at(_DATA + start, end - start), is_wide
                    continue
                text = self._text_of(string)
                for at in range(start, end, _READ_BYTES):
                    yield self.read(text + at, min(end - at, _READ_BYTES)), is_wide
        raise HeapError

    def _text_of(self, string: HeapObject) -> int:
        representation = string.type & _REPRESENTATION
        if representation == _SEQUENTIAL:
            return string.address + _DATA
        if representation != _EXTERNAL:
            raise HeapError
        if string.type & _UNCACHED:  # then the resource caches it, after its vtable
            return self.word(string.word(_DATA) + 8)
        return string.word(_DATA + 8)
