"""Files that we keep open, and when one of them can stand for another."""

import os
from typing import Final

from ebpfprof import fs

_MAX_COMPARED_BYTES: Final = 64 << 20
_MAX_VERDICTS: Final = 1024
_PIECE_BYTES: Final = 256 << 10


class HeldFile:
    def __init__(self, fd: int, status: os.stat_result) -> None:
        self.size = status.st_size
        self._fd = fd
        self._status = status
        self._spare: HeldFile | None = None  # another file with the same content
        self._verdicts: dict[tuple[int, int, int], bool] = {}

    def is_as_opened(self) -> bool:
        now, then = fs.status_of(self._fd), self._status
        return now is not None and (now.st_size, now.st_mtime_ns) == (self.size, then.st_mtime_ns)

    def is_same(self, other: "HeldFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def can_stand_for(self, other: "HeldFile") -> bool:
        """Anyone can write any build id into a file, so that must not make two files one."""
        if not self.is_as_opened():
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
            return
        if self._spare:
            self._spare.close()
        self._spare = other

    def mend(self) -> None:
        """If the file has changed, its descriptor leads to the spare from now on."""
        spare = self._spare
        if spare and not self.is_as_opened() and spare.is_as_opened():
            os.dup2(spare._fd, self._fd, inheritable=False)
            self._status, self._spare = spare._status, None
            spare.close()

    def is_a_burden(self) -> bool:
        """Holding it keeps a deleted file's space, or a mount that could be unmounted."""
        now = fs.status_of(self._fd)
        is_ours = fs.mount_of(self._fd) == fs.Root("/").identity()[0]
        return now is None or now.st_nlink == 0 or not is_ours or self._spare is not None

    def close(self) -> None:
        fs.close(self._fd)
        if self._spare:
            self._spare.close()

    def _has_the_content_of(self, other: "HeldFile") -> bool:
        ours, theirs = self._status, other._status
        # Overlays and snapshots of one image each have their own device, and show the one inode.
        if (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns):
            return self._begins_like(other, _PIECE_BYTES)
        return self.size <= _MAX_COMPARED_BYTES and self._begins_like(other, self.size)

    def _begins_like(self, other: "HeldFile", size: int) -> bool:
        try:
            return all(
                os.pread(self._fd, _PIECE_BYTES, at) == os.pread(other._fd, _PIECE_BYTES, at)
                for at in range(0, size, _PIECE_BYTES)
            )
        except OSError:
            return False
