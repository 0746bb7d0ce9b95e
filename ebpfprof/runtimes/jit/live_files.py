"""Reads the perf maps and jitdumps of running processes, and removes those that we requested."""

import math
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.capture.files import MountNamespaces
from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.fs import Root
from ebpfprof.linux import procfs
from ebpfprof.runtimes.jit.environment import Jit, jits_in, map_variables, not_asked_by_user

_RECENT_S = 3  # longer than a sample waits to be unwound
_MAX_RECENT = 32
_CLOCK_SLACK_NS = 20_000_000  # file times and process start times are rounded to ticks
_MAX_DESCRIPTORS = 128  # a runtime opens its files early

_REMOVAL_DELAY_S = 2  # after an exec, the next program's files have the same names
_MAX_PENDING_REMOVALS = 32
_MAX_FOLDERS = 8
_HEAD_BYTES = 1 << 16
# With a perf map V8 also opens a log, which NODE_OPTIONS cannot redirect.
_EMPTY_V8_LOG = rb"((v8-version|v8-platform|new|delete|heap-\w+),.*\n)*.*"
# A map without these was written by another JIT compiler, which we did not ask.
_MAP_MARKS = {Jit.NODE: rb"Builtin:", Jit.DOTNET: rb"stub( \w+)?<|\[System\.Private\.CoreLib\] "}
# These match V8's options, but not a program's own --log-level, --logger or --profile.
_ASKS_FOR_LOG = rb"\0--(prof|log|logfile)(?![a-z]|[-_]level)"
_ASKS_FOR_MAP = rb"\0--perf[-_](basic|prof)"


class JitProcess(NamedTuple):
    """What is needed to find a process's files, and to check that they are its own."""

    root: Root
    own_tmp: Root | None  # opened early, because a container's mounts go when it exits
    working_folder: Root | None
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
        self.needs_working_folders = False  # an open folder keeps its file system busy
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
        return JitProcess(root, None, None, pid, frozenset([0, os.geteuid()]), ticks)

    def close(self) -> None:
        self._recent = {}

    def _describe(self, pid: int, root: Root) -> JitProcess | None:
        with suppress(OSError, LookupError, ValueError):
            pids, uids = procfs.status_fields(pid, "NSpid", "Uid")
            inner_pid = int(pids.split()[-1]) if pids else pid
            users = frozenset([0, *map(int, uids.split())])
            start = int(procfs.stat_fields(pid)[procfs.START_TIME])
            tmp = None if root is self._mount_namespaces.ours else root.folder("/tmp")
            cwd = Root(f"/proc/{pid}/cwd") if self.needs_working_folders else None
            return JitProcess(root, tmp, cwd, inner_pid, users, start)
        return None


class _JitFileCleanup:
    """Removes the files that a launched command wrote only because we changed its environment."""

    def __init__(self, processes: _JitProcesses) -> None:
        self.jits = Jit(0)  # the compilers whose files are removed
        self._processes = processes
        self._pending: dict[int, tuple[float, JitProcess]] = {}
        self._commands: dict[int, bytes] = {}  # files that a command line asks for are kept
        self._folders: dict[object, Root] = {}  # the latest working folders

    def track(self, pid: int) -> None:
        self._pending.pop(pid, None)
        if self.jits:
            self._commands[pid] = _command_of(pid) or self._commands.get(pid, b"")

    def schedule(self, pid: int, process: JitProcess) -> None:
        if self.jits:
            self._pending[pid] = time.monotonic() + _REMOVAL_DELAY_S, process
            if len(self._pending) > _MAX_PENDING_REMOVALS:
                self._remove_files(next(iter(self._pending)))

    def remove_due(self, now: float) -> None:
        for pid in [pid for pid, (due, _) in self._pending.items() if due <= now]:
            self._remove_files(pid)

    def close(self) -> None:
        self.remove_due(math.inf)
        self._folders.clear()

    def remove_logs(self, pid: int, process: JitProcess) -> None:
        """Called early, so that the command's own tools do not find V8's logs."""
        if Jit.NODE not in self.jits or re.search(_ASKS_FOR_LOG, self._commands.get(pid, b"")):
            return
        pattern = re.compile(rf"isolate-(0x)?[0-9a-f]+-{process.inner_pid}-v8\.log")
        for folder in self._likely_folders(process):
            for name in filter(pattern.fullmatch, folder.names()):
                _remove(folder, name, process, _EMPTY_V8_LOG)

    def _remove_files(self, pid: int) -> None:
        process = self._pending.pop(pid)[1]
        current = self._processes.running(pid)
        is_pid_reused = current is not None and current.start_ticks > process.start_ticks
        if not is_pid_reused:
            self.remove_logs(pid, process)
        if re.search(_ASKS_FOR_MAP, self._commands.pop(pid, b"")) or is_pid_reused:
            return
        marks = b"|".join(mark for jit, mark in _MAP_MARKS.items() if jit in self.jits)
        our_map = rb"(?s)|.*? (%b).*" % marks
        was_ours = _remove(process.tmp, f"perf-{process.inner_pid}.map", process, our_map)
        if was_ours and Jit.DOTNET in self.jits:
            for name in ("jit-{}.dump", "perfinfo-{}.map"):
                _remove(process.tmp, name.format(process.inner_pid), process)

    def _likely_folders(self, process: JitProcess) -> list[Root]:
        """A process that was never seen running probably shared its relatives' folder, or ours."""
        if folder := process.working_folder:
            with suppress(OSError):
                self._folders[folder.identity()] = folder
            if len(self._folders) > _MAX_FOLDERS:
                del self._folders[next(iter(self._folders))]
        with suppress(OSError):
            return [*self._folders.values(), Root(".")]
        return list(self._folders.values())


