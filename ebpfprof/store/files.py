"""Files that are whole under their names at every moment, whenever we are killed."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ebpfprof import sudo
from ebpfprof.store import drafts
from ebpfprof.store.layout import names_in

DRAFT_PREFIX = ".draft-"
# Names and labels tell what the host runs. The store's own folder may be there with any mode.
FOLDER_MODE = 0o750
_FILE_MODE = 0o640


def write(path: str, chunks: Iterable[bytes]) -> None:
    sudo.make_folders(os.path.dirname(path), FOLDER_MODE)
    drafts.write(path, _draft_of(path), chunks, _FILE_MODE, is_synced=True)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_drafts(folder: str) -> None:
    for name in names_in(folder):
        if name.startswith(DRAFT_PREFIX):
            remove(os.path.join(folder, name))


class GrowingFile:
    """An append can be torn, so it goes to a hidden twin, and then the two change places."""

    def __init__(self, path: str) -> None:
        self.size = 0
        self._path = path
        self._twin = _draft_of(path)
        self._twin_lacks = b""
        self._stamp: tuple[int, int] | None = None

    def append(self, data: bytes) -> None:
        """All of it, or after an OSError none."""
        spare = f"{self._twin}.old"
        self._fill_twin(data)
        if self.size:
            remove(spare)
            try:
                os.link(self._path, spare)
            except OSError:  # FAT has no links
                shutil.copyfile(self._path, spare)
        os.replace(self._twin, self._path)
        self.size += len(data)
        self._twin_lacks = data
        self._stamp = _stamp_of(self._path)
        with suppress(OSError):  # `is_intact` tells
            os.replace(spare, self._twin)

    def is_intact(self) -> bool:
        """False once somebody else has changed or removed it."""
        twin_size = (_stamp_of(self._twin) or (0, 0))[0]
        return _stamp_of(self._path) == self._stamp and twin_size >= self._shared_size()

    def close(self) -> None:
        with suppress(OSError):
            remove(self._twin)
            remove(f"{self._twin}.old")

    def _fill_twin(self, data: bytes) -> None:
        sudo.make_folders(os.path.dirname(self._path), FOLDER_MODE)
        with open(self._twin, "ab", opener=partial(os.open, mode=_FILE_MODE)) as twin:
            sudo.hand_over_empty(self._twin)
            twin.truncate(self._shared_size())  # what a failed append has left
            twin.write(self._twin_lacks + data)
            twin.flush()
            os.fsync(twin.fileno())

    def _shared_size(self) -> int:
        return self.size - len(self._twin_lacks)


def _draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, DRAFT_PREFIX + name.removesuffix(".pb.gz"))


def _stamp_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


# MERGED: Makes a folder one agent's alone.


_held: set[int] = set()


class FolderLock:
    """Held until it is closed, or this process dies. BlockingIOError if another holds it."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        _held.add(self._fd)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._fd in _held:
            _held.remove(self._fd)
            os.close(self._fd)
            self._fd = -1


def _close_copies() -> None:
    """A fork shares the lock, and may outlive us if a file system that it reads has stalled.

    A record lock would not be inherited, but it would not exclude the first release's agents.
    """
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_copies)
