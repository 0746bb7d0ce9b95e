"""Reading DWARF's numbers, with every read checked against the end."""

# Compiled with mypyc.

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.compression import inflate, is_compressed
from ebpfprof.binary.elf import BadFileError, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import i64, read_i32_le, read_i64_le

POINTER_OMITTED: Final = 0xFF
POINTER_FORMAT: Final = 0x0F
_POINTER_BASE: Final = 0x70
_RELATIVE_TO_ITSELF: Final = 0x10
_RELATIVE_TO_DATA: Final = 0x30
_MAX_LEB128_BITS: Final = 70
_CUT: Final = "a table ends in the middle of an entry"


@mypyc_attr(acyclic=True)
class ByteReader:
    """A position in `data`, whose first byte has the link address `address`."""

    def __init__(self, data: bytes, address: int = 0, word_size: int = 8) -> None:
        self.data = data
        self.address = address
        self.word_size = word_size
        self.position = 0

    def at_end(self) -> bool:
        return self.position >= len(self.data)

    def byte(self) -> int:
        position = self.position
        if position >= len(self.data):
            raise BadFileError(_CUT)
        self.position = position + 1
        return self.data[position]

    def take(self, size: int) -> bytes:
        if self.position + size > len(self.data):
            raise BadFileError(_CUT)
        self.position += size
        return self.data[self.position - size : self.position]

    def block(self) -> bytes:
        """Bytes that follow their own length."""
        return self.take(self.uleb128())

    def string(self) -> bytes:
        end = self.data.find(b"\0", self.position)
        if end < 0:
            raise BadFileError("a string has no end")
        return self.take(end + 1 - self.position)[:-1]

    def unsigned(self, size: int) -> int:
        value = 0
        for index in range(size):
            value |= self.byte() << 8 * index
        return value

    def signed(self, size: int) -> int:
        return _sign_extend(self.unsigned(size), 8 * size)

    def uleb128(self) -> int:
        value = 0
        for shift in range(0, _MAX_LEB128_BITS, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadFileError("a number has no end")

    def sleb128(self) -> int:
        start = self.position
        value = self.uleb128()
        return _sign_extend(value, 7 * (self.position - start))

    def pointer(self, encoding: int, data_base: int = 0) -> int:
        """A pointer in one of the DW_EH_PE encodings."""
        here = self.address + self.position
        value = self._number(encoding & POINTER_FORMAT)
        base = encoding & _POINTER_BASE
        if base == _RELATIVE_TO_ITSELF:
            # An unsigned distance leads backwards by wrapping around.
            return here + value if encoding & 8 else (here + value) % (1 << 8 * self.word_size)
        if base == _RELATIVE_TO_DATA:
            return data_base + value
        if base:
            raise BadFileError(f"unknown pointer encoding {encoding:#x}")
        return value

    def _number(self, form: int) -> int:
        is_signed, width = form & 8, form & 7
        if width == 1:
            return self.sleb128() if is_signed else self.uleb128()
        if width > 4:
            raise BadFileError(f"unknown pointer format {form:#x}")
        size = 1 << width - 1 if width else self.word_size
        return self.signed(size) if is_signed else self.unsigned(size)


def _sign_extend(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> bits - 1 else value


# MERGED: A debug section of any size, of which only a few blocks are in memory at a time.


BLOCK_BYTES: Final = 8 << 10

_MAX_BLOCKS: Final = 64
_MAX_SPOOL_IN_MEMORY: Final = 8 << 20


class SectionData:
    """A section that is not there is empty."""

    def __init__(self, elf: Elf, section: Section | None, parse_budget: ParseBudget) -> None:
        self.parse_budget = parse_budget
        self._elf = elf
        self._name = section.name if section else "a missing section"
        self._offset = section.offset if section else 0
        self._blocks: dict[int, bytes] = {}
        self._spool: _Spool | None = None
        size = max(min(section.size, elf.size - section.offset), 0) if section else 0
        if section and is_compressed(section):
            size, pieces = inflate(elf, section)
            self._spool = _Spool(pieces, size, parse_budget)
        self.size: i64 = size

    def block_at(self, position: i64) -> bytes:
        """The block that holds the position. It starts at a multiple of BLOCK_BYTES."""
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
        if self._spool:
            self._spool.close()

    def _read(self, start: i64) -> bytes:
        if not 0 <= start < self.size:
            return b""
        size = min(self.size - start, BLOCK_BYTES)
        if self._spool:
            return self._spool.read(start, size)
        return self._elf.read(self._offset + start, size)


class _Spool:
    """A stream cannot be entered in the middle, so what has been inflated goes to a file."""

    def __init__(self, pieces: Iterator[bytes], size: int, parse_budget: ParseBudget) -> None:
        self._pieces = pieces
        self._parse_budget = parse_budget
        self._fd = _nameless_file(size)
        self._filled = 0

    def read(self, start: int, size: int) -> bytes:
        while self._filled < start + size:
            self._parse_budget.tick()
            piece = next(self._pieces, None)
            if piece is None:
                break
            if os.write(self._fd, piece) < len(piece):
                self._pieces = iter([])
                raise BadFileError("TMPDIR has no room to inflate it")
            self._filled += len(piece)
        return os.pread(self._fd, size, start)

    def close(self) -> None:
        os.close(self._fd)


def _nameless_file(size: int) -> int:
    if size > _MAX_SPOOL_IN_MEMORY:
        for folder in (os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp"):
            with suppress(OSError):
                return os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    if size > 8 * _MAX_SPOOL_IN_MEMORY:
        raise BadFileError("inflating it takes a TMPDIR that can be written")
    return os.memfd_create("inflated")


# MERGED: Reading a section's numbers and strings, across the seams of its blocks.


MAX_TEXT_BYTES: Final = 16 << 10

_LONG_LENGTH: Final = 0xFFFFFFFF


class SectionReader:
    """Numbers are 64 bits wide and signed, so the -1 that marks a dead address is negative."""

    def __init__(self, content: SectionData, position: i64) -> None:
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


Reader = SectionReader  # FORWARD  # noqa  # fmt: skip
