"""Requests to stop or to pause, as a descriptor to poll.

The signals stay blocked, so none can cut a walk or a write in half.
"""

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from struct import Struct
from typing import NamedTuple

from ebpfprof.capture import signal_mask
from ebpfprof.errors import ProfilerError

PAUSE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
STOP_REQUEST = signal.SIGRTMAX - 1  # from the relay's thread, once that reads the stop signals

_SIGNAL_INFO = Struct("=I8xI112x")  # struct signalfd_siginfo: number, sender


class Received(NamedTuple):
    number: int
    sender: int  # 0 for the kernel


def signal_fd(numbers: Iterable[int], to_change: int = -1) -> int:
    from ebpfprof.syscalls import libc  # noqa: PLC0415 - not for --help

    mask = sum(1 << n - 1 for n in set(numbers)).to_bytes(128, "little")
    fd: int = libc.signalfd(to_change, mask, os.O_CLOEXEC | os.O_NONBLOCK)
    return fd


def read_signals(fd: int) -> list[Received]:
    try:
        pending = os.read(fd, 64 * _SIGNAL_INFO.size)
    except BlockingIOError:
        return []
    return [Received(*fields) for fields in _SIGNAL_INFO.iter_unpack(pending)]


def hold_pause_signals() -> None:
    """One that comes while we start has to wait, and not kill us."""
    signal_mask.block(PAUSE_SIGNALS)


class StopSignals:
    def __init__(self, own_numbers: Sequence[int] = ()) -> None:
        """`own_numbers` mean something else to us, and are never passed on to a command."""
        self.own_numbers = own_numbers
        self._numbers: set[int] = {signal.SIGINT, signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
            self._numbers.add(signal.SIGHUP)
        self._numbers -= set(own_numbers)
        self._relayed: set[int] = set()
        self._is_request_coming = False
        signal_mask.block([*self._numbers, *own_numbers])
        self.fd = signal_fd([*self._numbers, *own_numbers])

    def refuse_if_pending(self) -> None:
        """For the time before recording, when there is nothing to save."""
        for number in signal.sigpending() & self._numbers:
            error = ProfilerError(
                f"stopped by {signal.Signals(number).name} before recording began"
            )
            error.exit_status = 128 + number
            raise error

    def leave_to_relay(self) -> Callable[[int], list[Received]]:
        """A signal can be read only once. The relay is to read its descriptor with the result."""
        self._relayed, self._numbers = self._numbers, {STOP_REQUEST}
        signal_fd([STOP_REQUEST, *self.own_numbers], self.fd)

        def read_and_request_stop(fd: int) -> list[Received]:
            self._is_request_coming = bool(signal.sigpending() & self._relayed)
            received = read_signals(fd)
            if any(each.number in self._relayed for each in received):
                os.kill(os.getpid(), STOP_REQUEST)
            self._is_request_coming = False
            return received

        return read_and_request_stop

    def take(self) -> bool:
        return bool(self._read())

    def _read(self) -> set[int]:
        """A command can die of Ctrl-C before the relay has told us of it."""
        is_coming = bool(signal.sigpending() & self._relayed) or self._is_request_coming
        return {each.number for each in read_signals(self.fd)} | {*[STOP_REQUEST] * is_coming}


class RecordingSignals(StopSignals):
    """SIGUSR1 pauses, and SIGUSR2 resumes. Neither is passed on."""

    def __init__(self) -> None:
        super().__init__(PAUSE_SIGNALS)
        self.set_paused: Callable[[bool], bool] = lambda is_paused: False

    def take(self) -> bool:
        numbers = self._read()
        orders = [number == signal.SIGUSR1 for number in PAUSE_SIGNALS if number in numbers]
        # Pending signals have no order. Of two, the one that changes something was surely first.
        if orders and not self.set_paused(orders[0]):
            orders.reverse()
        for is_paused in orders:
            self.set_paused(is_paused)
        return bool(numbers & self._numbers)


class AgentSignals(StopSignals):
    """To an agent, SIGHUP means to reload."""

    def __init__(self) -> None:
        super().__init__([signal.SIGHUP])

    def take_orders(self) -> set[str]:
        return {"reload" if number == signal.SIGHUP else "stop" for number in self._read()}
