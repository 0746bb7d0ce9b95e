"""A cache on disk for what is slow to derive from a file: inflated sections and demangled names.

An entry is one file, which is written under a temporary name and never changed afterwards:

    content | end and CRC-32 of each piece | key | size of the key, number of pieces, CRC-32

The last checksum covers the two parts before it. So nothing needs a lock or an fsync: an entry
that is missing, damaged or under another's name is a miss. No method raises OSError.
"""

import os
import re
import stat
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing, suppress
from struct import Struct
from typing import NamedTuple

from ebpfprof import __version__, fs
from ebpfprof.binary.elf import Elf, Section
from ebpfprof.fs.private import open_private_folder, own_cache_folder
from ebpfprof.native import fast_zlib

VARIABLE = "EBPFPROF_CACHE"
MAX_BYTES = 512 << 20
MAX_ENTRIES = 1024
MIN_FREE_BYTES = 256 << 20  # left to the disk's other users

_FORMAT = 1
_PIECE = Struct("<QI")
_FOOTER = Struct("<III")
_MAX_TRAILER_BYTES = 1 << 20
_MAX_PIECE_BYTES = 8 << 20
_SAMPLED_BYTES = 4096
_ENTRY_NAME = re.compile(r"[0-9a-f]*-[0-9a-f]{8}(\.[0-9a-f]{16})?")
# A write within one tick of a file system's clock leaves the ctime as it is.
_TICK_NS = 20_000_000
_WHOLE_SECONDS_TICK_NS = 2_000_000_000


class CacheKey(NamedTuple):
    name: str  # of the entry's file
    inputs: bytes  # all that the content depends on


def key_of(elf: Elf, *inputs: object) -> CacheKey:
    """The build id only groups entries, since any file can claim any id."""
    text = ascii((_FORMAT, __version__, elf.build_id[:64], *inputs)).encode()
    return CacheKey(f"{elf.build_id[:64]}-{fast_zlib.crc32(text):08x}", text)


def section_key(elf: Elf, section: Section) -> CacheKey | None:
    """For what depends only on a section's bytes. None if a change to them could go unnoticed."""
    version = version_on_disk(elf)
    if version is None:
        return None
    # Read-only images have fixed times and reuse device numbers. A stream ends with its checksum.
    size = min(section.size, _SAMPLED_BYTES)
    ends = elf.read(section.offset, size) + elf.read(section.offset + section.size - size, size)
    return key_of(elf, version, section.name, section.offset, section.size, fast_zlib.crc32(ends))


def version_on_disk(elf: Elf) -> tuple[int, ...] | None:
    """Identifies a file's content by its inode and its ctime, which no user can set.

    None for a file that has just changed, that is deleted or in memory, or that a server provides.
    """
    status = None if fs.is_guarded(elf.fd) else fs.status_of(elf.fd)
    if status is None or status.st_nlink == 0:
        return None
    tick = _TICK_NS if status.st_ctime_ns % 10**9 else _WHOLE_SECONDS_TICK_NS
    if time.time_ns() - status.st_ctime_ns < tick:
        return None
    return status.st_dev, status.st_ino, *fs.version_of(status)


class StoredEntry:
    """Takes over `fd`. Raises ValueError if the file is not an entry with that key."""

    def __init__(self, fd: int, key: CacheKey) -> None:
        self.fd = fd
        end = os.fstat(fd).st_size - _FOOTER.size
        footer = os.pread(fd, _FOOTER.size, end).ljust(_FOOTER.size)
        key_size, count, checksum = _FOOTER.unpack(footer)
        table_size = count * _PIECE.size
        self.size: int = end - key_size - table_size
        trailer = os.pread(fd, min(table_size + key_size, _MAX_TRAILER_BYTES), max(self.size, 0))
        if fast_zlib.crc32(trailer) != checksum or trailer[table_size:] != key.inputs:
            raise ValueError
        pieces = list(_PIECE.iter_unpack(trailer[:table_size]))
        self._bounds: list[int] = [0, *(piece_end for piece_end, _ in pieces)]
        self._unchecked: dict[int, int] = {n: crc for n, (_, crc) in enumerate(pieces)}
        if self._bounds[-1] != self.size:
            raise ValueError

    def read(self, start: int, size: int) -> bytes | None:
        """None if the entry ends before that range does, or is damaged there."""
        with suppress(OSError):
            if self.has(start, size) and len(data := os.pread(self.fd, size, start)) == size:
                return data
        return None

    def has(self, start: int, size: int) -> bool:
        """Checks each piece the first time that it is needed."""
        if start + size > self.size:
            return False
        piece = bisect_right(self._bounds, start) - 1
        while (at := self._bounds[piece]) < start + size:
            if piece in self._unchecked:
                try:
                    data = os.pread(
                        self.fd, min(self._bounds[piece + 1] - at, _MAX_PIECE_BYTES), at
                    )
                except OSError:
                    return False
                if fast_zlib.crc32(data) != self._unchecked[piece]:
                    return False
                del self._unchecked[piece]
            piece += 1
        return True

    def close(self) -> None:
        fs.close(self.fd)


