"""Reads numbers and strings from bytes or from a debug section, with bounds checks."""

# Compiled with mypyc.

from typing import TYPE_CHECKING, Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.compression import is_compressed
from ebpfprof.binary.elf import BadFileError, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import i64, read_i32_le, read_i64_le

if TYPE_CHECKING:
    from ebpfprof.binary.cache import DiskCache
    from ebpfprof.binary.inflated import InflatedSection

BLOCK_BYTES: Final = 8 << 10
MAX_TEXT_BYTES: Final = 16 << 10
DWARF64_ESCAPE: Final = 0xFFFFFFFF  # in a length field: a 64-bit length follows

_MAX_BLOCKS: Final = 64


@mypyc_attr(acyclic=True)
class ByteReader:
    """A position in little-endian data. Reading past the end raises BadFileError.

    Numbers are signed 64-bit integers, so the -1 that marks a discarded address is negative.
    """

    def __init__(self, data: bytes, position: i64 = 0) -> None:
        self.size: i64 = len(data)
        self._block = data
        self._block_size = self.size
        self._block_start: i64 = 0
        self._max_leb_bits: i64 = 64
        self._index = position  # in the block; it may lie outside until the next read

    def position(self) -> i64:
        return self._block_start + self._index

    def at_end(self) -> bool:
        return self._block_start + self._index >= self.size

    def seek(self, position: i64) -> None:
        self._index = position - self._block_start

    def skip(self, size: i64) -> None:
        if size < 0 or size > self.size:
            raise BadFileError("an entry is larger than its section")
        self._index += size

    def byte(self) -> i64:
        index = self._index
        if not 0 <= index < self._block_size:
            index = self._load()
        self._index = index + 1
        return self._block[index]

    def number(self, size: i64) -> i64:
        """An integer of up to 8 bytes. Only one of 8 bytes can be negative."""
        index = self._index
        if 0 <= index <= self._block_size - 8:
            self._index = index + size
            if size == 4:
                return i64(read_i32_le(self._block, index)) & 0xFFFFFFFF
            word = read_i64_le(self._block, index)
            return word if size == 8 else word & (1 << 8 * size) - 1
        value: i64 = 0
        for place in range(size):
            byte = self.byte()
            value |= (byte - 256 if place == 7 and byte > 127 else byte) << 8 * place
        return value

    def unsigned(self, size: i64) -> int:
        value = int(self.number(size))
        return value if value >= 0 else value + (1 << 64)

    def signed(self, size: i64) -> int:
        value = self.number(size)
        sign = i64(0) if size == 8 else 1 << 8 * size - 1
        return int((value ^ sign) - sign)

    def uleb(self) -> i64:
        """The low 63 bits of an unsigned LEB128 number."""
        value = self.byte()
        return value if value < 0x80 else self._long_leb(value, False)

    def sleb(self) -> i64:
        value = self.byte()
        return (value ^ 0x40) - 0x40 if value < 0x80 else self._long_leb(value, True)

    def length(self) -> tuple[i64, i64]:
        """Reads a DWARF initial length. Returns the end of the table, and its offset size."""
        size = self.number(4)
        offset_size: i64 = 4
        if size == DWARF64_ESCAPE:
            size, offset_size = self.number(8), 8
        if not 0 < size <= self.size - self.position():
            raise BadFileError("a table is empty, or larger than its section")
        return self.position() + size, offset_size

    def take(self, size: i64) -> bytes:
        index = self._index
        if 0 <= index <= self._block_size - size:
            self._index = index + size
            return self._block[index : index + size]
        pieces = []
        while size > 0:
            index = self._load()
            count = min(size, self._block_size - index)
            pieces.append(self._block[index : index + count])
            self._index += count
            size -= count
        return b"".join(pieces)

    def block(self) -> bytes:
        """Bytes that are preceded by their length."""
        return self.take(self.uleb())

    def string(self) -> bytes:
        """A NUL-terminated string, truncated to MAX_TEXT_BYTES."""
        data = b""
        while len(data) < MAX_TEXT_BYTES:
            index = self._load()
            end = self._block.find(b"\0", index)
            if end >= 0:
                data += self._block[index:end]
                self._index = end + 1
                break
            data += self._block[index:]
            self._index = self._block_size
        return data[:MAX_TEXT_BYTES]

    def skip_string(self) -> None:
        while self.byte():
            pass

    def _long_leb(self, first: i64, is_signed: bool) -> i64:
        value, byte = first & 0x7F, first
        bits: i64 = 7
        while byte >= 0x80:
            if bits >= self._max_leb_bits:
                raise BadFileError("a number is too long")
            byte = self.byte()
            if bits < 63:
                value |= (byte & 0x7F) << bits
            bits += 7
        return value | -1 << min(bits, 63) if is_signed and byte & 0x40 else value

    def _load(self) -> i64:
        """Makes `_block` contain the position, and returns its index there."""
        if not 0 <= self._index < self._block_size:
            raise BadFileError("a table ends in the middle of an entry")
        return self._index


@mypyc_attr(acyclic=True)
class SectionReader(ByteReader):
    """Reads a section that may be too large for memory, a block at a time."""

    def __init__(self, content: "SectionData", position: i64) -> None:
        super().__init__(b"", position)
        self.content = content
        self.size = content.size
        self._max_leb_bits = 128  # for constants of that width, which are only skipped

    def _load(self) -> i64:
        position = self.position()
        self._block = self.content.block_at(position)
        self._block_size = len(self._block)
        self._block_start = position & -BLOCK_BYTES
        self._index = position - self._block_start
        return self._index


class SectionData:
    """The uncompressed bytes of a section, with a small cache. A missing section is empty."""

    def __init__(
        self,
        elf: Elf,
        section: Section | None,
        parse_budget: ParseBudget,
        cache: "DiskCache | None",
    ) -> None:
        self.parse_budget = parse_budget
        self._elf = elf
        self._name = section.name if section else "a missing section"
        self._offset = section.offset if section else 0
        self._blocks: dict[int, bytes] = {}
        self._inflated: InflatedSection | None = None
        size = max(min(section.size, elf.size - section.offset), 0) if section else 0
        if section and is_compressed(section):
            from ebpfprof.binary import inflated  # noqa: PLC0415 - few recordings need it

            self._inflated = inflated.InflatedSection(elf, section, parse_budget, cache)
            size = self._inflated.size
        self.size: i64 = size

    def block_at(self, position: i64) -> bytes:
        """The block that contains the position. It starts at a multiple of BLOCK_BYTES."""
        self.parse_budget.tick()
        start = position & -BLOCK_BYTES
        block = self._blocks.get(start)
        if block is None:
            if len(self._blocks) >= _MAX_BLOCKS:
                self._blocks.clear()
            block = self._blocks[start] = self._read(start)
        if position - start >= len(block):
            raise BadFileError(f"an entry lies beyond the end of {self._name}")
        return block

    def close(self) -> None:
        self._blocks.clear()
        if self._inflated:
            self._inflated.close()

    def _read(self, start: i64) -> bytes:
        if not 0 <= start < self.size:
            return b""
        size = min(self.size - start, BLOCK_BYTES)
        if self._inflated:
            return self._inflated.read(start, size)
        return self._elf.read(self._offset + start, size)
