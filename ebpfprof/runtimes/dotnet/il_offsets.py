"""Decodes a method's bounds: the table from offsets in its machine code to offsets in its IL."""

# Compiled with mypyc.

from bisect import bisect_right
from typing import Final

from ebpfprof.runtimes.dotnet.code_map import Code
from ebpfprof.runtimes.dotnet.memory import Memory, check

_UNMAPPED: Final = -1
_PROLOGUE: Final = -2
_EPILOGUE: Final = -3  # also the bias of the stored offsets

_HAS_PATCHPOINTS: Final = 1
_HAS_INLINE_TREE: Final = 2
_HAS_TWO_TABLES: Final = 0xFFFFFFFF  # a profiler has rewritten the IL
_MAX_TABLE_BYTES: Final = 1 << 16
# .NET 10 changed the table from nibbles to packed fields. It precompiles in this format.
_PACKED_VERSION: Final = 10
_PACKED_PRECOMPILED_VERSION: Final = 16


class IlOffsets:
    def __init__(self) -> None:
        self._native: list[int] = []
        self._il: list[int] = []

    def add(self, distance: int, stored: int) -> None:
        offset = stored + _EPILOGUE
        if offset == _EPILOGUE:  # counted with the statement that returns
            offset = self._il[-1] if self._il else _UNMAPPED
        self._native.append(distance + (self._native[-1] if self._native else 0))
        self._il.append(0 if offset == _PROLOGUE else offset)

    def at(self, native_offset: int) -> int:
        """Negative if the code belongs to no statement."""
        index = bisect_right(self._native, native_offset)
        return self._il[index - 1] if index else _UNMAPPED


class _Nibbles:
    """Numbers in groups of three bits, the highest first. A fourth bit says that more follow."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def number(self) -> int:
        value, nibble = 0, 8
        while nibble & 8:
            check(self._position < 2 * len(self._data) and value < 1 << 32, "debug info")
            nibble = self._data[self._position >> 1] >> 4 * (self._position & 1) & 0xF
            self._position += 1
            value = value << 3 | nibble & 7
        return value

    def used_bytes(self) -> int:
        return self._position + 1 >> 1


def read_il_offsets(memory: Memory, code: Code, version: int) -> IlOffsets:
    address, offsets = code.find_debug_info(), IlOffsets()
    age = version - _PACKED_VERSION
    if code.precompiled_version:
        age = code.precompiled_version - _PACKED_PRECOMPILED_VERSION
    if not address or age > 0:
        return offsets
    if not code.precompiled_version:
        address = _after_extras(memory, address, version)
    header = _Nibbles(memory.up_to(address, 24))
    size, skipped = header.number(), 0
    if size == _HAS_TWO_TABLES:  # the second is for the IL that the PDB describes
        skipped, size = header.number(), header.number()
    header.number()  # the size of the table of variables
    check(size <= _MAX_TABLE_BYTES, "debug info")
    if table := memory.take(address + header.used_bytes() + skipped, size):
        (_unpack_fields if age == 0 else _unpack_nibbles)(table, offsets)
    return offsets


def _after_extras(memory: Memory, address: int, version: int) -> int:
    flags, address = memory.u8(address), address + 1
    check(flags <= _HAS_PATCHPOINTS | _HAS_INLINE_TREE, "debug info")
    if flags & _HAS_PATCHPOINTS:  # six numbers, the first of which counts those that follow them
        address += 16 if version >= _PACKED_VERSION else 8
        address += 24 + 4 * memory.u32(address)
    if flags & _HAS_INLINE_TREE:
        address += 4 + memory.u32(address)
    return address


def _unpack_nibbles(table: bytes, offsets: IlOffsets) -> None:
    nibbles = _Nibbles(table)
    for _ in range(nibbles.number()):
        offsets.add(nibbles.number(), nibbles.number())
        nibbles.number()  # the kind of boundary
    check(nibbles.used_bytes() == len(table), "debug info")


def _unpack_fields(table: bytes, offsets: IlOffsets) -> None:
    """Each entry has two bits for its kind, the distance from the last entry, and the IL offset."""
    header = _Nibbles(table)
    count, distance_bits, il_bits = header.number(), header.number() + 1, header.number() + 1
    start, bits = 8 * header.used_bytes(), 2 + distance_bits + il_bits
    end = start + count * bits
    check(end <= 8 * len(table) and bits <= 56, "debug info")
    for at in range(start, end, bits):
        entry = int.from_bytes(table[at >> 3 : at + bits + 7 >> 3], "little") >> (at & 7) + 2
        offsets.add(entry & (1 << distance_bits) - 1, entry >> distance_bits & (1 << il_bits) - 1)
