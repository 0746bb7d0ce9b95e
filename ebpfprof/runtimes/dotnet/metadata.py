"""The tables and heaps of ECMA-335 metadata, as assemblies and portable PDBs have them."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.runtimes.dotnet.memory import Memory, check, u32_in

MODULE: Final = 0x00
TYPE_REF: Final = 0x01
TYPE_DEF: Final = 0x02
METHOD_POINTER: Final = 0x05
METHOD_DEF: Final = 0x06
NESTED_CLASS: Final = 0x29
DOCUMENT: Final = 0x30
METHOD_DEBUG_INFO: Final = 0x31

MAGIC: Final = b"BSJB"

# For each coded index: the bits of its tag, and the tables that it can refer to.
_CODED: Final = {
    "type": (2, b"\x02\x01\x1b"),
    "constant": (2, b"\x04\x08\x17"),
    "attributed": (5, bytes.fromhex("0604010208090a000e1714111a1b20232627282a2c2b")),
    "marshalled": (1, b"\x04\x08"),
    "secured": (2, b"\x02\x06\x20"),
    "parent": (3, b"\x02\x01\x1a\x06\x1b"),
    "semantics": (1, b"\x14\x17"),
    "method": (1, b"\x06\x0a"),
    "forwarded": (1, b"\x04\x06"),
    "implementation": (2, b"\x26\x23\x27"),
    "constructor": (3, b"\x06\x0a"),
    "scope": (2, b"\x00\x1a\x23\x01"),
}
# The columns of each table, up to the last that is read. A column is a size in bytes, an index in
# a heap (String, Guid or Blob), a coded index, or "@" and the table that it indexes.
_COLUMNS: Final = {
    0x00: "2 S G G G",
    0x01: "scope S S",
    0x02: "4 S S type @04 @06",
    0x03: "@04",
    0x04: "2 S B",
    0x05: "@06",
    0x06: "4 2 2 S B @08",
    0x07: "@08",
    0x08: "2 2 S",
    0x09: "@02 type",
    0x0A: "parent S B",
    0x0B: "2 constant B",
    0x0C: "attributed constructor B",
    0x0D: "marshalled B",
    0x0E: "2 secured B",
    0x0F: "2 4 @02",
    0x10: "4 @04",
    0x11: "B",
    0x12: "@02 @14",
    0x13: "@14",
    0x14: "2 S type",
    0x15: "@02 @17",
    0x16: "@17",
    0x17: "2 S B",
    0x18: "2 @06 semantics",
    0x19: "@02 method method",
    0x1A: "S",
    0x1B: "B",
    0x1C: "2 forwarded S @1a",
    0x1D: "4 @04",
    0x1E: "4 4",
    0x1F: "4",
    0x20: "4 2 2 2 2 4 B S S",
    0x21: "4",
    0x22: "4 4 4",
    0x23: "2 2 2 2 4 B S S B",
    0x24: "4 @23",
    0x25: "4 4 4 @23",
    0x26: "4 S B",
    0x27: "4 4 S S implementation",
    0x28: "4 4 S implementation",
    0x29: "@02 @02",
    0x30: "B G B G",
    0x31: "@30 B",
}
_HEAP_FLAGS: Final = {"S": 1, "G": 2, "B": 4}  # set if indexes in the heap take four bytes
_HAS_EXTRA_WORD: Final = 0x40
_MAX_STREAMS: Final = 8
_MAX_BLOB_BYTES: Final = 1 << 20


class Blob:
    """A position in a signature, or in other data with ECMA-335's compressed numbers."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def at_end(self) -> bool:
        return self.position >= len(self._data)

    def byte(self) -> int:
        check(self.position < len(self._data), "a blob of metadata")
        self.position += 1
        return self._data[self.position - 1]

    def unsigned(self) -> int:
        first = self.byte()
        if first < 0x80:
            return first
        if first < 0xC0:
            return (first & 0x3F) << 8 | self.byte()
        return (first & 0x1F) << 24 | self.byte() << 16 | self.byte() << 8 | self.byte()

    def signed(self) -> int:
        start = self.position
        value = self.unsigned()
        size = self.position - start
        bits = 6 if size == 1 else 13 if size == 2 else 28
        return (value >> 1) - ((value & 1) << bits)


