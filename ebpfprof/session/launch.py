"""Launches the command to record, and relays signals to it.

A signal is relayed unless the command has received it too. The kernel does not report whether a
signal was sent to one process or to a whole process group or cgroup. So an idle child, the
monitor, reports the signals that it receives: those were sent to the group.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from struct import Struct
from typing import NoReturn

from ebpfprof.capture.targets.command import CommandUser, LaunchedCommand, original_environment
from ebpfprof.linux import procfs, signal_mask
from ebpfprof.session.signals import STOP_REQUEST, ReceivedSignal, StopSignals, signal_fd
from ebpfprof.syscalls import libc, readable

_FLUSH = signal.SIGRTMAX  # the kernel delivers it after all other pending signals
_RELAYED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGABRT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF),
    *(signal.SIGWINCH, signal.SIGURG, signal.SIGIO, signal.SIGPWR),
    *range(signal.SIGRTMIN, STOP_REQUEST),
}
_REPORT = Struct("=II")  # a ReceivedSignal
_SENDER_DELAY_S = 0.05  # systemd signals a cgroup's processes one by one
_MONITOR_TIMEOUT_MS = 5000
_MONITOR_NAME = b"signal-monitor"
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


class Launch(ExitStack):
    """A forked command that waits for the session to start it, and its signal relay."""

    def __init__(
        self,
        arguments: Sequence[str],
        user: CommandUser | None,
        signals: StopSignals,
        *,
        hidden_variables: Collection[str] = (),
        kept_signals: Iterable[int] = (),
    ) -> None:
        """The command gets neither `hidden_variables` nor `kept_signals` from us."""
        super().__init__()
        environment = original_environment()
        for name in hidden_variables:
            environment.pop(name.encode(), None)
        with ExitStack() as cleanup:
            self.command = cleanup.enter_context(
                closing(LaunchedCommand(arguments, environment, user))
            )
            self.relay = cleanup.enter_context(
                closing(SignalRelay(self.command.pid, signals, kept_signals))
            )
            self.push(cleanup.pop_all())


class SignalRelay:
    """It forks, so create it before any thread starts and before any stack is in memory."""

    def __init__(self, pid: int, signals: StopSignals, kept: Iterable[int]) -> None:
        self._pid, self._pidfd = pid, os.pidfd_open(pid)
        self._signals = signals
        self._numbers = _RELAYED - {*signals.control_signals, *kept}
        signal_mask.block({*self._numbers, STOP_REQUEST, _FLUSH})
        self._reports, write_end = os.pipe()
        parent, self._monitor = os.getpid(), os.fork()
        if self._monitor == 0:
            _run_monitor(parent, self._numbers, write_end)
        os.close(write_end)
        self._monitor_fd = os.pidfd_open(self._monitor)
        self._has_monitor = True

    def start(self) -> None:
        """Relays from a thread, so that unwinding or writing cannot delay a signal."""
        arguments = (signal_fd(self._numbers), self._signals.hand_to_relay())
        threading.Thread(target=self._run, args=arguments, name="relay", daemon=True).start()

    def close(self) -> None:
        """Ends the monitor. The thread and its descriptors last until the process exits."""
        os.kill(self._monitor, signal.SIGKILL)
        os.waitpid(self._monitor, 0)

    def _run(self, fd: int, read: Callable[[int], list[ReceivedSignal]]) -> None:
        early: set[ReceivedSignal] = set()  # reported by the monitor, and still pending here
        while True:
            readable([fd, self._reports] if self._has_monitor else [fd], None)
            first = read(fd)
            time.sleep(_SENDER_DELAY_S)
            ours, to_group = first + read(fd), early | self._read_reports()
            pending = signal.sigpending()
            early = {each for each in to_group if each.number in pending}
            for each in ours:
                with suppress(ProcessLookupError, PermissionError):
                    if each.sender != self._pid and (each not in to_group or self._left_group()):
                        signal.pidfd_send_signal(self._pidfd, each.number)

    def _left_group(self) -> bool:
        """Whether the command has left the process group that we lead.

        Without the profiler it would be the leader, so setpgid(0, 0) would not have moved it.
        """
        return os.getpgrp() == os.getpid() != os.getpgid(self._pid)

    def _read_reports(self) -> set[ReceivedSignal]:
        reported = set()
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._monitor_fd, _FLUSH)
        while self._has_monitor and readable([self._reports], _MONITOR_TIMEOUT_MS):
            if not (report := os.read(self._reports, _REPORT.size)):
                self._has_monitor = False
            elif (received := ReceivedSignal(*_REPORT.unpack(report))).number == _FLUSH:
                break
            else:
                reported.add(received)
        return reported


def _run_monitor(parent: int, numbers: set[int], report_fd: int) -> NoReturn:
    try:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.closerange(0, report_fd)
        os.closerange(report_fd + 1, os.sysconf("SC_OPEN_MAX"))
        os.chdir("/")
        _rename_monitor()
        while os.getppid() == parent:
            info = signal.sigwaitinfo({*numbers, _FLUSH})
            os.write(report_fd, _REPORT.pack(info.si_signo, info.si_pid))
    finally:
        os._exit(0)


def _rename_monitor() -> None:
    """Otherwise `pkill ebpfprof` would hit it too, and look like a signal to the group."""
    libc.prctl(_PR_SET_NAME, _MONITOR_NAME, 0, 0, 0)
    if fields := procfs.stat_fields("self")[procfs.ARG_START : procfs.ARG_START + 2]:
        start, end = map(int, fields)
        if size := end - start:
            ctypes.memmove(start, _MONITOR_NAME[: size - 1].ljust(size, b"\0"), size)
