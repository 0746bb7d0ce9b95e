"""What is recorded: running processes (here), a cgroup (cgroup.py) or a command (command.py)."""

import fcntl
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from struct import Struct
from typing import NamedTuple

from ebpfprof.capture.bpf.pid_filter import SCOPE_ALL, SCOPE_MARKED, PidFilter
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.syscalls import readable

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = Struct("=Q52xi")  # struct pidfd_info: mask, exit_code
# These signals are sent on purpose, so their messages are not warnings, and --quiet drops them.
_INTENDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)


class TargetSelector(NamedTuple):
    """What the capture gives a target, so that it can select its processes."""

    options: CaptureOptions
    pid_filter: PidFilter
    add: Callable[[int], None]  # marks a running process and reads its mappings
    set_cgroup: Callable[[int], None]  # takes a descriptor of the folder

    def add_readable(self, pids: Iterable[int]) -> None:
        """Skips the processes whose mappings we may not read."""
        for pid in pids:
            with suppress(PermissionError):
                self.add(pid)


class Target:
    """The processes to record."""

    def __init__(self, scope: int = SCOPE_MARKED) -> None:
        self.scope = scope
        self.pidfds: list[int] = []  # if there are any, it has ended once all are readable

    def select(self, selector: TargetSelector) -> None:
        """Called once, before sampling starts."""

    def start(self) -> None:
        """Called once sampling is on."""

    def refresh(self, selector: TargetSelector) -> bool:
        """Called a few times a second. Returns False if it finds that the target has ended."""
        return True

    def deaths(self) -> list[str]:
        """Returns a message for each process that the user named and that died of a signal."""
        return []

    def close(self) -> None:
        while self.pidfds:
            os.close(self.pidfds.pop())


class AllProcesses(Target):
    """Every process in our PID namespace and in the namespaces below it."""

    def __init__(self) -> None:
        super().__init__(SCOPE_ALL)

    def select(self, selector: TargetSelector) -> None:
        selector.add_readable(procfs.process_ids())


class RunningProcesses(Target):
    """The processes with the given pids."""

    def __init__(self, pids: Sequence[int]) -> None:
        super().__init__()
        self.pids = list(dict.fromkeys(pids))
        try:
            for pid in self.pids:
                self.pidfds.append(_open_pidfd(pid))
        except ProfilerError:
            self.close()
            raise

    def select(self, selector: TargetSelector) -> None:
        selected: set[int] = set()
        found = set(self.pids)
        # BPF follows the forks of a marked process. The loop finds those made before the mark.
        while found:
            for pid in found:
                _add_or_explain(selector, pid)
            selected |= found
            children = procfs.descendants(selected) if selector.options.follow_children else set()
            unmarked = {pid for pid in children if not selector.pid_filter.of(pid)}
            found = unmarked - selected - {os.getpid()}

    def deaths(self) -> list[str]:
        ended = readable(self.pidfds)
        return [
            line
            for pid, pidfd in zip(self.pids, self.pidfds, strict=False)
            if pidfd in ended
            for line in describe_death(f"process {pid}", _wait_status(pid, pidfd))
        ]


def have_exited(pidfds: list[int]) -> bool:
    return 0 < len(pidfds) == len(readable(pidfds))


def describe_death(name: str, wait_status: int) -> list[str]:
    """Returns one line, or none if the process exited normally."""
    if not os.WIFSIGNALED(wait_status):
        return []
    number = os.WTERMSIG(wait_status)
    signal_name = f"signal {number}"
    with suppress(ValueError):
        signal_name = signal.Signals(number).name
    core = ", and dumped core" if os.WCOREDUMP(wait_status) else ""
    start = "The target" if number in _INTENDED_SIGNALS else "Warning: the target"
    return [f"{start}, {name}, died of {signal_name}{core}."]


def _wait_status(pid: int, pidfd: int) -> int:
    """For an ended process that is not our child. Before Linux 6.15, it is 0 after reaping."""
    fields = procfs.stat_fields(pid)
    with suppress(ProcessLookupError, IndexError):
        with suppress(PermissionError):
            signal.pidfd_send_signal(pidfd, 0)  # not reaped yet, so `fields` are of this process
        return int(fields[procfs.EXIT_CODE])
    with suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(info)
        if mask & _PIDFD_INFO_EXIT:
            return int(status)
    return 0


def _open_pidfd(pid: int) -> int:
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


def _add_or_explain(selector: TargetSelector, pid: int) -> None:
    try:
        selector.add(pid)
    except PermissionError:
        raise ProfilerError(
            f"may not read the mappings of process {pid}: run with sudo, or grant CAP_SYS_PTRACE"
        ) from None
