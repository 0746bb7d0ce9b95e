"""Offsets of members in the running kernel's structures, from its BTF.

This runs at every start, so it parses only what is asked for. It also has to work without libbpf.
"""

# Compiled with mypyc.

from struct import Struct
from typing import Final

from ebpfprof.native import append, i32, i64, read_i32_le, read_u16_le, vec

_HEADER: Final = Struct("<4xIIIII")
_MEMBER: Final = Struct("<III")
_TYPE_BYTES: Final = 12
_BYTES_AT_ONCE: Final = 16 << 10
_STRUCT: Final = 4
_UNION: Final = 5
_ALIASES: Final = (8, 9, 10, 11, 18)  # typedef, volatile, const, restrict, type tag
_BITFIELD_FLAG: Final = 0x80

# By kind: the bytes that follow a type, once and for each of its items.
_FIXED_BYTES: Final = bytes([0, 4, 0, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 4, 0, 0])
_ITEM_BYTES: Final = bytes([0, 0, 0, 0, 12, 12, 8, 0, 0, 0, 0, 0, 0, 8, 0, 12, 0, 0, 0, 12])


class Btf:
    """Types are parsed on demand. The core ones come first, unless the BTF is sorted."""

    def __init__(self, data: bytes) -> None:
        header_size, types, types_size, strings, _ = _HEADER.unpack_from(data)
        self._data = data
        self._strings: int = header_size + strings
        self._structs: dict[int, int] = {}  # type ids, by the offsets of their names
        self._name_offsets: dict[bytes, int] = {}
        self._end: i64 = min(header_size + types + types_size, len(data) - _TYPE_BYTES + 1)
        self._next: i64 = header_size + types
        self._positions = vec[i32]([0])  # by type id; 0 is void

    def bit_offset(self, path: str) -> int:
        """Takes a path such as "task_struct.thread.fsbase". Raises LookupError if it is missing."""
        struct, *members = path.encode().split(b".")
        name_offset = self._name_offset(struct)
        while name_offset not in self._structs:
            if not self._read_more_types():
                raise LookupError(path)
        type_id, total = self._structs[name_offset], 0
        for name in members:
            found = self._find_member(type_id, name)
            if found is None:
                raise LookupError(path)
            type_id, offset = found
            total += offset
        return total

    def offset(self, path: str) -> int:
        return self.bit_offset(path) // 8

    def _name_offset(self, name: bytes) -> int:
        """BTF stores each string once. The result is cached, since the search covers megabytes."""
        if name not in self._name_offsets:
            position = self._data.find(b"\0%s\0" % name, self._strings)
            self._name_offsets[name] = position + 1 - self._strings
        return self._name_offsets[name]

    def _read_more_types(self) -> bool:
        data, position = self._data, self._next
        end = min(position + _BYTES_AT_ONCE, self._end)
        while position < end:
            kind = self._kind(position)
            if kind >= len(_FIXED_BYTES):  # its size is unknown, so parsing has to stop
                self._end = position
                break
            if kind == _STRUCT:
                self._structs.setdefault(int(read_i32_le(data, position)), len(self._positions))
            self._positions = append(self._positions, i32(position))
            items = i64(_ITEM_BYTES[kind]) * self._item_count(position)
            position += _TYPE_BYTES + i64(_FIXED_BYTES[kind]) + items
        has_read, self._next = position > self._next, position
        return has_read

    def _find_member(self, type_id: int, name: bytes) -> tuple[int, int] | None:
        """Returns its type and offset. Follows aliases and anonymous members, which may loop."""
        waiting, seen = [(type_id, 0)], {0}
        while waiting:
            type_id, start = waiting.pop()
            if type_id in seen or not self._has_type(type_id):
                continue
            seen.add(type_id)
            position = i64(self._positions[type_id])
            if self._kind(position) in _ALIASES:
                waiting.append((int(read_i32_le(self._data, position + 8)), start))
            if self._kind(position) not in (_STRUCT, _UNION):
                continue
            offset_mask = 0xFFFFFF if self._data[position + 7] & _BITFIELD_FLAG else 0xFFFFFFFF
            for index in range(self._item_count(position)):
                member = position + _TYPE_BYTES + index * _MEMBER.size
                is_named, member_type, offset = _MEMBER.unpack_from(self._data, member)
                if self._name(member) == name:
                    return member_type, start + (offset & offset_mask)
                if not is_named:
                    waiting.append((member_type, start + (offset & offset_mask)))
        return None

    def _has_type(self, type_id: int) -> bool:
        while type_id >= len(self._positions):
            if not self._read_more_types():
                return False
        return True

    def _kind(self, position: i64) -> i64:
        return i64(self._data[position + 7]) & 0x1F

    def _item_count(self, position: i64) -> i64:
        return i64(read_u16_le(self._data, position + 4))

    def _name(self, position: int) -> bytes:
        start = self._strings + int(read_i32_le(self._data, position))
        return self._data[start : self._data.find(b"\0", start)]
