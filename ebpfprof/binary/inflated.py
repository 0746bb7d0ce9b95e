"""Random access to compressed sections, through the cache on disk or a temporary file."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.binary.cache import DiskCache, NewEntry, section_key
from ebpfprof.binary.compression import inflate, inflate_xz
from ebpfprof.binary.elf import BadFileError, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget

MIN_CACHED_BYTES = 64 << 10  # inflating less costs about as much as opening an entry

_MAX_BYTES_IN_MEMORY = 8 << 20
_COPY_BYTES = 256 << 10


class InflatedSection:
    """Inflates a section only as far as it is read. The cache keeps that much of it."""

    def __init__(
        self, elf: Elf, section: Section, parse_budget: ParseBudget, cache: DiskCache | None
    ) -> None:
        self.size, _ = inflate(elf, section)
        self._elf = elf
        self._section = section
        self._parse_budget = parse_budget
        self._cache = cache
        self._key = section_key(elf, section) if cache and self.size >= MIN_CACHED_BYTES else None
        self._stored = cache.open(self._key) if cache and self._key else None
        # The file that is being filled: a new entry's, or else a temporary one.
        self._fd: int | None = None
        self._entry: NewEntry | None = None
        self._pieces: Iterator[bytes] = iter(())
        self._filled = 0

    def read(self, start: int, size: int) -> bytes:
        if self._stored:
            if (data := self._stored.read(start, size)) is not None:
                return data
            self.close()
        fd = self._start() if self._fd is None else self._fd
        while self._filled < start + size:
            self._parse_budget.tick()
            piece = next(self._pieces, None)
            if piece is None:
                break
            if self._entry and not self._entry.append(piece):
                self._key = None
                self.close()
                return self.read(start, size)
            if not self._entry and os.write(fd, piece) < len(piece):
                self._pieces = iter(())
                raise BadFileError("TMPDIR has no room to inflate it")
            self._filled += len(piece)
        return os.pread(fd, size, start)

    def _start(self) -> int:
        if self._cache and self._key:
            self._entry = self._cache.create(self._key, self.size)
        self._fd = self._entry.fd if self._entry else _temporary_file(self.size)
        self._pieces, self._filled = inflate(self._elf, self._section)[1], 0
        return self._fd

    def close(self) -> None:
        if self._stored:
            self._stored.close()
        elif self._entry:
            is_unchanged = section_key(self._elf, self._section) == self._key
            self._entry.close(publish=self._key is not None and is_unchanged)
        elif self._fd is not None:
            os.close(self._fd)
        self._stored = self._entry = self._fd = None


def open_mini_debug_info(elf: Elf, section: Section, cache: DiskCache | None) -> int:
    """Returns a descriptor of a file that starts with the inflated .gnu_debugdata."""
    key = section_key(elf, section) if cache else None
    if cache and key and (stored := cache.open(key)):
        if stored.has(0, stored.size):
            return stored.fd
        stored.close()
    with open(os.memfd_create("symbols"), "r+b", buffering=0) as memory:
        for piece in inflate_xz(elf, section):
            memory.write(piece)
        size = memory.tell()
        if cache and key and key == section_key(elf, section) and (new := cache.create(key, size)):
            memory.seek(0)
            new.close(publish=all(map(new.append, iter(lambda: memory.read(_COPY_BYTES), b""))))
        return os.dup(memory.fileno())


def _temporary_file(size: int) -> int:
    # /var/tmp comes before /tmp, which is often in memory. tempfile has the opposite order.
    if size > _MAX_BYTES_IN_MEMORY:
        for folder in (os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp"):
            with suppress(OSError):
                return os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    if size > 8 * _MAX_BYTES_IN_MEMORY:
        raise BadFileError("inflating it needs a writable TMPDIR")
    return os.memfd_create("inflated")
