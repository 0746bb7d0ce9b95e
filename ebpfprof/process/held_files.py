"""Files that we keep open, and when one of them can stand for another."""

import os
import stat
from typing import Final

_MAX_COMPARED_BYTES: Final = 256 << 20
_PIECE_BYTES: Final = 256 << 10


class HeldFile:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._status = os.fstat(fd)
        self.size = self._status.st_size

    def is_rewritten(self) -> bool:
        now = os.fstat(self._fd)
        return (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns)

    def is_same(self, other: "HeldFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def can_stand_for(self, other: "HeldFile") -> bool:
        """Anyone can write any build id into a file, so that alone must not make two files one."""
        ours, theirs = self._status, other._status
        if self.is_rewritten():
            return False
        if self.is_same(other):
            return True
        # Overlays of one image each have their own device, and show the one file below them.
        if (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns):
            return self._begins_like(other, _PIECE_BYTES)
        is_open_to_others = ours.st_uid not in (0, theirs.st_uid) or ours.st_mode & stat.S_IWOTH
        is_comparable = not is_open_to_others and self.size <= _MAX_COMPARED_BYTES
        return is_comparable and self._begins_like(other, self.size)

    def is_a_burden(self) -> bool:
        """Holding it keeps a deleted file's space, or a file system that could be unmounted."""
        return os.fstat(self._fd).st_nlink == 0 or self._status.st_dev != os.stat("/").st_dev

    def close(self) -> None:
        os.close(self._fd)

    def _begins_like(self, other: "HeldFile", size: int) -> bool:
        try:
            return all(
                os.pread(self._fd, _PIECE_BYTES, at) == os.pread(other._fd, _PIECE_BYTES, at)
                for at in range(0, size, _PIECE_BYTES)
            )
        except OSError:
            return False
