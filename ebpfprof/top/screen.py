"""The interactive loop: drawing with curses, keys, and job control.

Textual is not used. Importing it takes 0.2 s of CPU time and 24 MB (curses: 2 ms and 1 MB), and
its asyncio loop and input thread would compete with the loop that drains the sample ring.
"""

import curses
import locale
import os
import select
import signal
import termios
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from ebpfprof.capture.metadata import StopReason
from ebpfprof.session.signals import StopSignals
from ebpfprof.top.command import PtyCommand
from ebpfprof.top.keys import press
from ebpfprof.top.layout import Charset, ScreenLayout, Style, StyledLine, head, width_of
from ebpfprof.top.sampler import IntervalSampler
from ebpfprof.top.state import TopState

_KEYBOARD, _DISPLAY = 0, 1
_FALLBACK_TERMS = ("xterm-256color", "xterm", "vt100")  # for a TERM that terminfo lacks
_ESCAPE_DELAY_MS = 25
_KEYS: dict[int | str, str] = {
    curses.KEY_UP: "up",
    curses.KEY_DOWN: "down",
    curses.KEY_LEFT: "left",
    curses.KEY_RIGHT: "right",
    curses.KEY_PPAGE: "page-up",
    curses.KEY_NPAGE: "page-down",
    curses.KEY_HOME: "home",
    curses.KEY_END: "end",
    curses.KEY_F1: "f1",
    "\t": "tab",
    "\x1b": "escape",
    "\x15": "ctrl-u",
    **dict.fromkeys((curses.KEY_ENTER, "\n", "\r"), "enter"),
    **dict.fromkeys((curses.KEY_BACKSPACE, "\x7f", "\b"), "backspace"),
}
_REDRAW = "\x0c"
_ATTRIBUTES = {  # (attributes without colour, colour, attributes with colour)
    Style.STRONG: (curses.A_BOLD, None, 0),
    Style.FAINT: (curses.A_DIM, None, 0),
    Style.HEADING: (curses.A_UNDERLINE, curses.COLOR_CYAN, curses.A_UNDERLINE),
    Style.SORTED: (curses.A_UNDERLINE | curses.A_BOLD, None, 0),
    Style.SELECTED: (curses.A_REVERSE, None, 0),
    Style.BAR: (0, curses.COLOR_CYAN, 0),
    Style.KERNEL: (0, curses.COLOR_MAGENTA, 0),
    Style.WARNING: (curses.A_BOLD, curses.COLOR_YELLOW, curses.A_BOLD),
    Style.ALERT: (curses.A_BOLD | curses.A_REVERSE, curses.COLOR_RED, curses.A_BOLD),
}


def can_draw_on(fd: int) -> bool:
    for name in (os.environ.get("TERM", ""), *_FALLBACK_TERMS):
        with suppress(curses.error):
            curses.setupterm(name, fd)
            os.environ["TERM"] = name
            return bool(curses.tigetstr("cup"))
    return False


