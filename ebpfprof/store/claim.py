"""Makes a folder a store, and one agent's alone."""

import os

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError
from ebpfprof.store import atomic, layout
from ebpfprof.store.folder_lock import FolderLock

_MAY_BE_THERE = {"lost+found", "spool", atomic.DRAFT_PREFIX + layout.VERSION_FILE}


def claim(folder: str) -> FolderLock:
    sudo.make_folders(folder, atomic.FOLDER_MODE)
    lock = _lock(folder)
    try:
        if not layout.is_store(folder):
            _create(folder)
        if not os.access(folder, os.W_OK, effective_ids=True):
            raise PermissionError("it is not writable")
    except BaseException:
        lock.close()
        raise
    return lock


def mark_as_store(folder: str) -> None:
    path = os.path.join(folder, layout.VERSION_FILE)
    if not os.path.exists(path):
        atomic.write(path, [layout.VERSION_TEXT])


def _lock(folder: str) -> FolderLock:
    try:
        return FolderLock(folder)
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
