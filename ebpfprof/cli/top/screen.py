"""The terminal, through curses: lines go out, and keys come in."""

import curses
import locale
import os
import termios
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.cli.terminal import has_colour
from ebpfprof.cli.top.cells import Alphabet, Line, Style, head, width_of

KEYBOARD, DISPLAY = 0, 1

_STAND_INS = ("xterm-256color", "xterm", "vt100")  # for a TERM that this host has not heard of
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
_LOOKS = {  # attributes without colour; a colour, and the attributes that go with it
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
    for name in (os.environ.get("TERM", ""), *_STAND_INS):
        with suppress(curses.error):
            curses.setupterm(name, fd)
            os.environ["TERM"] = name
            return bool(curses.tigetstr("cup"))
    return False


class Screen:
    """It touches the terminal only between `take` and `release`."""

    def __init__(self) -> None:
        self.alphabet = Alphabet(locale.getencoding())
        self.is_taken = False
        self._window: curses.window | None = None
        self._attributes: dict[Style, int] = {}
        self._modes: list[int | list[bytes | int]] = []

    def take(self) -> None:
        """Also after a change of size."""
        if not self.is_taken:
            self._modes = termios.tcgetattr(KEYBOARD)
            self.is_taken = True
            self._window = self._window or self._open()
            curses.reset_prog_mode()
        assert self._window is not None
        self._window.keypad(True)  # curses does not put this back by itself
        columns, lines = os.get_terminal_size(DISPLAY)
        curses.resize_term(lines or 24, columns or 80)
        self._window.clear()

    def release(self) -> None:
        if self.is_taken:
            self.is_taken = False
            with suppress(curses.error, termios.error):  # the terminal may be gone
                curses.endwin()
                termios.tcsetattr(KEYBOARD, termios.TCSADRAIN, self._modes)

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

    def paint(self, lines: list[Line]) -> None:
        """curses sends only what has changed."""
        assert self._window is not None
        self._window.erase()
        width, _ = self.size()
        for y, line in enumerate(lines):
            x = 0
            for text, style in line:
                with suppress(curses.error):  # it complains of the last cell, having filled it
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
        modes = termios.tcgetattr(KEYBOARD)
        modes[0] &= ~termios.IXON  # a stray Ctrl-S would block us, and lose samples
        termios.tcsetattr(KEYBOARD, termios.TCSANOW, modes)
        curses.def_prog_mode()
        self._attributes = {style: plain for style, (plain, _, _) in _LOOKS.items()}
        if has_colour(DISPLAY) and curses.has_colors():
            with suppress(curses.error):
                self._add_colours()
        return window

    def _add_colours(self) -> None:
        curses.start_color()
        curses.use_default_colors()
        for pair, (style, (_, colour, attributes)) in enumerate(_LOOKS.items(), 1):
            if colour is not None:
                curses.init_pair(pair, colour, -1)
                self._attributes[style] = curses.color_pair(pair) | attributes
