"""Locks a store, and writes windows to it on a background thread."""

import logging
import os
import queue
import threading
from contextlib import ExitStack, closing
from typing import NamedTuple

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.store import files, layout
from ebpfprof.store.archive import Archive, mark_as_store
from ebpfprof.store.files import FolderLock
from ebpfprof.store.retention import Retention
from ebpfprof.store.window import ProfileWindow

MAX_WAITING_WINDOWS = 16
_CLOSE_TIMEOUT_S = 30
_ALLOWED_IN_NEW_STORE = {"lost+found", "spool", files.DRAFT_PREFIX + layout.VERSION_FILE}

_log = logging.getLogger(__name__)


class StoreCounts(NamedTuple):
    written: int
    failed: int
    stored_bytes: int


class StoreWriter:
    def __init__(self, folder: str, retention: Retention) -> None:
        self.retention = retention
        self._folder = folder
        self._lock, self._archive = _open(folder)
        self._waiting: queue.Queue[ProfileWindow | None] = queue.Queue()
        self._written = self._failed = self._dropped = 0
        self._is_dropping = self._is_closed = False
        self._problems: dict[str, str] = {}
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)
        self._thread.start()

    def submit(self, window: ProfileWindow) -> None:
        """Never blocks. The window must not be changed afterwards."""
        waiting = self._waiting.qsize()
        if waiting < MAX_WAITING_WINDOWS:
            self._is_dropping &= waiting > 0
            self._waiting.put(window)
            return
        self._dropped += 1
        if not self._is_dropping:
            self._is_dropping = True
            _log.warning("the disk of the store %s is too slow; dropping windows", self._folder)

    def flush(self) -> None:
        """Waits until every submitted window has been written, or has failed."""
        self._waiting.join()

    def counts(self) -> StoreCounts:
        return StoreCounts(self._written, self._failed + self._dropped, self._archive.stored_bytes)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._waiting.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            _log.error("the disk of the store %s hangs; the last windows are lost", self._folder)

    def _run(self) -> None:
        while window := self._waiting.get():
            self._add(window)
            self._maintain()
            self._waiting.task_done()
        self._archive.close()
        self._lock.close()
        self._waiting.task_done()

    def _add(self, window: ProfileWindow) -> None:
        try:
            self._archive.add(window, self.retention)
        except Exception as error:
            self._failed += 1
            self._log_once(window.kind, f"cannot write {window.kind} windows to", error)
        else:
            self._written += 1
            if self._problems.pop(window.kind, None):
                _log.info("the store %s takes %s windows again", self._folder, window.kind)

    def _maintain(self) -> None:
        try:
            self._archive.roll_up_one()
            self._archive.expire(self.retention)
        except Exception as error:
            self._log_once("tidying", "cannot remove old windows from", error)
        else:
            self._problems.pop("tidying", None)

    def _log_once(self, task: str, failure: str, error: Exception) -> None:
        """Logs again only after the task has succeeded, or fails in another way."""
        reason = reason_of(error) if isinstance(error, OSError) else f"internal error: {error!r}"
        if self._problems.get(task) != reason:
            self._problems[task] = reason
            _log.error("%s the store %s: %s; what it holds is safe", failure, self._folder, reason)


def _open(folder: str) -> tuple[FolderLock, Archive]:
    """Locks the folder, and makes it a store if it is new."""
    try:
        sudo.make_folders(folder, files.FOLDER_MODE)
        with ExitStack() as on_failure:
            lock = on_failure.enter_context(closing(FolderLock(folder)))
            if not layout.is_store(folder):
                if foreign := set(os.listdir(folder)) - _ALLOWED_IN_NEW_STORE:
                    raise ProfilerError(
                        f"{folder} is not a store, and holds other files such as {min(foreign)}: "
                        "give --store a new or empty folder"
                    )
                mark_as_store(folder)
            if not os.access(folder, os.W_OK, effective_ids=True):
                raise PermissionError("it is not writable")
            archive = Archive(folder)
            on_failure.pop_all()
        return lock, archive
    except BlockingIOError:
        raise ProfilerError(
            f"another agent is writing to the store {folder}: stop it, or give another --store"
        ) from None
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else reason_of(error)
        raise ProfilerError(
            f"cannot use {folder} as a store: {reason}; fix that, or give another --store"
        ) from None
