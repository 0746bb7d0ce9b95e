"""Finds the cgroup in which a sample was taken.

A sample carries the id of its v2 cgroup. Those of v1 can only be read from /proc, so there BPF also
reports when a target is moved.
"""

import os
import threading
from struct import pack
from typing import NamedTuple

from ebpfprof.capture.bpf.maps import CGROUP_MOVE
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.linux import procfs
from ebpfprof.linux.cgroup_mounts import CgroupMount, cgroup_mounts
from ebpfprof.process.containers import container_id
from ebpfprof.process.space import FOREVER
from ebpfprof.process.table import put_bounded
from ebpfprof.syscalls import libc

_FILEID_KERNFS = 0xFE
_MAX_CGROUP_IDS = 4096
_MAX_NEW_PROCESSES = 256
_MAX_MOVED_PROCESSES = 1024
_MAX_MOVES = 32  # of one process; a container runtime moves it once in each hierarchy
_V1_VALID_NS = 1_000_000_000  # in case a move is not reported
_PREFERRED_HIERARCHIES = ("", "name=systemd", "cpu,cpuacct", "cpu")


class CgroupMove(NamedTuple):
    time: int
    paths: dict[str, str]  # by hierarchy; empty if the process had exited or moved again


class CgroupResolver:
    def __init__(self, programs: BpfPrograms, watcher: WatcherThread, is_continuous: bool) -> None:
        self.has_v1 = any(procfs.cgroups("self"))
        # At the agent's low rate, /proc would otherwise be read every few samples.
        self._v1_valid_ns = _V1_VALID_NS * (10 if is_continuous else 1)
        self._mount = next((mount for mount in cgroup_mounts() if mount.is_unified), None)
        self._moves_ring = programs.cgroup_moves
        self._lock = threading.Lock()  # the watcher thread writes to the fields below
        self._paths_by_id: dict[int, str] = {}
        self._paths_at_exec: dict[int, dict[str, str]] = {}
        self._moves: dict[int, list[CgroupMove]] = {}
        self._first_new_moves: dict[int, int] = {}
        if self.has_v1:
            programs.report_cgroup_moves()
            watcher.watch(self._moves_ring.fd, self._read_moves)

    def on_new_process(self, pid: int, cgroup_id: int) -> None:
        """Runs on the watcher thread, while the process and its cgroup still exist."""
        if not self.path_of(cgroup_id) or self.has_v1:
            paths = procfs.cgroups(pid)
            with self._lock:
                put_bounded(self._paths_at_exec, pid, paths, _MAX_NEW_PROCESSES)

    def path_of(self, cgroup_id: int) -> str | None:
        """Returns the path of a v2 cgroup."""
        path = self._paths_by_id.get(cgroup_id)
        if path is None and self._mount and (path := _look_up_id(self._mount, cgroup_id)):
            with self._lock:
                put_bounded(self._paths_by_id, cgroup_id, path, _MAX_CGROUP_IDS)
        return path

    def paths_of(self, tid: int) -> dict[str, str]:
        """Returns a thread's path in each hierarchy."""
        with self._lock:
            at_exec = self._paths_at_exec.pop(tid, {})
        return procfs.cgroups(tid) or at_exec

    def valid_until(self, pid: int, forked_at: int, time: int) -> int:
        """When the cgroup that a process had at `time` must be looked up again."""
        if not self.has_v1:
            return FOREVER
        _, move = self.moves_around(pid, forked_at, time)
        return move.time if move else time + self._v1_valid_ns

    def take_moves(self) -> dict[int, int]:
        """Returns the time of each process's first move since the last call, by pid."""
        if not self.has_v1:
            return {}
        self._read_moves()
        with self._lock:
            moves, self._first_new_moves = self._first_new_moves, {}
        return moves

    def moves_around(
        self, pid: int, forked_at: int, time: int
    ) -> tuple[CgroupMove | None, CgroupMove | None]:
        """Returns a process's last move up to `time`, and its first move after that."""
        with self._lock:
            moves = [move for move in self._moves.get(pid, ()) if move.time >= forked_at]
        before = [move for move in moves if move.time <= time]
        return before[-1] if before else None, next((m for m in moves if m.time > time), None)

    def _read_moves(self) -> None:
        with self._lock:
            times: dict[int, list[int]] = {}
            for pid, time in map(CGROUP_MOVE.unpack, self._moves_ring.records()):
                times.setdefault(pid, []).append(time)
            for pid, (*earlier, last) in times.items():
                moves = [*self._moves.get(pid, []), *(CgroupMove(time, {}) for time in earlier)]
                moves.append(CgroupMove(last, procfs.cgroups(pid)))
                put_bounded(self._moves, pid, moves[-_MAX_MOVES:], _MAX_MOVED_PROCESSES)
                self._first_new_moves.setdefault(pid, min([*earlier, last]))


def primary_cgroup(paths: dict[str, str]) -> str:
    """Picks the path that says most. A container runtime may have set only some hierarchies."""
    ordered = [paths[name] for name in (*_PREFERRED_HIERARCHIES, *paths) if name in paths]
    return max(ordered, key=lambda path: (bool(container_id(path)), path != "/"), default="")


def _look_up_id(mount: CgroupMount, cgroup_id: int) -> str | None:
    """A v2 cgroup's id is also its file handle."""
    try:
        mount_fd = os.open(mount.folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    fd = libc.open_by_handle_at(mount_fd, pack("=Iiq", 8, _FILEID_KERNFS, cgroup_id), os.O_PATH)
    os.close(mount_fd)
    if fd < 0:
        return None
    try:
        folder = os.readlink(f"/proc/self/fd/{fd}")
    except OSError:  # the path is too long
        return None
    finally:
        os.close(fd)
    return mount.cgroup_at(folder.removesuffix(" (deleted)"))
