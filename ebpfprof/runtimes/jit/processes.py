"""Who a process is, as far as its files go: its root, its own pid, its user and its age."""

import os
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.capture.mount_namespaces import MountNamespaces
from ebpfprof.fs import Root
from ebpfprof.linux import procfs

_KEPT_S = 3  # longer than a sample waits to be unwound
_MAX_NEWCOMERS = 32
_CLOCK_SLACK_NS = 20_000_000  # files' times and processes' go by ticks


class JitProcess(NamedTuple):
    root: Root
    tmp: Root | None  # held by itself, since a container's mounts fall apart when it ends
    working_folder: Root | None
    inner_pid: int
    users: frozenset[int]  # root among them
    start_ticks: int

    def may_own(self, status: os.stat_result) -> bool:
        return status.st_uid in self.users

    def is_older_than(self, status: os.stat_result) -> bool:
        """Or else the file is an earlier process's, which had the same pid."""
        started = self.start_ticks * 1_000_000_000 // os.sysconf("SC_CLK_TCK")
        booted_at = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        return status.st_mtime_ns > booted_at + started - _CLOCK_SLACK_NS

    def place_of(self, path: str) -> tuple[Root | None, str]:
        """The folder and the name in it."""
        folder, name = os.path.split(path.replace("{pid}", str(self.inner_pid)))
        return self.tmp if folder == "/tmp" else self.root.folder(folder), name


class JitProcesses:
    def __init__(self, mount_namespaces: MountNamespaces) -> None:
        self.needs_working_folders = False  # holding one keeps its file system busy
        self._mount_namespaces = mount_namespaces
        self._lock = threading.Lock()  # `meet` is the sentry's
        self._newcomers: dict[int, tuple[float, JitProcess]] = {}
        self._began_at = time.clock_gettime(time.CLOCK_BOOTTIME)

    def meet(self, pid: int) -> None:
        """It may be gone by the time that we know it for a JIT."""
        if author := self.living(pid):
            with self._lock:
                self._newcomers[pid] = time.monotonic(), author
                if len(self._newcomers) > _MAX_NEWCOMERS:
                    del self._newcomers[next(iter(self._newcomers))]

    def expire(self) -> None:
        since = time.monotonic() - _KEPT_S
        with self._lock:
            self._newcomers = {pid: met for pid, met in self._newcomers.items() if met[0] > since}

    def living(self, pid: int) -> JitProcess | None:
        with suppress(OSError, LookupError, ValueError):
            with open(f"/proc/{pid}/status", "rb") as file:
                rows = dict(line.partition(b":")[::2] for line in file)
            inner_pid = int(rows[b"NSpid"].split()[-1]) if b"NSpid" in rows else pid
            users = frozenset([0, *map(int, rows[b"Uid"].split())])
            start = int(procfs.stat_fields(pid)[procfs.START_TIME])
            if root := self._mount_namespaces.root_of(pid):
                here = Root(f"/proc/{pid}/cwd") if self.needs_working_folders else None
                return JitProcess(root, root.folder("/tmp"), here, inner_pid, users, start)
        return None

    def departed(self, pid: int) -> JitProcess:
        """Of one that we never saw alive, only root's files of the last seconds are believed."""
        if met := self._newcomers.get(pid):
            return met[1]
        root = self._mount_namespaces.ours
        since = max(self._began_at, time.clock_gettime(time.CLOCK_BOOTTIME) - _KEPT_S)
        ticks = int(since * os.sysconf("SC_CLK_TCK"))
        return JitProcess(root, root.folder("/tmp"), None, pid, frozenset([0, os.geteuid()]), ticks)

    def close(self) -> None:
        self._newcomers = {}
