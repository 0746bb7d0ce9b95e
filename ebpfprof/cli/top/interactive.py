"""The loop on a terminal: keys, job control, and a picture after each change."""

import os
import select
import signal
from contextlib import ExitStack, suppress

from ebpfprof.capture.metadata import StopReason
from ebpfprof.cli.top.feed import Feed
from ebpfprof.cli.top.keys import press
from ebpfprof.cli.top.launched import Launched
from ebpfprof.cli.top.layout import Layout
from ebpfprof.cli.top.screen import KEYBOARD, Screen
from ebpfprof.cli.top.state import State
from ebpfprof.session.signals import StopSignals


class _TerminalSignals(ExitStack):
    """As a descriptor to poll. That they have handlers also keeps curses from adding its own."""

    def __init__(self) -> None:
        super().__init__()
        self.fd, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for fd in (self.fd, sink):
            self.callback(os.close, fd)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sink, warn_on_full_buffer=False))
        for number in (signal.SIGWINCH, signal.SIGCONT, signal.SIGTSTP, signal.SIGQUIT):
            if signal.getsignal(number) is not signal.SIG_IGN:
                self.callback(signal.signal, number, self._catch(number))

    def take(self) -> set[int]:
        return set(os.read(self.fd, 4096))

    def suspend(self) -> None:
        """Returns once we are continued."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        self._catch(signal.SIGTSTP)

    def _catch(self, number: int) -> "signal._HANDLER":
        before = signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)  # calls through ctypes would not be tried again
        return before


def watch(
    state: State, feed: Feed, stops: StopSignals, launched: Launched | None, has_deadline: bool
) -> None:
    """Without a deadline, the figures stay up after the target's end, to be studied and saved."""
    screen = Screen()
    with _TerminalSignals() as signals, ExitStack() as cleanup:
        cleanup.callback(screen.release)
        drawn: object = None
        while not (state.wants_to_quit or (has_deadline and feed.stopped_by)):
            if feed.stopped_by and not state.ending:
                state.end(_ending(feed, launched))
            if not screen.is_taken and _is_in_foreground():
                screen.take()
                drawn = None
            if screen.is_taken and drawn != (news := (feed.windows, state.ending)):
                screen.paint(Layout(state, screen.alphabet, *screen.size()).lines())
                drawn = news
            output = launched.fds() if launched else []
            ready = feed.wait([stops.fd, signals.fd, *output, *[KEYBOARD] * screen.is_taken])
            if stops.fd in ready and stops.take():
                return
            if launched and not ready.isdisjoint(output):
                launched.read()
            if KEYBOARD in ready:
                if _has_hung_up():
                    state.wants_to_quit = True
                    return
                for key in screen.typed():
                    press(state, key)
                drawn = None
            if signals.fd in ready:
                _heed(signals, screen, state)
                drawn = None


def _heed(signals: _TerminalSignals, screen: Screen, state: State) -> None:
    taken = signals.take()
    if signal.SIGQUIT in taken:
        state.wants_to_quit = True
    elif signal.SIGTSTP in taken:
        screen.release()
        signals.suspend()
    elif screen.is_taken and _is_in_foreground():
        screen.take()


def _is_in_foreground() -> bool:
    with suppress(OSError):  # raised for a terminal that is not the controlling one
        return os.tcgetpgrp(KEYBOARD) == os.getpgrp()
    return not _has_hung_up()


def _has_hung_up() -> bool:
    poller = select.poll()
    poller.register(KEYBOARD, 0)
    return bool(poller.poll(0))


def _ending(feed: Feed, launched: Launched | None) -> str:
    if feed.stopped_by is not StopReason.TARGET_EXITED:
        return f"Sampling has failed: {feed.failure}."
    return f"It exited with status {launched.status()}." if launched else "The target is gone."
