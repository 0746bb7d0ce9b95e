"""Reading a section's numbers and strings, across the seams of its blocks."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.content import BLOCK_BYTES, Content
from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64, read_i32_le, read_i64_le

MAX_TEXT_BYTES: Final = 16 << 10

_LONG_LENGTH: Final = 0xFFFFFFFF


class Reader:
    """Numbers are 64 bits wide and signed, so the -1 that marks a dead address is negative."""

    def __init__(self, content: Content, position: i64) -> None:
        self.content = content
        self._block = b""
        self._size: i64 = 0
        self._start = position
        self._index: i64 = 0  # may lie outside the block, until the next read

    def position(self) -> i64:
        return self._start + self._index

    def seek(self, position: i64) -> None:
        self._index = position - self._start

    def skip(self, size: i64) -> None:
        if size < 0 or size > self.content.size:
            raise BadFileError("an entry is larger than its section")
        self._index += size

    def byte(self) -> i64:
        index = self._index
        if not 0 <= index < self._size:
            index = self._load()
        self._index = index + 1
        return self._block[index]

    def number(self, size: i64) -> i64:
        index = self._index
        if 0 <= index <= self._size - 8:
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

    def uleb(self) -> i64:
        value = self.byte()
        return value if value < 0x80 else self._long_leb(value, False)

    def sleb(self) -> i64:
        value = self.byte()
        return (value ^ 0x40) - 0x40 if value < 0x80 else self._long_leb(value, True)

    def length(self) -> tuple[i64, i64]:
        """Reads what starts a table. Gives the table's end, and the size of its offsets."""
        size = self.number(4)
        offset_size: i64 = 4
        if size == _LONG_LENGTH:
            size, offset_size = self.number(8), 8
        if not 0 < size <= self.content.size - self.position():
            raise BadFileError("a table is empty, or larger than its section")
        return self.position() + size, offset_size

    def take(self, size: i64) -> bytes:
        pieces = []
        while size > 0:
            index = self._load()
            pieces.append(self._block[index : index + size])
            self._index += len(pieces[-1])
            size -= len(pieces[-1])
        return b"".join(pieces)

    def skip_text(self) -> None:
        while self.byte():
            pass

    def text(self) -> str:
        """Cuts one that is too long."""
        data = b""
        while len(data) < MAX_TEXT_BYTES:
            index = self._load()
            end = self._block.find(b"\0", index)
            if end >= 0:
                data += self._block[index:end]
                self._index = end + 1
                break
            data += self._block[index:]
            self._index = self._size
        return data[:MAX_TEXT_BYTES].decode("utf-8", "surrogateescape")

    def _long_leb(self, first: i64, is_signed: bool) -> i64:
        """Drops the bits that do not fit."""
        value, byte = first & 0x7F, first
        bits: i64 = 7
        while byte >= 0x80:
            byte = self.byte()
            if bits < 63:
                value |= (byte & 0x7F) << bits
                bits += 7
        return value | -1 << bits if is_signed and byte & 0x40 else value

    def _load(self) -> i64:
        position = self.position()
        self._block = self.content.block_at(position)
        self._size = len(self._block)
        self._start = position & -BLOCK_BYTES
        self._index = position - self._start
        return self._index
