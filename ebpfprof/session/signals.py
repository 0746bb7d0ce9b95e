"""The signals that stop, pause or reload a recording, as a descriptor to poll.

They stay blocked and are read from a signalfd, so none can interrupt unwinding or a write.
"""

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from struct import Struct
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.linux import signal_mask

PAUSE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
STOP_REQUEST = signal.SIGRTMAX - 1  # sent by the relay thread when it has read a stop signal

_SIGNAL_INFO = Struct("=I8xI112x")  # struct signalfd_siginfo: number, sender


class ReceivedSignal(NamedTuple):
    number: int
    sender: int  # a pid, or 0 for the kernel


def signal_fd(numbers: Iterable[int], existing_fd: int = -1) -> int:
    """signalfd(2), which the standard library lacks."""
    from ebpfprof.syscalls import libc  # noqa: PLC0415 - not for --help

    mask = sum(1 << n - 1 for n in set(numbers)).to_bytes(128, "little")
    fd: int = libc.signalfd(existing_fd, mask, os.O_CLOEXEC | os.O_NONBLOCK)
    return fd


def _read_signals(fd: int) -> list[ReceivedSignal]:
    try:
        pending = os.read(fd, 64 * _SIGNAL_INFO.size)
    except BlockingIOError:
        return []
    return [ReceivedSignal(*fields) for fields in _SIGNAL_INFO.iter_unpack(pending)]


def block_pause_signals() -> None:
    """Call this early: by default, a pause signal during start-up would kill the process."""
    signal_mask.block(PAUSE_SIGNALS)


class StopSignals:
    """SIGINT, SIGTERM and SIGHUP. Call `take` when `fd` is readable."""

    def __init__(self, control_signals: Sequence[int] = ()) -> None:
        """`control_signals` have another meaning, and are never relayed to a launched command."""
        self.control_signals = control_signals
        self._stop_signals: set[int] = {signal.SIGINT, signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
            self._stop_signals.add(signal.SIGHUP)
        self._stop_signals -= set(control_signals)
        self._relayed: set[int] = set()
        self._is_request_coming = False
        signal_mask.block([*self._stop_signals, *control_signals])
        self.fd = signal_fd([*self._stop_signals, *control_signals])

    def raise_if_pending(self) -> None:
        """Call this before sampling starts, when a stop leaves nothing to save."""
        for number in signal.sigpending() & self._stop_signals:
            error = ProfilerError(
                f"stopped by {signal.Signals(number).name} before recording began"
            )
            error.exit_status = 128 + number
            raise error

    def hand_to_relay(self) -> Callable[[int], list[ReceivedSignal]]:
        """Leaves the stop signals to the relay thread, since a signal can be read only once.

        The thread must read its signalfd with the returned function, which notifies this object.
        """
        self._relayed, self._stop_signals = self._stop_signals, {STOP_REQUEST}
        signal_fd([STOP_REQUEST, *self.control_signals], self.fd)

        def read_and_request_stop(fd: int) -> list[ReceivedSignal]:
            self._is_request_coming = bool(signal.sigpending() & self._relayed)
            received = _read_signals(fd)
            if any(each.number in self._relayed for each in received):
                os.kill(os.getpid(), STOP_REQUEST)
            self._is_request_coming = False
            return received

        return read_and_request_stop

    def take(self) -> bool:
        """Reads the pending signals. Returns whether to stop."""
        return bool(self._read())

    def _read(self) -> set[int]:
        # A command can die of Ctrl-C before the relay thread has sent STOP_REQUEST.
        is_coming = bool(signal.sigpending() & self._relayed) or self._is_request_coming
        numbers = {each.number for each in _read_signals(self.fd)}
        return numbers | {STOP_REQUEST} if is_coming else numbers


class RecordingSignals(StopSignals):
    """Adds SIGUSR1 to pause and SIGUSR2 to resume."""

    def __init__(self) -> None:
        super().__init__(PAUSE_SIGNALS)
        # Set once there is a session, which is made later. Returns whether the state has changed.
        self.set_paused: Callable[[bool], bool] = lambda is_paused: False

    def take(self) -> bool:
        numbers = self._read()
        states = [number == signal.SIGUSR1 for number in PAUSE_SIGNALS if number in numbers]
        # Pending signals have no order. Assume that the one that changes the state came first.
        if states and not self.set_paused(states[0]):
            states.reverse()
        for is_paused in states:
            self.set_paused(is_paused)
        return bool(numbers & self._stop_signals)


class AgentSignals(StopSignals):
    """SIGHUP reloads the settings instead of stopping."""

    def __init__(self) -> None:
        super().__init__([signal.SIGHUP])

    def take_orders(self) -> set[str]:
        return {"reload" if number == signal.SIGHUP else "stop" for number in self._read()}