class NewEntry:
    """An entry that is being written. Takes over `folder`. Raises OSError if it cannot start."""

    def __init__(self, folder: int, key: CacheKey) -> None:
        self._folder = folder
        self._key = key
        self._name = f"{key.name}.{os.urandom(8).hex()}"
        self._table = bytearray()
        self._size = 0
        self._has_failed = False
        self.fd = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)

    def append(self, piece: bytes) -> bool:
        """False if the disk has failed or is full. The entry is then never published."""
        if self._write(piece) and piece:
            self._size += len(piece)
            self._table += _PIECE.pack(self._size, fast_zlib.crc32(piece))
        return not self._has_failed

    def close(self, publish: bool) -> None:
        trailer = bytes(self._table) + self._key.inputs
        count = len(self._table) // _PIECE.size
        footer = _FOOTER.pack(len(self._key.inputs), count, fast_zlib.crc32(trailer))
        if publish and self._write(trailer + footer):
            _remove(self._folder, self._key.name)  # ext4 flushes a file that replaces another
            with suppress(OSError):  # another profiler may have evicted it
                folder = self._folder
                os.rename(self._name, self._key.name, src_dir_fd=folder, dst_dir_fd=folder)
        _remove(self._folder, self._name)
        fs.close(self.fd)
        fs.close(self._folder)

    def _write(self, data: bytes) -> bool:
        try:
            self._has_failed = self._has_failed or os.write(self.fd, data) < len(data)
        except OSError:
            self._has_failed = True
        return not self._has_failed


class DiskCache:
    """The folder is opened for each entry, so it can be deleted or unmounted at any time."""

    def __init__(
        self, parent: str, warn: Callable[[str], None] = lambda line: None, limit: int = MAX_BYTES
    ) -> None:
        self._path = os.path.join(parent, "debug-info")
        self._warn = warn
        self._limit = limit
        self._room = 0  # what may be added before the folder is measured again

    def open(self, key: CacheKey) -> StoredEntry | None:
        try:
            folder = open_private_folder(self._path, create=False)
        except OSError:
            return None
        fd = -1
        try:
            fd = os.open(key.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            status = os.fstat(fd)
            if status.st_uid != os.geteuid() or status.st_mode & ~0o600 != stat.S_IFREG:
                raise ValueError
            entry = StoredEntry(fd, key)
        except (OSError, ValueError):
            fs.close(fd)
            return None
        finally:
            fs.close(folder)
        with suppress(OSError):
            os.utime(fd)  # eviction goes by the mtime
        return entry

    def create(self, key: CacheKey, size: int) -> NewEntry | None:
        """For at most `size` bytes of content."""
        folder = -1
        try:
            folder = open_private_folder(self._path, create=True)
            if self._make_room(folder, max(size, self._limit // MAX_ENTRIES)):
                return NewEntry(folder, key)
        except OSError as error:
            remedy = f"set {VARIABLE} to a folder of this user's, or to off"
            self._warn(f"The cache {self._path} is not used ({error.strerror}): {remedy}.")
        fs.close(folder)
        return None

    def load(self, key: CacheKey) -> bytes | None:
        entry = self.open(key)
        if entry is None:
            return None
        with closing(entry):
            return entry.read(0, entry.size)

    def store(self, key: CacheKey, content: bytes) -> None:
        if entry := self.create(key, len(content)):
            entry.close(publish=entry.append(content))

    def _make_room(self, folder: int, size: int) -> bool:
        disk = os.fstatvfs(folder)
        if size > self._limit // 2 or disk.f_bavail * disk.f_frsize < size + MIN_FREE_BYTES:
            return False
        if size > self._room:
            # Little at a time, since other profilers do not see what this one means to add.
            self._room = max(size, self._limit // 8)
            self._evict(folder, self._limit - self._room)
        self._room -= size
        return True

    def _evict(self, folder: int, limit: int) -> None:
        """Keeps the most recently used files, including those that killed profilers have left."""
        files = []
        for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                files.append((status.st_mtime_ns, status.st_size, name))
        for _, size, name in sorted(files, reverse=True):
            limit -= max(size, self._limit // MAX_ENTRIES)
            if limit < 0:
                _remove(folder, name)


def _remove(folder: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def default_cache(warn: Callable[[str], None]) -> DiskCache | None:
    """Only a folder that the user has chosen gets a warning if it cannot be used."""
    chosen = os.environ.get(VARIABLE)
    if chosen:
        return None if chosen == "off" else DiskCache(chosen, warn)
    folder = own_cache_folder()
    return DiskCache(os.path.join(folder, "ebpfprof")) if folder else None
