"""Which cgroup a sample was taken in."""

import os
import threading
from struct import Struct, pack
from typing import NamedTuple, TypeVar

from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.linux import procfs
from ebpfprof.linux.cgroup_mounts import cgroup_mounts
from ebpfprof.process.containers import container_id
from ebpfprof.syscalls import libc

_FILEID_KERNFS = 0xFE
_MAX_IDS = 4096
_MAX_PIDS = 256
_TELLING_HIERARCHIES = ("", "name=systemd", "cpu,cpuacct", "cpu")  # in this order, then the others

_Value = TypeVar("_Value")


class CgroupResolver:
    """A sample carries the id of its v2 cgroup. Those of v1 can only be read from /proc."""

    def __init__(self) -> None:
        self.has_v1 = any(procfs.cgroups("self"))
        self._mount = next((mount for mount in cgroup_mounts() if mount.is_unified), None)
        self._lock = threading.Lock()  # `meet` is the sentry's
        self._by_id: dict[int, str] = {}
        self._by_pid: dict[int, dict[str, str]] = {}

    def meet(self, pid: int, cgroup_id: int) -> None:
        """The process and its cgroup may both be gone by the time that its samples are read."""
        if not self.path_of(cgroup_id) or self.has_v1:
            self._remember(self._by_pid, pid, procfs.cgroups(pid), _MAX_PIDS)

    def path_of(self, cgroup_id: int) -> str | None:
        path = self._by_id.get(cgroup_id)
        if path is None and (path := self._ask_kernel(cgroup_id)):
            self._remember(self._by_id, cgroup_id, path, _MAX_IDS)
        return path

    def paths_of(self, tid: int) -> dict[str, str]:
        """In each hierarchy."""
        with self._lock:
            when_met = self._by_pid.pop(tid, {})
        return procfs.cgroups(tid) or when_met

    def _remember(self, memory: dict[int, _Value], key: int, value: _Value, limit: int) -> None:
        with self._lock:
            if len(memory) == limit:
                del memory[next(iter(memory))]
            memory[key] = value

    def _ask_kernel(self, cgroup_id: int) -> str | None:
        """A cgroup's id is its file handle."""
        if self._mount is None:
            return None
        try:
            mount = os.open(self._mount.folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return None
        fd = libc.open_by_handle_at(mount, pack("=Iiq", 8, _FILEID_KERNFS, cgroup_id), os.O_PATH)
        os.close(mount)
        if fd < 0:
            return None
        try:
            folder = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:  # too long
            return None
        finally:
            os.close(fd)
        return self._mount.cgroup_at(folder.removesuffix(" (deleted)"))


def primary_cgroup(paths: dict[str, str]) -> str:
    """A process has a cgroup in each hierarchy, and a runtime may have set only some."""
    ordered = [paths[name] for name in (*_TELLING_HIERARCHIES, *paths) if name in paths]
    return max(ordered, key=lambda path: (bool(container_id(path)), path != "/"), default="")


# MERGED: When targets were moved between cgroups. A sample tells its v2 cgroup, but not those of v1.


MOVE = Struct("=Qq")  # pid, time

_MAX_PIDS = 1024
_MAX_MOVES = 32  # of one process; a runtime moves it once in each hierarchy


class Move(NamedTuple):
    time: int
    paths: dict[str, str]  # in each hierarchy; none if the process was gone too soon


class Moves:
    def __init__(self, ring: BpfRing) -> None:
        self._ring = ring
        self._lock = threading.Lock()  # the sentry reads too
        self._by_pid: dict[int, list[Move]] = {}
        self._news: dict[int, int] = {}

    def read(self) -> None:
        with self._lock:
            self._ring.begin_batch()
            times: dict[int, list[int]] = {}
            while (record := self._ring.next_record()) is not None:
                pid, time = MOVE.unpack(record)
                times.setdefault(pid, []).append(time)
            for pid, (*earlier, last) in times.items():
                moves = [*self._by_pid.pop(pid, []), *(Move(time, {}) for time in earlier)]
                if len(self._by_pid) == _MAX_PIDS:
                    del self._by_pid[next(iter(self._by_pid))]
                self._by_pid[pid] = [*moves[1 - _MAX_MOVES :], Move(last, procfs.cgroups(pid))]
                self._news.setdefault(pid, min([*earlier, last]))

    def take_news(self) -> dict[int, int]:
        """By pid, the time of its first move since the last call."""
        self.read()
        with self._lock:
            news, self._news = self._news, {}
        return news

    def around(self, pid: int, born_at: int, time: int) -> tuple[Move | None, Move | None]:
        """The last up to that time, and the first after it."""
        with self._lock:
            moves = [move for move in self._by_pid.get(pid, ()) if move.time >= born_at]
        before = [move for move in moves if move.time <= time]
        return before[-1] if before else None, next((m for m in moves if m.time > time), None)
