"""A cgroup and its descendants as the target."""

import os
import time
from contextlib import suppress

from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.targets import Target, TargetSelector, add_those_open_to_us
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.linux.cgroup_mounts import CgroupMount, cgroup_mounts

_RESTART_S = 2  # a service that restarts has no cgroup for a moment
_POLLING_SHARE = 0.005  # of a CPU


class CgroupTarget(Target):
    """In v2, BPF asks of each sample whether it is in the cgroup. It cannot in v1, so there
    the members are marked as they are found, and their children at birth.
    """

    def __init__(self, path: str) -> None:
        self._folder, mount = _find(path)
        self.scope = pid_filter.SCOPE_CGROUP if mount.is_unified else pid_filter.SCOPE_MARKED
        self.pidfds = []
        self._inode = 0
        self._seen_at = self._next_poll = 0.0
        self._absent: set[int] = set()  # marked, but no members at the last poll

    def select(self, selection: TargetSelector) -> None:
        self.refresh(selection)

    def refresh(self, selection: TargetSelector) -> bool:
        now = time.monotonic()
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return now - self._seen_at < _RESTART_S
        self._seen_at = now
        try:
            if self.scope == pid_filter.SCOPE_CGROUP:
                self._admit(folder, selection)
            is_polled = self.scope == pid_filter.SCOPE_MARKED or selection.needs_every_pid
            if is_polled and now >= self._next_poll:
                self._poll(selection)
        finally:
            os.close(folder)
        return True

    def close(self) -> None:
        """It holds nothing."""

    def _admit(self, folder: int, selection: TargetSelector) -> None:
        inode = os.fstat(folder).st_ino
        if inode != self._inode:
            with suppress(FileNotFoundError):  # it is being removed
                selection.admit_cgroup(folder)
                self._inode = inode
                add_those_open_to_us(selection, self.members())

    def _poll(self, selection: TargetSelector) -> None:
        started = time.thread_time()
        members = self.members()
        marked = set(filter(selection.pid_filter.of, procfs.process_ids()))
        self._next_poll = time.monotonic() + (time.thread_time() - started) / _POLLING_SHARE
        add_those_open_to_us(selection, members - marked)
        # One that is absent for the first time may have been born since the members were read.
        for pid in self._absent & (marked - members):
            selection.pid_filter.set(pid, 0)
        self._absent = marked - members

    def members(self) -> set[int]:
        members: set[int] = set()
        folders = [self._folder]
        for folder in folders:  # os.walk recurses, and any user may nest cgroups without end
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [entry.path for entry in entries if entry.is_dir()]
            with suppress(OSError), open(f"{folder}/cgroup.procs", "rb") as file:
                members.update(map(int, file.read().split()))
        return members - {0}  # which stands for those beyond our PID namespace


def _find(path: str) -> tuple[str, CgroupMount]:
    """Takes a folder, or a path as /proc/PID/cgroup and systemctl print it."""
    mounts = cgroup_mounts()
    if not mounts:
        raise ProfilerError("no cgroups are mounted: run mount -t cgroup2 none /sys/fs/cgroup")
    cgroup = "/" + path.removeprefix("0::").lstrip("/")
    # A mistaken "." must not pass for the root, and so for the whole system.
    below_mounts = [] if path.startswith(".") else [mount.folder_of(cgroup) for mount in mounts]
    for folder in filter(None, [path, *below_mounts]):
        for mount in mounts if os.path.isdir(folder) else ():
            if os.stat(folder).st_dev == mount.device:
                if not os.access(folder, os.R_OK | os.X_OK, effective_ids=True):
                    raise ProfilerError(f"may not read the cgroup {folder}: run with sudo")
                return os.path.abspath(folder), mount
    raise ProfilerError(
        f"{path} is no cgroup: give a folder under {mounts[0].folder}, "
        "or a path from /proc/PID/cgroup"
    )


Cgroup = CgroupTarget  # FORWARD  # noqa  # fmt: skip
