"""Requests to stop or to pause, as a descriptor to poll.

The signals stay blocked, so none can cut a walk or a write in half.
"""

import os
import signal
from collections.abc import Callable, Sequence
from struct import Struct

from ebpfprof.errors import ProfilerError

PAUSE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_SIGNAL_INFO = Struct("=I4xi116x")  # struct signalfd_siginfo: number, code
_SENT_BY_KERNEL = 0x80


def hold_pause_signals() -> None:
    """One that comes while we start has to wait, and not kill us."""
    signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)


class StopSignals:
    def __init__(self, always_heeds_hangup: bool = False, others: Sequence[int] = ()) -> None:
        from ebpfprof.syscalls import libc  # noqa: PLC0415 - not for --help

        numbers = [signal.SIGINT, signal.SIGTERM]
        if (
            always_heeds_hangup or signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
        ):  # as under nohup
            numbers.append(signal.SIGHUP)
        self._numbers = set(numbers)
        self._to_pass_on: list[int] = []
        signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, *others])
        mask = sum(1 << n - 1 for n in (*numbers, *others)).to_bytes(128, "little")
        self.fd: int = libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK)

    def refuse_if_pending(self) -> None:
        """For the time before recording, when there is nothing to save."""
        for number in signal.sigpending() & self._numbers:
            error = ProfilerError(
                f"stopped by {signal.Signals(number).name} before recording began"
            )
            error.exit_status = 128 + number
            raise error

    def take(self) -> bool:
        return bool(self._read())

    def _read(self) -> set[int]:
        try:
            pending = list(_SIGNAL_INFO.iter_unpack(os.read(self.fd, 8 * _SIGNAL_INFO.size)))
        except BlockingIOError:
            return set()
        for number, code in pending:
            # The terminal sends Ctrl-C to a launched command itself.
            is_from_terminal = number == signal.SIGINT and code == _SENT_BY_KERNEL
            if number in self._numbers and not is_from_terminal:
                self._to_pass_on.append(number)
        return {number for number, _ in pending}

    def pass_on(self, pid: int) -> None:
        self.take()
        while self._to_pass_on:
            os.kill(pid, self._to_pass_on.pop(0))


class RecordingSignals(StopSignals):
    """SIGUSR1 pauses, and SIGUSR2 resumes. Neither is passed on."""

    def __init__(self) -> None:
        super().__init__(others=PAUSE_SIGNALS)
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
        super().__init__(always_heeds_hangup=True)

    def take_orders(self) -> set[str]:
        return {"reload" if number == signal.SIGHUP else "stop" for number in self._read()}

    def pass_on(self, pid: int) -> None:
        self.take()
        self._to_pass_on = [number for number in self._to_pass_on if number != signal.SIGHUP]
        super().pass_on(pid)
