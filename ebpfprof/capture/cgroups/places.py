"""Which cgroup a sample was taken in."""

import os
from struct import pack

from ebpfprof.capture import procfs
from ebpfprof.capture.cgroups.mounts import cgroup_mounts
from ebpfprof.capture.syscalls import libc
from ebpfprof.process.containers import container_id

_FILEID_KERNFS = 0xFE
_MAX_REMEMBERED = 4096
_TELLING_HIERARCHIES = ("", "name=systemd", "cpu,cpuacct", "cpu")  # in this order, then the others


class Places:
    """A sample carries the id of its v2 cgroup. Those of v1 can only be read from /proc."""

    def __init__(self) -> None:
        hierarchies = procfs.cgroups("self")
        self.has_v1 = any(hierarchies)
        # perf reports the cgroups of its own controller's hierarchy.
        self._hears_of_v2 = not any("perf_event" in name for name in hierarchies)
        self._mount = next((mount for mount in cgroup_mounts() if mount.is_unified), None)
        self._paths: dict[int, str] = {}
        self._created: dict[int, str] = {}

    def note_creation(self, cgroup_id: int, path: str) -> None:
        """It may be gone by the time that its samples are read."""
        if self._hears_of_v2:
            _remember(self._created, cgroup_id, path)

    def path_of(self, cgroup_id: int) -> str | None:
        if cgroup_id not in self._paths:
            path = self._ask_kernel(cgroup_id) or self._created.get(cgroup_id)
            if path is None:
                return None
            _remember(self._paths, cgroup_id, path)
        return self._paths[cgroup_id]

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


def _remember(paths: dict[int, str], cgroup_id: int, path: str) -> None:
    if len(paths) == _MAX_REMEMBERED:
        del paths[next(iter(paths))]
    paths[cgroup_id] = path