class _Table:
    def __init__(self, address: int, sizes: list[int]) -> None:
        self.address = address
        self.sizes = sizes
        self.offsets = [sum(sizes[:column]) for column in range(len(sizes))]
        self.row_bytes = sum(sizes)


class Metadata:
    """Rows count from 1, and columns from 0."""

    def __init__(self, memory: Memory, address: int) -> None:
        self._memory = memory
        self._streams = _read_streams(memory, address)
        self._counts = [0] * 64
        self._tables: dict[int, _Table] = {}
        self._sorted = 0
        self._read_tables(self.stream("#~") or self.stream("#-"))

    def stream(self, name: str) -> int:
        return self._streams.get(name, (0, 0))[0]

    def count(self, table: int) -> int:
        return self._counts[table]

    def cell(self, table: int, row: int, column: int) -> int:
        check(0 < row <= self._counts[table], "a metadata token")
        layout = self._tables[table]
        address = layout.address + (row - 1) * layout.row_bytes + layout.offsets[column]
        return self._memory.u16(address) if layout.sizes[column] == 2 else self._memory.u32(address)

    def find_row(self, table: int, key: int) -> int:
        """The row whose first column is `key`, or 0."""
        low, high = 1, self._counts[table] + 1
        if not self._sorted >> table & 1:  # only in a small, generated assembly
            rows = range(low, min(high, 1 << 12))
            return next((row for row in rows if self.cell(table, row, 0) == key), 0)
        while low < high:
            middle = (low + high) >> 1
            found = self.cell(table, middle, 0)
            if found == key:
                return middle
            low, high = (middle + 1, high) if found < key else (low, middle)
        return 0

    def text(self, table: int, row: int, column: int) -> str:
        return self._memory.text(self._in_heap("#Strings", self.cell(table, row, column)))

    def blob(self, index: int) -> bytes:
        address = self._in_heap("#Blob", index)
        head = Blob(self._memory.up_to(address, 4))
        size = head.unsigned()
        check(size <= _MAX_BLOB_BYTES, "a blob of metadata")
        return self._memory.take(address + head.position, size)

    def guid_address(self, index: int) -> int:
        return self._in_heap("#GUID", 16 * (index - 1))

    def _in_heap(self, name: str, index: int) -> int:
        address, size = self._streams.get(name, (0, 0))
        check(0 <= index < size, "a heap of metadata")
        return address + index

    def _read_tables(self, stream: int) -> None:
        check(stream, "metadata")
        header = self._memory.take(stream, 24)
        heap_flags, present = header[6], int.from_bytes(header[8:16], "little")
        self._sorted = int.from_bytes(header[16:24], "little")
        tables = [table for table in range(64) if present >> table & 1]
        counts = self._memory.take(stream + 24, 4 * len(tables))
        for index, table in enumerate(tables):
            self._counts[table] = u32_in(counts, 4 * index)
        address = stream + 24 + len(counts) + (4 if heap_flags & _HAS_EXTRA_WORD else 0)
        is_located = True
        for table in tables:
            is_located = is_located and table in _COLUMNS
            if is_located:
                sizes = [self._size_of(column, heap_flags) for column in _COLUMNS[table].split()]
                layout = self._tables[table] = _Table(address, sizes)
                address += layout.row_bytes * self._counts[table]
        self._counts = [n if table in self._tables else 0 for table, n in enumerate(self._counts)]

    def _size_of(self, column: str, heap_flags: int) -> int:
        if column.isdigit():
            return int(column)
        if column in _HEAP_FLAGS:
            return 4 if heap_flags & _HEAP_FLAGS[column] else 2
        bits, tables = _CODED.get(column) or (0, bytes.fromhex(column[1:]))
        return 4 if max([self._counts[table] for table in tables]) >> 16 - bits else 2


def _read_streams(memory: Memory, root: int) -> dict[str, tuple[int, int]]:
    """The address and size of each stream, by its name."""
    header = memory.take(root, 16)
    check(header[:4] == MAGIC, "metadata")
    at = root + 20 + u32_in(header, 12)  # after the version's text, the flags and the count
    streams: dict[str, tuple[int, int]] = {}
    for _ in range(min(memory.u16(at - 2), _MAX_STREAMS)):
        name = memory.text(at + 8)
        streams[name] = root + memory.u32(at), memory.u32(at + 4)
        at += 8 + (len(name) + 4 & ~3)
    return streams
