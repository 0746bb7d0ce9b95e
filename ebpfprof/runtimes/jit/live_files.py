"""Reads the files that running processes write, where they see them."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from ebpfprof import fs
from ebpfprof.capture.mount_namespaces import MountNamespaces
from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.runtimes.jit.cleanup import JitFileCleanup
from ebpfprof.runtimes.jit.environment import Jit
from ebpfprof.runtimes.jit.processes import JitProcess, JitProcesses

_MAX_DESCRIPTORS = 128  # a runtime opens its files early


class _Desk:
    """What is open of one process."""

    def __init__(self, author: JitProcess) -> None:
        self.author = author
        self.files: dict[str, int | None] = {}  # None for one that was not there
        self.has_been_asked = False


class LiveJitFiles:
    def __init__(
        self,
        mount_namespaces: MountNamespaces,
        note: Callable[[str], None],
        may_ask_dotnet: bool = False,
    ) -> None:
        self._authors = JitProcesses(mount_namespaces)
        self._note = note
        self._may_ask_dotnet = may_ask_dotnet
        self._litter = JitFileCleanup(self._authors)
        self._desks: dict[int, _Desk] = {}
        self.meet = self._authors.meet

    def clear_away_after(self, jits: Jit) -> None:
        """Their files are written for us alone."""
        self._litter.jits = jits
        self._authors.needs_working_folders = Jit.NODE in jits

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        now = time.monotonic_ns()
        with suppress(OSError):
            if (fd := self._open(pid, path)) is not None:
                data = fs.read(fd, size, offset)
                status = fs.stat(fd)
                written_at = status.st_mtime_ns - time.time_ns() + time.monotonic_ns()
                return FilePiece(now, status.st_size, data, max(0, min(written_at, now)))
        return FilePiece(now, NO_FILE, b"")

    def ask_dotnet(self, pid: int) -> None:
        desk = self._desk_of(pid)
        if self._may_ask_dotnet and not desk.has_been_asked and Jit.DOTNET not in self._litter.jits:
            from ebpfprof.runtimes.dotnet.diagnostics import enable_map  # noqa: PLC0415 - seldom needed

            if outcome := enable_map(pid, desk.author):
                desk.has_been_asked = True
                self._note(outcome)

    def release(self, pid: int) -> None:
        if desk := self._desks.pop(pid, None):
            for fd in desk.files.values():
                if fd is not None:
                    fs.close(fd)
            self._litter.add(pid, desk.author)

    def expire(self) -> None:
        self._authors.expire()
        self._litter.clear_what_is_due()

    def close(self) -> None:
        for pid in list(self._desks):
            self.release(pid)
        self._litter.clear_all()
        self._authors.close()

    def _desk_of(self, pid: int) -> _Desk:
        if pid not in self._desks:
            author = self._authors.living(pid) or self._authors.departed(pid)
            self._desks[pid] = _Desk(author)
            self._litter.meet(pid)
        return self._desks[pid]

    def _open(self, pid: int, path: str) -> int | None:
        desk = self._desk_of(pid)
        is_first, held = path not in desk.files, desk.files.setdefault(path, None)
        if held is not None and (status := fs.status_of(held)) and status.st_nlink:
            return held
        folder, name = desk.author.place_of(path)
        fd = folder.open_entry(name) if folder else None
        if fd is None and is_first:
            fd = _open_deleted(pid, name)
        if fd is None:
            return held
        if not self._is_believable(pid, desk, name, fd):
            fs.close(fd)
            return held
        if held is not None:
            fs.close(held)
        desk.files[path] = fd
        self._litter.clear_logs(pid, desk.author)
        return fd

    def _is_believable(self, pid: int, desk: _Desk, name: str, fd: int) -> bool:
        try:
            status = fs.stat(fd)
        except OSError:
            return False
        if not desk.author.is_older_than(status):
            return False
        if not desk.author.may_own(status):  # the process may have changed its user since
            now = self._authors.living(pid)
            if now and now.start_ticks == desk.author.start_ticks:
                desk.author = desk.author._replace(users=now.users)
        if not desk.author.may_own(status):
            self._note(f"{name} is not read: it belongs to neither its process's user nor root.")
            return False
        if status.st_nlink > 1:
            self._note(f"{name} is not read: it is a hard link, maybe to another's file.")
            return False
        return True


def _open_deleted(pid: int, name: str) -> int | None:
    """Whoever cleans /tmp does not ask if a file is still being written."""
    for number in range(_MAX_DESCRIPTORS):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{number}").endswith(f"/{name} (deleted)"):
                return fs.open_link(pid, f"fd/{number}")
    return None
