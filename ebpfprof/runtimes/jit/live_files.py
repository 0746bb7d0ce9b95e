"""Reads the perf maps and jitdumps of running processes, and .NET's PDB files."""

import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.capture.files import MountNamespaces
from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.fs import Root
from ebpfprof.linux import procfs

_RECENT_S = 3  # longer than a sample waits to be unwound
_MAX_RECENT = 32
_CLOCK_SLACK_NS = 20_000_000  # file times and process start times are rounded to ticks
_MAX_DESCRIPTORS = 128  # a runtime opens its files early


class JitProcess(NamedTuple):
    """What is needed to find a process's files, and to check that they are its own."""

    root: Root
    own_tmp: Root | None  # opened early, because a container's mounts go when it exits
    inner_pid: int  # in its own PID namespace
    users: frozenset[int]  # including root
    start_ticks: int

    @property
    def tmp(self) -> Root | None:
        return self.own_tmp or self.root.folder("/tmp")

    def may_own(self, status: os.stat_result) -> bool:
        return status.st_uid in self.users

    def is_older_than(self, status: os.stat_result) -> bool:
        """If not, the file belongs to an earlier process that had the same pid."""
        started = self.start_ticks * 1_000_000_000 // os.sysconf("SC_CLK_TCK")
        booted_at = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        return status.st_mtime_ns > booted_at + started - _CLOCK_SLACK_NS

    def locate(self, path: str) -> tuple[Root | None, str]:
        """The folder, and the file's name in it."""
        folder, name = os.path.split(path.replace("{pid}", str(self.inner_pid)))
        return self.tmp if folder == "/tmp" else self.root.folder(folder), name


class _JitProcesses:
    """Describes processes, including those that have just exited."""

    def __init__(self, mount_namespaces: MountNamespaces) -> None:
        self._mount_namespaces = mount_namespaces
        self._lock = threading.Lock()  # the watcher thread calls `remember`
        self._recent: dict[int, tuple[float, JitProcess]] = {}
        self._created_at = time.clock_gettime(time.CLOCK_BOOTTIME)

    def remember(self, pid: int, root: Root) -> None:
        if process := self._describe(pid, root):
            with self._lock:
                self._recent[pid] = time.monotonic(), process
                if len(self._recent) > _MAX_RECENT:
                    del self._recent[next(iter(self._recent))]

    def expire(self) -> None:
        since = time.monotonic() - _RECENT_S
        with self._lock:
            self._recent = {pid: seen for pid, seen in self._recent.items() if seen[0] > since}

    def running(self, pid: int) -> JitProcess | None:
        root = self._mount_namespaces.root_of(pid)
        return self._describe(pid, root) if root else None

    def exited(self, pid: int) -> JitProcess:
        """For a process that was never seen running, only root's recent files are trusted."""
        if seen := self._recent.get(pid):
            return seen[1]
        root = self._mount_namespaces.ours
        since = max(self._created_at, time.clock_gettime(time.CLOCK_BOOTTIME) - _RECENT_S)
        ticks = int(since * os.sysconf("SC_CLK_TCK"))
        return JitProcess(root, None, pid, frozenset([0, os.geteuid()]), ticks)

    def close(self) -> None:
        self._recent = {}

    def _describe(self, pid: int, root: Root) -> JitProcess | None:
        with suppress(OSError, LookupError, ValueError):
            pids, uids = procfs.status_fields(pid, "NSpid", "Uid")
            inner_pid = int(pids.split()[-1]) if pids else pid
            users = frozenset([0, *map(int, uids.split())])
            start = int(procfs.stat_fields(pid)[procfs.START_TIME])
            tmp = None if root is self._mount_namespaces.ours else root.folder("/tmp")
            return JitProcess(root, tmp, inner_pid, users, start)
        return None


class _OpenFiles:
    def __init__(self, process: JitProcess) -> None:
        self.process = process
        self.fds: dict[str, int | None] = {}  # by path; None if the file was not found


