"""A cgroup and its descendants as the target."""

import os
import time
from contextlib import suppress

from ebpfprof.capture.bpf.pid_filter import SCOPE_CGROUP, SCOPE_MARKED
from ebpfprof.capture.targets import Target, TargetSelector
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.linux.cgroup_mounts import CgroupMount, cgroup_mounts

_RESTART_S = 2  # a service that restarts has no cgroup for a moment
_POLLING_SHARE = 0.005  # of a CPU


class CgroupTarget(Target):
    """In v2, BPF checks the cgroup of each sample.

    It cannot do that in v1. There the members are polled and marked, and their children inherit
    the mark. Probes are attached by pid, so they need the polling in v2 as well.
    """

    def __init__(self, path: str) -> None:
        self._folder, mount = _find_cgroup(path)
        super().__init__(SCOPE_CGROUP if mount.is_unified else SCOPE_MARKED)
        self._inode = 0
        self._seen_at = self._next_poll = 0.0
        self._absent: set[int] = set()  # marked, but not members at the last poll

    def select(self, selector: TargetSelector) -> None:
        self.refresh(selector)

    def refresh(self, selector: TargetSelector) -> bool:
        now = time.monotonic()
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return now - self._seen_at < _RESTART_S
        self._seen_at = now
        try:
            if self.scope == SCOPE_CGROUP:
                self._register_if_new(folder, selector)
            is_polled = self.scope == SCOPE_MARKED or selector.options.has_probes
            if is_polled and now >= self._next_poll:
                self._poll(selector)
        finally:
            os.close(folder)
        return True

    def members(self) -> set[int]:
        members: set[int] = set()
        folders = [self._folder]
        for folder in folders:  # os.walk recurses, and any user can nest cgroups without limit
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [entry.path for entry in entries if entry.is_dir()]
            with suppress(OSError), open(f"{folder}/cgroup.procs", "rb") as file:
                members.update(map(int, file.read().split()))
        return members - {0}  # processes outside our PID namespace show as 0

    def _register_if_new(self, folder: int, selector: TargetSelector) -> None:
        inode = os.fstat(folder).st_ino
        if inode != self._inode:
            with suppress(FileNotFoundError):  # the cgroup is being removed
                selector.set_cgroup(folder)
                self._inode = inode
                selector.add_readable(self.members())

    def _poll(self, selector: TargetSelector) -> None:
        started = time.thread_time()
        members = self.members()
        marked = set(filter(selector.pid_filter.of, procfs.process_ids()))
        self._next_poll = time.monotonic() + (time.thread_time() - started) / _POLLING_SHARE
        selector.add_readable(members - marked)
        # A process must be absent twice, since it may have been forked after `members` was read.
        for pid in self._absent & (marked - members):
            selector.pid_filter.set(pid, 0)
        self._absent = marked - members


def _find_cgroup(path: str) -> tuple[str, CgroupMount]:
    """Takes a folder, or a path as /proc/PID/cgroup and systemctl print it."""
    mounts = cgroup_mounts()
    if not mounts:
        raise ProfilerError("no cgroups are mounted: run mount -t cgroup2 none /sys/fs/cgroup")
    cgroup = "/" + path.removeprefix("0::").lstrip("/")
    # A mistaken "." must not select the root cgroup, which is the whole system.
    below_mounts = [] if path.startswith(".") else [mount.folder_of(cgroup) for mount in mounts]
    for folder in filter(None, [path, *below_mounts]):
        for mount in mounts if os.path.isdir(folder) else ():
            if os.stat(folder).st_dev == mount.device:
                if not os.access(folder, os.R_OK | os.X_OK, effective_ids=True):
                    raise ProfilerError(f"may not read the cgroup {folder}: run with sudo")
                return os.path.abspath(folder), mount
    raise ProfilerError(
        f"{path} is not a cgroup: give a folder under {mounts[0].folder}, "
        "or a path from /proc/PID/cgroup"
    )
