"""Files that we keep open, and when one of them can stand for another."""

import os
import stat
from typing import Final

_MAX_COMPARED_BYTES: Final = 256 << 20
_MAX_VERDICTS: Final = 1024
_PIECE_BYTES: Final = 256 << 10


class HeldFile:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._status = os.fstat(fd)
        self.size = self._status.st_size
        self._verdicts: dict[tuple[int, int, int], bool] = {}

    def is_rewritten(self) -> bool:
        now = os.fstat(self._fd)
        return (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns)

    def is_same(self, other: "HeldFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def can_stand_for(self, other: "HeldFile") -> bool:
        """Anyone can write any build id into a file, so that must not make two files one."""
        if self.is_rewritten():
            return False
        version = (other._status.st_dev, other._status.st_ino, other._status.st_ctime_ns)
        if version not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[version] = self.is_same(other) or self._has_the_content_of(other)
        return self._verdicts[version]

    def is_a_burden(self) -> bool:
        """Holding it keeps a deleted file's space, or a file system that could be unmounted."""
        return os.fstat(self._fd).st_nlink == 0 or self._status.st_dev != os.stat("/").st_dev

    def close(self) -> None:
        os.close(self._fd)

    def _has_the_content_of(self, other: "HeldFile") -> bool:
        ours, theirs = self._status, other._status
        # Overlays of one image each have their own device, and show the one file below them.
        if (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns):
            return self._begins_like(other, _PIECE_BYTES)
        # Whoever can rewrite our file must not be able to spoil another's frames by that.
        if ours.st_uid not in (0, theirs.st_uid) or ours.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return False
        return self.size <= _MAX_COMPARED_BYTES and self._begins_like(other, self.size)

    def _begins_like(self, other: "HeldFile", size: int) -> bool:
        try:
            return all(
                os.pread(self._fd, _PIECE_BYTES, at) == os.pread(other._fd, _PIECE_BYTES, at)
                for at in range(0, size, _PIECE_BYTES)
            )
        except OSError:
            return False
