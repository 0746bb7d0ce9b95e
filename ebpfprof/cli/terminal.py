"""Prints messages and progress to standard error, and results to standard output."""

import os
import sys
from contextlib import suppress

from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.output import StandardOutput
from ebpfprof.text import printable

_STDOUT = 1
_STDERR = 2
_ERASE_LINE = "\x1b[K"
_MAKE_ROOM = "\x1bD\x1b[A"  # down, which may scroll, and up again
_SCROLL_ALL_ROWS = "\x1b[r"
_ALWAYS_PRINTED = ("ebpfprof: ", "Warning: ")  # how errors and warnings begin

_is_quiet = False


def set_quiet(is_quiet: bool) -> None:
    global _is_quiet  # noqa: PLW0603 - there is one standard error
    _is_quiet = is_quiet


def is_quiet() -> bool:
    return _is_quiet


def log(*lines: str) -> None:
    """Prints to standard error. Under --quiet, it prints only errors and warnings."""
    warn(*(line for line in lines if not _is_quiet or line.startswith(_ALWAYS_PRINTED)))


def warn(*lines: str) -> None:
    """Prints to standard error, even under --quiet."""
    _write(_as_text(lines))


def show(*lines: str) -> None:
    """Prints to standard output."""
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
    # The profile must still be written if the terminal or pipe has closed.
    with suppress(OSError):
        _send(text, _STDERR)


def _send(text: str, fd: int) -> None:
    with open(fd, "wb", closefd=False) as stream:
        stream.write(text.encode(sys.getfilesystemencoding(), "backslashreplace"))


def can_show_progress() -> bool:
    return os.isatty(_STDERR) and not is_quiet()


def _redrawable_size() -> os.terminal_size | None:
    """The terminal size, or None unless we are in the foreground and can redraw a line."""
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
    """Shows progress by redrawing the cursor's line."""

    def __init__(self) -> None:
        self._is_shown = False

    def show(self, text: str) -> None:
        if screen := _redrawable_size():
            self._is_shown = True
            _write(f"\r{text[: screen.columns - 1]}{_ERASE_LINE}")

    def clear(self) -> None:
        if self._is_shown:
            _write(f"\r{_ERASE_LINE}")


class BottomLine:
    """Shows progress in the last row, outside the scroll region that a launched command uses."""

    def __init__(self) -> None:
        self._row = 0

    def show(self, text: str) -> None:
        screen = _redrawable_size()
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
