"""What is recorded: a protocol, and running processes, be it some or all."""

import fcntl
import os
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from struct import Struct
from typing import Protocol

from ebpfprof.capture.bpf import pid_filter
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.runtimes.jit.live_files import LiveJitFiles
from ebpfprof.syscalls import readable


class TargetSelector(Protocol):
    """How a target says who belongs to it."""

    pid_filter: pid_filter.PidFilter
    follow_children: bool
    needs_every_pid: bool  # as probes do, which are tied to one
    jit_maps: str
    jit_files: LiveJitFiles

    def add(self, pid: int) -> None:
        """Marks a running process, and describes it. May raise PermissionError."""

    def admit_cgroup(self, fd: int) -> None: ...


class Target(Protocol):
    scope: int
    pidfds: list[int]
    """The target has ended once all of these poll as readable, if there are any."""

    def select(self, selection: TargetSelector) -> None: ...

    def start(self) -> None:
        """Called once sampling is on."""
        return

    def refresh(self, selection: TargetSelector) -> bool:
        """Called a few times a second. False if the target is found to have ended."""
        return True

    def deaths(self) -> list[str]:
        """A line for each of the given processes that has died of a signal."""
        return []

    def close(self) -> None: ...


class AllProcesses(Target):
    """Those of our PID namespace and of the ones below it."""

    def __init__(self) -> None:
        self.scope = pid_filter.SCOPE_ALL
        self.pidfds = []

    def select(self, selection: TargetSelector) -> None:
        add_those_open_to_us(selection, procfs.process_ids())

    def close(self) -> None:
        """It holds nothing."""


def have_exited(pidfds: list[int]) -> bool:
    return 0 < len(pidfds) == len(readable(pidfds))


def add_those_open_to_us(selection: TargetSelector, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(PermissionError):
            selection.add(pid)


class RunningProcesses(Target):
    def __init__(self, pids: Sequence[int]) -> None:
        self.scope = pid_filter.SCOPE_MARKED
        self.pids = list(dict.fromkeys(pids))
        self.pidfds: list[int] = []
        try:
            for pid in self.pids:
                self.pidfds.append(_open_process(pid))
        except ProfilerError:
            self.close()
            raise

    def select(self, selection: TargetSelector) -> None:
        selected: set[int] = set()
        found = set(self.pids)
        # BPF follows a marked process's forks. Look again for those made before the mark.
        while found:
            for pid in found:
                _add(selection, pid)
            selected |= found
            family = procfs.descendants(selected) if selection.follow_children else set()
            found = (
                {pid for pid in family if not selection.pid_filter.of(pid)}
                - selected
                - {os.getpid()}
            )

    def deaths(self) -> list[str]:
        ended = readable(self.pidfds)
        return [
            line
            for pid, pidfd in zip(self.pids, self.pidfds, strict=False)
            if pidfd in ended
            for line in death_of(f"process {pid}", wait_status(pid, pidfd))
        ]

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
    if have_exited([pidfd]):
        os.close(pidfd)
        raise ProfilerError(f"process {pid} has already exited: give the pid of a running one")
    return pidfd


def _add(selection: TargetSelector, pid: int) -> None:
    try:
        selection.add(pid)
    except PermissionError:
        raise ProfilerError(
            f"may not read the mappings of process {pid}: run with sudo, or grant CAP_SYS_PTRACE"
        ) from None


# MERGED: Tells whether a target has died of a signal.


_EXIT_CODE_FIELD = 49  # of `procfs.stat_fields`
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = Struct("=Q52xi")  # struct pidfd_info: mask, exit_code
# Somebody asked for these deaths, so --quiet may drop them.
_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)


def wait_status(pid: int, pidfd: int) -> int:
    """Of an ended process that is not our child. Before Linux 6.15, 0 once it has been reaped."""
    fields = procfs.stat_fields(pid)
    with suppress(ProcessLookupError, IndexError):
        with suppress(PermissionError):
            signal.pidfd_send_signal(pidfd, 0)  # not yet reaped, so the pid was still its own
        return int(fields[_EXIT_CODE_FIELD])
    with suppress(OSError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(answer)
        if mask & _PIDFD_INFO_EXIT:
            return int(status)
    return 0


def death_of(who: str, status: int) -> list[str]:
    """One line, or none if it has exited by itself."""
    if not os.WIFSIGNALED(status):
        return []
    number = os.WTERMSIG(status)
    name = f"signal {number}"
    with suppress(ValueError):
        name = signal.Signals(number).name
    core = ", and dumped core" if os.WCOREDUMP(status) else ""
    start = "The target" if number in _REQUESTS else "Warning: the target"
    return [f"{start}, {who}, died of {name}{core}."]

Selection = TargetSelector  # FORWARD  # noqa  # fmt: skip