class _OpenFiles:
    def __init__(self, process: JitProcess) -> None:
        self.process = process
        self.fds: dict[str, int | None] = {}  # by path; None if the file was not found
        self.were_requested = False


class LiveJitFiles:
    """The `events.JitFiles` of a live capture. `jit_maps` is the value of --jit-maps."""

    def __init__(
        self,
        mount_namespaces: MountNamespaces,
        warn: Callable[[str], None],
        may_ask_dotnet: bool = False,
        jit_maps: str = "off",
    ) -> None:
        self._warn = warn
        self._may_ask_dotnet = may_ask_dotnet
        self._jit_maps = jit_maps
        self._processes = _JitProcesses(mount_namespaces)
        self._cleanup = _JitFileCleanup(self._processes)
        self._by_pid: dict[int, _OpenFiles] = {}

    def launch_variables(
        self, arguments: Sequence[str], environment: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        """The variables that make a command write its files, which are later removed."""
        jits = jits_in(arguments, self._jit_maps)
        self._cleanup.jits = not_asked_by_user(jits, arguments, environment)
        self._processes.needs_working_folders = Jit.NODE in self._cleanup.jits
        return map_variables(jits, environment)

    def needs_all_processes(self) -> bool:
        """A process that is never sampled may still leave files to remove."""
        return bool(self._cleanup.jits)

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

    def request_files(self, pid: int) -> None:
        files = self._files_of(pid)
        if files.were_requested or not self._may_ask_dotnet or Jit.DOTNET in self._cleanup.jits:
            return
        from ebpfprof.runtimes.dotnet.diagnostics import enable_map  # noqa: PLC0415 - rarely needed

        if message := enable_map(pid, files.process):
            files.were_requested = True
            self._warn(message)

    def release(self, pid: int) -> None:
        if files := self._by_pid.pop(pid, None):
            for fd in files.fds.values():
                if fd is not None:
                    fs.close(fd)
            self._cleanup.schedule(pid, files.process)

    def expire(self) -> None:
        self._processes.expire()
        self._cleanup.remove_due(time.monotonic())

    def close(self) -> None:
        for pid in list(self._by_pid):
            self.release(pid)
        self._cleanup.close()
        self._processes.close()

    def _files_of(self, pid: int) -> _OpenFiles:
        if pid not in self._by_pid:
            process = self._processes.running(pid) or self._processes.exited(pid)
            self._by_pid[pid] = _OpenFiles(process)
            self._cleanup.track(pid)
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
        self._cleanup.remove_logs(pid, files.process)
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


def _command_of(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def _remove(
    folder: Root | None, name: str, process: JitProcess, content: bytes | None = None
) -> bool:
    """Removes a file if it is the process's own, and its start matches `content`."""
    if folder is None or (fd := folder.open_entry(name)) is None:
        return False
    is_removed = False
    with suppress(OSError):
        status = fs.stat(fd)
        is_own = process.may_own(status) and process.is_older_than(status)
        if is_own and (content is None or re.fullmatch(content, fs.read(fd, _HEAD_BYTES, 0))):
            folder.remove(name)
            is_removed = True
    fs.close(fd)
    return is_removed
