"""Tells whether a target has died of a signal."""

import fcntl
import os
import signal
from contextlib import suppress
from struct import Struct

from ebpfprof.linux import procfs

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
