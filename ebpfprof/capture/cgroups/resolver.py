"""Which cgroup a sample was taken in."""

import os
import threading
from struct import pack
from typing import TypeVar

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


def most_telling(paths: dict[str, str]) -> str:
    """A process has a cgroup in each hierarchy, and a runtime may have set only some."""
    ordered = [paths[name] for name in (*_TELLING_HIERARCHIES, *paths) if name in paths]
    return max(ordered, key=lambda path: (bool(container_id(path)), path != "/"), default="")