class _CursesScreen:
    """Changes the terminal only between `take` and `release`."""

    def __init__(self) -> None:
        self.charset = Charset(locale.getencoding())
        self.is_taken = False
        self._window: curses.window | None = None
        self._attributes: dict[Style, int] = {}
        self._modes: list[int | list[bytes | int]] = []

    def take(self) -> None:
        """Call this again after the terminal is resized."""
        if not self.is_taken:
            self._modes = termios.tcgetattr(_KEYBOARD)
            self.is_taken = True
            self._window = self._window or self._open()
            curses.reset_prog_mode()
        assert self._window is not None
        self._window.keypad(True)  # curses does not restore this
        columns, lines = os.get_terminal_size(_DISPLAY)
        curses.resize_term(lines or 24, columns or 80)
        self._window.clear()

    def release(self) -> None:
        if self.is_taken:
            self.is_taken = False
            with suppress(curses.error, termios.error):  # the terminal may be gone
                curses.endwin()
                termios.tcsetattr(_KEYBOARD, termios.TCSADRAIN, self._modes)

    def size(self) -> tuple[int, int]:
        assert self._window is not None
        return self._window.getmaxyx()[::-1]

    def typed(self) -> Iterator[str]:
        while self._window:
            try:
                key = self._window.get_wch()
            except (curses.error, ValueError):
                return
            if key == _REDRAW:
                self._window.clear()
            elif key in _KEYS or isinstance(key, str):
                yield _KEYS.get(key, str(key))

    def paint(self, lines: list[StyledLine]) -> None:
        assert self._window is not None
        self._window.erase()
        width, _ = self.size()
        for y, line in enumerate(lines):
            x = 0
            for text, style in line:
                with suppress(curses.error):  # raised after writing the last cell
                    self._window.addstr(y, x, head(text, width - x), self._attributes.get(style, 0))
                x += width_of(text)
        with suppress(curses.error):
            self._window.refresh()

    def _open(self) -> curses.window:
        window = curses.initscr()
        curses.noecho()
        curses.cbreak()
        curses.set_escdelay(_ESCAPE_DELAY_MS)
        window.nodelay(True)
        with suppress(curses.error):
            curses.curs_set(0)
        modes = termios.tcgetattr(_KEYBOARD)
        modes[0] &= ~termios.IXON  # a stray Ctrl-S would block us, and lose samples
        termios.tcsetattr(_KEYBOARD, termios.TCSANOW, modes)
        curses.def_prog_mode()
        self._attributes = {style: plain for style, (plain, _, _) in _ATTRIBUTES.items()}
        if not os.environ.get("NO_COLOR") and curses.has_colors():
            with suppress(curses.error):
                self._add_colours()
        return window

    def _add_colours(self) -> None:
        curses.start_color()
        curses.use_default_colors()
        for pair, (style, (_, colour, attributes)) in enumerate(_ATTRIBUTES.items(), 1):
            if colour is not None:
                curses.init_pair(pair, colour, -1)
                self._attributes[style] = curses.color_pair(pair) | attributes


class _TerminalSignals(ExitStack):
    """Job control signals as a descriptor. Our handlers keep curses from installing its own."""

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
        """Returns after SIGCONT."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        self._catch(signal.SIGTSTP)

    def _catch(self, number: int) -> "signal._HANDLER":
        before = signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)  # calls through ctypes are not retried on EINTR
        return before


def run_screen(
    state: TopState,
    sampler: IntervalSampler,
    stop_signals: StopSignals,
    command: PtyCommand | None,
    has_deadline: bool,
) -> None:
    """Without a deadline, the screen stays up after the target exits, until the user quits."""
    screen = _CursesScreen()
    with _TerminalSignals() as signals, ExitStack() as cleanup:
        cleanup.callback(screen.release)
        drawn: object = None
        while not (state.wants_to_quit or (has_deadline and sampler.stopped_by)):
            if sampler.stopped_by and not state.stop_message:
                state.mark_stopped(_stop_message(sampler, command))
            if not screen.is_taken and _is_in_foreground():
                screen.take()
                drawn = None
            if screen.is_taken and drawn != (latest := (sampler.intervals, state.stop_message)):
                screen.paint(ScreenLayout(state, screen.charset, *screen.size()).lines())
                drawn = latest
            output = command.fds() if command else []
            ready = sampler.wait(
                [stop_signals.fd, signals.fd, *output, *[_KEYBOARD] * screen.is_taken]
            )
            if stop_signals.fd in ready and stop_signals.take():
                return
            if command and not ready.isdisjoint(output):
                command.read()
            if _KEYBOARD in ready:
                if _has_hung_up():
                    state.wants_to_quit = True
                    return
                for key in screen.typed():
                    press(state, key)
                drawn = None
            if signals.fd in ready:
                _handle_signals(signals, screen, state)
                drawn = None


def _handle_signals(signals: _TerminalSignals, screen: _CursesScreen, state: TopState) -> None:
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
        return os.tcgetpgrp(_KEYBOARD) == os.getpgrp()
    return not _has_hung_up()


def _has_hung_up() -> bool:
    poller = select.poll()
    poller.register(_KEYBOARD, 0)
    return bool(poller.poll(0))


def _stop_message(sampler: IntervalSampler, launched: PtyCommand | None) -> str:
    if sampler.stopped_by is not StopReason.TARGET_EXITED:
        return f"Sampling has failed: {sampler.failure}."
    if launched:
        return f"The command exited with status {launched.command.shell_status()}."
    return "The target has exited."
