"""All that we say goes to standard error; standard output is the launched command's."""

import os
import sys
from contextlib import suppress

from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.output import StandardOutput
from ebpfprof.text import printable

_STDOUT = 1
_STDERR = 2
_ERASE_LINE = "\x1b[K"
_MAKE_ROOM = "\x1bD\x1b[A"  # down, which scrolls if need be, and up again
_SCROLL_ALL_ROWS = "\x1b[r"
_TROUBLE = ("ebpfprof: ", "Warning: ")

_is_quiet = False


def set_quiet(is_quiet: bool) -> None:
    global _is_quiet  # noqa: PLW0603 - there is one standard error
    _is_quiet = is_quiet


def is_quiet() -> bool:
    return _is_quiet


def log(*lines: str) -> None:
    """Under --quiet, only lines that begin as errors and warnings do."""
    warn(*(line for line in lines if not is_quiet() or line.startswith(_TROUBLE)))


def warn(*lines: str) -> None:
    """Even under --quiet."""
    _write(_as_text(lines))


def has_colour(fd: int = _STDOUT) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(*lines: str) -> None:
    """For a command whose result is text, and which launches nothing."""
    if _is_quiet and StandardOutput.is_taken:  # the text would land on standard error
        return
    try:
        _send(_as_text(lines), _STDOUT)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise ProfilerError(f"cannot write the result: {reason_of(error)}") from None


def _as_text(lines: tuple[str, ...]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def _write(text: str) -> None:
    # A terminal or a pipe that has gone away must not cost the profile.
    with suppress(OSError):
        _send(text, _STDERR)


def _send(text: str, fd: int) -> None:
    with open(fd, "wb", closefd=False) as stream:
        stream.write(text.encode(sys.getfilesystemencoding(), "backslashreplace"))


def _screen() -> os.terminal_size | None:
    """None unless we are in the foreground of a terminal that can redraw a line."""
    try:
        columns, rows = os.get_terminal_size(_STDERR)
    except OSError:
        return None
    with suppress(OSError):  # raised for a terminal that is not the controlling one
        if os.tcgetpgrp(_STDERR) != os.getpgrp():
            return None
    is_dumb = os.environ.get("TERM") == "dumb"
    return None if is_dumb or is_quiet() else os.terminal_size((columns or 80, rows or 24))


class LiveLine:
    """Redraws the cursor's line."""

    def __init__(self) -> None:
        self._is_shown = False

    def show(self, text: str) -> None:
        if screen := _screen():
            self._is_shown = True
            _write(f"\r{text[: screen.columns - 1]}{_ERASE_LINE}")

    def clear(self) -> None:
        if self._is_shown:
            _write(f"\r{_ERASE_LINE}")


class BottomLine:
    """Takes the last row out of scrolling, so that a command's output and prompts stay whole."""

    def __init__(self) -> None:
        self._row = 0

    def show(self, text: str) -> None:
        screen = _screen()
        if screen is None or screen.lines < 2:
            return
        if screen.lines != self._row:
            self._row = screen.lines
            _write(_MAKE_ROOM + _keeping_cursor(f"\x1b[1;{self._row - 1}r"))
        _write(_keeping_cursor(f"\x1b[{self._row};1H{text[: screen.columns - 1]}{_ERASE_LINE}"))

    def clear(self) -> None:
        if self._row:
            _write(_keeping_cursor(f"{_SCROLL_ALL_ROWS}\x1b[{self._row};1H{_ERASE_LINE}"))


def _keeping_cursor(sequence: str) -> str:
    return f"\x1b7{sequence}\x1b8"


say = log  # FORWARD  # noqa  # fmt: skip
