"""Passes signals on to a launched command, unless it has received them itself.

The kernel does not say whether a signal was sent to us or to our whole process group or cgroup.
So an idle child, the monitor, reports the signals that it receives: those went to the group.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from struct import Struct
from typing import NoReturn

from ebpfprof.capture import signal_mask
from ebpfprof.cli.signals import STOP_REQUEST, Received, StopSignals, signal_fd
from ebpfprof.linux import procfs
from ebpfprof.syscalls import libc, readable

_FLUSH = signal.SIGRTMAX  # the kernel delivers it after all the others that are pending
_RELAYED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGABRT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF),
    *(signal.SIGWINCH, signal.SIGURG, signal.SIGIO, signal.SIGPWR),
    *range(signal.SIGRTMIN, STOP_REQUEST),
}
_REPORT = Struct("=II")  # a Received
_SENDER_DELAY_S = 0.05  # systemd signals a cgroup's processes one by one
_MONITOR_TIMEOUT_MS = 5000
_MONITOR_NAME = b"signal-monitor"
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


class Relay:
    """Make it before any thread, and before our memory holds any stack."""

    def __init__(self, pid: int, signals: StopSignals, kept: Iterable[int] = ()) -> None:
        self._pid, self._pidfd = pid, os.pidfd_open(pid)
        self._signals = signals
        self._numbers = _RELAYED - {*signals.own_numbers, *kept}
        signal_mask.block({*self._numbers, STOP_REQUEST, _FLUSH})
        self._reports, sink = os.pipe()
        parent, self._monitor = os.getpid(), os.fork()
        if self._monitor == 0:
            _monitor(parent, self._numbers, sink)
        os.close(sink)
        self._monitor_fd = os.pidfd_open(self._monitor)
        self._has_monitor = True

    def start(self) -> None:
        """A thread does it, so that no unwinding or writing can hold a signal back."""
        arguments = (signal_fd(self._numbers), self._signals.leave_to_relay())
        threading.Thread(target=self._run, args=arguments, name="relay", daemon=True).start()

    def close(self) -> None:
        """The thread and its descriptors last until we exit."""
        os.kill(self._monitor, signal.SIGKILL)
        os.waitpid(self._monitor, 0)

    def _run(self, fd: int, read: Callable[[int], list[Received]]) -> None:
        early: set[Received] = set()  # the monitor has reported them before we have read ours
        while True:
            readable([fd, *[self._reports] * self._has_monitor], None)
            first = read(fd)
            time.sleep(_SENDER_DELAY_S)
            ours, to_group = first + read(fd), early | self._ask_monitor()
            pending = signal.sigpending()
            early = {each for each in to_group if each.number in pending}
            for each in ours:
                with suppress(ProcessLookupError, PermissionError):
                    if each.sender != self._pid and (each not in to_group or self._has_left()):
                        signal.pidfd_send_signal(self._pidfd, each.number)

    def _has_left(self) -> bool:
        """In our place it would lead the group, and setpgid(0, 0) would have kept it there."""
        return os.getpgrp() == os.getpid() != os.getpgid(self._pid)

    def _ask_monitor(self) -> set[Received]:
        reported = set()
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._monitor_fd, _FLUSH)
        while self._has_monitor and readable([self._reports], _MONITOR_TIMEOUT_MS):
            if not (report := os.read(self._reports, _REPORT.size)):
                self._has_monitor = False
            elif (received := Received(*_REPORT.unpack(report))).number == _FLUSH:
                break
            else:
                reported.add(received)
        return reported


def _monitor(parent: int, numbers: set[int], sink: int) -> NoReturn:
    try:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.closerange(0, sink)
        os.closerange(sink + 1, os.sysconf("SC_OPEN_MAX"))
        os.chdir("/")
        _rename()
        while os.getppid() == parent:
            info = signal.sigwaitinfo({*numbers, _FLUSH})
            os.write(sink, _REPORT.pack(info.si_signo, info.si_pid))
    finally:
        os._exit(0)


def _rename() -> None:
    """Or `pkill ebpfprof` would signal it too, and that would pass for a signal to the group."""
    libc.prctl(_PR_SET_NAME, _MONITOR_NAME, 0, 0, 0)
    if fields := procfs.stat_fields("self")[procfs.ARG_START : procfs.ARG_START + 2]:
        start, end = map(int, fields)
        if size := end - start:
            ctypes.memmove(start, _MONITOR_NAME[: size - 1].ljust(size, b"\0"), size)
