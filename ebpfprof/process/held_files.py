"""Files that we keep open, and when one of them can stand for another."""

# Compiled with mypyc.

import os
from typing import Final

from ebpfprof import fs
from ebpfprof.binary.elf import Elf
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs.mounts import mount_of, permanent_mounts
from ebpfprof.fs.stalls import StalledError

_MAX_COMPARED_BYTES: Final = 64 << 20
_MAX_VERDICTS: Final = 1024
_PIECE_BYTES: Final = 256 << 10


class HeldFile:
    def __init__(self, file: OpenFile, status: os.stat_result, user: tuple[Mapped, int]) -> None:
        self.size = status.st_size
        self.origin = file.origin
        self.elf: Elf | None = None  # tells a write that kept the mtime from chmod or rm
        self.user: tuple[Mapped, int] | None = user  # a mapping of it, and who has that
        self.unused_since = 0.0  # if it has no user
        self.spare: HeldFile | None = None  # another file with the same content
        self._fd = file.fd
        self._status = status
        self._mounts: frozenset[int] | None = None
        self._verdicts: dict[tuple[int, int, int], bool] = {}

    @property
    def inode(self) -> int:
        return self._status.st_ino

    def is_as_opened(self) -> bool:
        now, then = fs.status_of(self._fd), self._status
        if now is None or (now.st_size, now.st_mtime_ns) != (self.size, then.st_mtime_ns):
            return False
        return now.st_ctime_ns == then.st_ctime_ns or not (self.elf and self.elf.is_rewritten())

    def answers(self) -> bool:
        try:
            fs.status_of(self._fd)
        except StalledError:
            return False
        return True

    def is_same(self, other: "HeldFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def can_stand_for(self, other: "HeldFile") -> bool:
        """Anyone can write any build id into a file, so that must not make two files one."""
        try:
            if not self.is_as_opened():
                return False
        except StalledError:
            return False
        version = (other._status.st_dev, other._status.st_ino, other._status.st_ctime_ns)
        if version not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[version] = self.is_same(other) or self._has_the_content_of(other)
        return self._verdicts[version]

    def absorb(self, other: "HeldFile") -> None:
        """Takes over one that it can stand for."""
        if self.is_same(other):
            other.close()
        else:
            self.drop_spare()
            self.spare = other

    def become(self, other: "HeldFile") -> None:
        """Takes over one that it can stand for, to which its descriptor leads from now on."""
        os.dup2(other._fd, self._fd, inheritable=False)
        self._status, self._mounts = other._status, None
        self.origin, self.user = other.origin, other.user
        if other is self.spare:
            self.spare = None
        other.close()

    def drop_spare(self) -> None:
        if self.spare:
            self.spare.close()
        self.spare = None

    def busy_mounts(self) -> frozenset[int]:
        """Those that could be unmounted but for this file and its root."""
        if self._mounts is None:
            roots = [self.origin.root.mount] if self.origin else []
            self._mounts = frozenset([mount_of(self._fd), *roots]) - permanent_mounts()
        return self._mounts

    def is_guarded(self) -> bool:
        return fs.is_guarded(self._fd)

    def is_deleted(self) -> bool:
        """So it keeps its space only while it is open."""
        return not self.is_guarded() and not (fs.status_of(self._fd) or self._status).st_nlink

    def close(self) -> None:
        fs.close(self._fd)
        self.origin = None
        self.drop_spare()

    def _has_the_content_of(self, other: "HeldFile") -> bool:
        ours, theirs = self._status, other._status
        # Overlays and snapshots of one image each have their own device, and show the one inode.
        if (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns):
            return self._begins_like(other, _PIECE_BYTES)
        return self.size <= _MAX_COMPARED_BYTES and self._begins_like(other, self.size)

    def _begins_like(self, other: "HeldFile", size: int) -> bool:
        # One that can stall must not hold up the users of another.
        if self.is_guarded() or other.is_guarded():
            return False
        try:
            return all(
                os.pread(self._fd, _PIECE_BYTES, at) == os.pread(other._fd, _PIECE_BYTES, at)
                for at in range(0, size, _PIECE_BYTES)
            )
        except OSError:
            return False
