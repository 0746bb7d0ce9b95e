"""What is recorded: a protocol, and processes that are already running."""

import os
import select
from collections.abc import Sequence
from typing import Protocol

from ebpfprof.capture import marks, procfs
from ebpfprof.errors import ProfilerError
from ebpfprof.events import ProcessEvent


class Target(Protocol):
    pidfds: list[int]
    """The target has ended once all of these poll as readable."""

    def select(self, targets: marks.Marks, follow_children: bool) -> list[ProcessEvent]:
        """Marks its processes, and describes those that are running."""

    def start(self) -> None:
        """Called once sampling is on."""

    def close(self) -> None: ...


class RunningProcesses:
    def __init__(self, pids: Sequence[int]) -> None:
        self.pids = list(dict.fromkeys(pids))
        self.pidfds: list[int] = []
        try:
            for pid in self.pids:
                self.pidfds.append(_open_process(pid))
        except ProfilerError:
            self.close()
            raise

    def select(self, targets: marks.Marks, follow_children: bool) -> list[ProcessEvent]:
        events: list[ProcessEvent] = []
        selected: set[int] = set()
        found = set(self.pids)
        # BPF follows a marked process's forks. Look again for those made before the mark.
        while found:
            for pid in found:
                targets.set(pid, marks.SAMPLE | (marks.CHILDREN if follow_children else 0))
                events += _describe(pid)
            selected |= found
            family = procfs.descendants(selected) if follow_children else set()
            found = {pid for pid in family if not targets.of(pid)} - selected - {os.getpid()}
        return events

    def start(self) -> None:
        """They need no telling."""

    def close(self) -> None:
        while self.pidfds:
            os.close(self.pidfds.pop())


def _open_process(pid: int) -> int:
    try:
        process = procfs.status_field(pid, "Tgid")
        if process != str(pid):
            raise ProfilerError(f"{pid} is a thread of process {process}: use --pid {process}")
        pidfd = os.pidfd_open(pid)
    except procfs.GONE:
        raise ProfilerError(f"no process has the pid {pid}: look it up with ps or pgrep") from None
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    if poller.poll(0):
        os.close(pidfd)
        raise ProfilerError(f"process {pid} has already exited: give the pid of a running one")
    return pidfd


def _describe(pid: int) -> list[ProcessEvent]:
    try:
        return procfs.snapshot(pid, time=0)
    except PermissionError:
        raise ProfilerError(
            f"may not read the mappings of process {pid}: run with sudo, or grant CAP_SYS_PTRACE"
        ) from None
