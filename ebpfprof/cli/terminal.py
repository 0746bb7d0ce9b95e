"""All that we say goes to standard error; standard output is the launched command's."""

import os
import sys
from contextlib import suppress

from ebpfprof.text import printable

_STDERR = 2
_CLEAR_LINE = "\r\x1b[K"


def say(*lines: str) -> None:
    _write("".join(f"{printable(line)}\n" for line in lines))


def _write(text: str) -> None:
    # A terminal or a pipe that has gone away must not cost the profile.
    with suppress(OSError):
        os.write(_STDERR, text.encode(sys.getfilesystemencoding(), "backslashreplace"))


def columns() -> int | None:
    """None unless we are in the foreground of a terminal that can redraw a line."""
    try:
        width = os.get_terminal_size(_STDERR).columns
    except OSError:
        return None
    with suppress(OSError):  # raised for a terminal that is not the controlling one
        if os.tcgetpgrp(_STDERR) != os.getpgrp():
            return None
    return None if os.environ.get("TERM") == "dumb" else width or 80


class LiveLine:
    def __init__(self) -> None:
        self._text = ""

    def show(self, text: str) -> None:
        if (width := columns()) and text != self._text:
            self._text = text
            # Back at the margin, a launched command's output overwrites the line.
            _write(f"{_CLEAR_LINE}{text[: width - 1]}\r")

    def clear(self) -> None:
        if self._text:
            _write(_CLEAR_LINE)
