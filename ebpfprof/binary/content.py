"""A debug section of any size, of which only a few blocks are in memory at a time."""

# Compiled with mypyc.

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from ebpfprof.binary.compression import inflate, is_compressed
from ebpfprof.binary.elf import BadFileError, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import i64

BLOCK_BYTES: Final = 8 << 10

_MAX_BLOCKS: Final = 64
_MAX_SPOOL_IN_MEMORY: Final = 8 << 20


class Content:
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
