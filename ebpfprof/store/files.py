"""Atomic writes, which survive a kill at any moment, and a lock on a folder."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ebpfprof import sudo
from ebpfprof.output import replace_file
from ebpfprof.store.layout import names_in

DRAFT_PREFIX = ".draft-"
# Names and labels reveal what the host runs. An existing store folder keeps its own mode.
FOLDER_MODE = 0o750
_FILE_MODE = 0o640
_lock_fds: set[int] = set()


def write(path: str, chunks: Iterable[bytes]) -> None:
    sudo.make_folders(os.path.dirname(path), FOLDER_MODE)
    draft = os.path.basename(_draft_of(path))
    replace_file(path, chunks, mode=_FILE_MODE, draft_name=draft, is_synced=True)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_drafts(folder: str) -> None:
    for name in names_in(folder):
        if name.startswith(DRAFT_PREFIX):
            remove(os.path.join(folder, name))


class GrowingFile:
    """A file with atomic appends: data goes to a hidden shadow copy, then the two swap."""

    def __init__(self, path: str) -> None:
        self.size = 0
        self._path = path
        self._shadow = _draft_of(path)
        self._shadow_lacks = b""
        self._stamp: tuple[int, int] | None = None

    def append(self, data: bytes) -> None:
        """Appends all of the data, or raises OSError and appends none."""
        spare = f"{self._shadow}.old"
        self._fill_shadow(data)
        if self.size:
            remove(spare)
            try:
                os.link(self._path, spare)
            except OSError:  # FAT has no links
                shutil.copyfile(self._path, spare)
        os.replace(self._shadow, self._path)
        self.size += len(data)
        self._shadow_lacks = data
        self._stamp = _stamp_of(self._path)
        with suppress(OSError):  # `is_intact` detects a failure
            os.replace(spare, self._shadow)

    def is_intact(self) -> bool:
        """Returns False if another process has changed or removed the file."""
        shadow_size = (_stamp_of(self._shadow) or (0, 0))[0]
        return _stamp_of(self._path) == self._stamp and shadow_size >= self._shared_size()

    def close(self) -> None:
        with suppress(OSError):
            remove(self._shadow)
            remove(f"{self._shadow}.old")

    def _fill_shadow(self, data: bytes) -> None:
        sudo.make_folders(os.path.dirname(self._path), FOLDER_MODE)
        with open(self._shadow, "ab", opener=partial(os.open, mode=_FILE_MODE)) as shadow:
            sudo.hand_over_empty(self._shadow)
            shadow.truncate(self._shared_size())  # drops the remains of a failed append
            shadow.write(self._shadow_lacks + data)
            shadow.flush()
            os.fsync(shadow.fileno())

    def _shared_size(self) -> int:
        return self.size - len(self._shadow_lacks)


def _draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, DRAFT_PREFIX + name.removesuffix(".pb.gz"))


def _stamp_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class FolderLock:
    """Held until it is closed or the process dies. Raises BlockingIOError if it is taken."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        _lock_fds.add(self._fd)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._fd in _lock_fds:
            _lock_fds.remove(self._fd)
            os.close(self._fd)
            self._fd = -1


def _close_copies() -> None:
    """A forked child shares the lock, and may outlive us if it waits for a stalled file system.

    A POSIX record lock is not inherited, but would not exclude agents of the first release.
    """
    while _lock_fds:
        os.close(_lock_fds.pop())


os.register_at_fork(after_in_child=_close_copies)