class LiveJitFiles:
    """The `events.JitFiles` of a live capture."""

    def __init__(self, mount_namespaces: MountNamespaces, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._processes = _JitProcesses(mount_namespaces)
        self._by_pid: dict[int, _OpenFiles] = {}

    def on_new_process(self, pid: int, root: Root) -> None:
        """The process may exit before its samples show that it has a JIT compiler."""
        self._processes.remember(pid, root)

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        if path.endswith(".pdb"):
            return _read_pdb(self._files_of(pid).process, path, offset, size)
        now = time.monotonic_ns()
        with suppress(OSError):
            if (fd := self._open(pid, path)) is not None:
                data = fs.read(fd, size, offset)
                status = fs.stat(fd)
                written_at = status.st_mtime_ns - time.time_ns() + time.monotonic_ns()
                return FilePiece(now, status.st_size, data, max(0, min(written_at, now)))
        return FilePiece(now, NO_FILE, b"")

    def release(self, pid: int) -> None:
        if files := self._by_pid.pop(pid, None):
            for fd in files.fds.values():
                if fd is not None:
                    fs.close(fd)

    def expire(self) -> None:
        self._processes.expire()

    def close(self) -> None:
        for pid in list(self._by_pid):
            self.release(pid)
        self._processes.close()

    def _files_of(self, pid: int) -> _OpenFiles:
        if pid not in self._by_pid:
            process = self._processes.running(pid) or self._processes.exited(pid)
            self._by_pid[pid] = _OpenFiles(process)
        return self._by_pid[pid]

    def _open(self, pid: int, path: str) -> int | None:
        """A file that was deleted stays in use until another replaces it."""
        files = self._files_of(pid)
        is_first, old = path not in files.fds, files.fds.setdefault(path, None)
        if old is not None and (status := fs.status_of(old)) and status.st_nlink:
            return old
        folder, name = files.process.locate(path)
        fd = folder.open_entry(name) if folder else None
        if fd is None and is_first:
            fd = _open_deleted(pid, name)
        if fd is None:
            return old
        if not self._is_trusted(pid, files, name, fd):
            fs.close(fd)
            return old
        if old is not None:
            fs.close(old)
        files.fds[path] = fd
        return fd

    def _is_trusted(self, pid: int, files: _OpenFiles, name: str, fd: int) -> bool:
        try:
            status = fs.stat(fd)
        except OSError:
            return False
        if not files.process.is_older_than(status):
            return False
        if not files.process.may_own(status):  # the process may have changed its user
            current = self._processes.running(pid)
            if current and current.start_ticks == files.process.start_ticks:
                files.process = files.process._replace(users=current.users)
        if not files.process.may_own(status):
            self._warn(f"{name} is not read: it belongs to neither its process's user nor root.")
            return False
        if status.st_nlink > 1:
            self._warn(f"{name} is not read: it is a hard link, possibly to another user's file.")
            return False
        return True


def _read_pdb(process: JitProcess, path: str, offset: int, size: int) -> FilePiece:
    """The process chooses the path, so the file must be a portable PDB that its user may read."""
    with suppress(OSError), ExitStack() as cleanup:
        if (fd := process.root.open(path)) is not None:
            cleanup.callback(fs.close, fd)
            status = fs.stat(fd)
            may_read = status.st_mode & stat.S_IROTH or max(process.users) in (0, status.st_uid)
            if may_read and fs.read(fd, 4, 0) == b"BSJB":
                return FilePiece(0, status.st_size, fs.read(fd, size, offset))
    return FilePiece(0, NO_FILE, b"")


def _open_deleted(pid: int, name: str) -> int | None:
    """Tools that clean /tmp also delete files that are still being written."""
    for number in range(_MAX_DESCRIPTORS):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{number}").endswith(f"/{name} (deleted)"):
                return fs.open_link(pid, f"fd/{number}")
    return None
