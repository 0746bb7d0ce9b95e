"""Makes a folder a store, and one agent's alone."""

import fcntl
import os

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError
from ebpfprof.fleet.store import atomic, layout

_MAY_BE_THERE = {"lost+found", "spool", atomic.DRAFT_PREFIX + layout.VERSION_FILE}


def claim(folder: str) -> int:
    """A descriptor that holds the lock until it is closed, or its process dies."""
    sudo.make_folders(folder, atomic.FOLDER_MODE)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _lock(lock, folder)
        if not layout.is_store(folder):
            _create(folder)
        if not os.access(folder, os.W_OK, effective_ids=True):
            raise PermissionError("it is not writable")
    except BaseException:
        os.close(lock)
        raise
    return lock


def mark_as_store(folder: str) -> None:
    path = os.path.join(folder, layout.VERSION_FILE)
    if not os.path.exists(path):
        atomic.write(path, [layout.VERSION_TEXT])


def _lock(fd: int, folder: str) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ProfilerError(
            f"another agent is writing to the store {folder}: stop it, or give another --store"
        ) from None


def _create(folder: str) -> None:
    if foreign := set(os.listdir(folder)) - _MAY_BE_THERE:
        raise ProfilerError(
            f"{folder} is no store, and holds other files such as {min(foreign)}: "
            "give --store a new or empty folder"
        )
    mark_as_store(folder)
