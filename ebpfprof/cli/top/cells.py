"""Styled text, measured in the cells of a terminal."""

import codecs
import unicodedata
from enum import Enum, auto
from typing import NamedTuple

from ebpfprof.text import printable


class Style(Enum):
    PLAIN = auto()
    STRONG = auto()
    FAINT = auto()
    HEADING = auto()
    SORTED = auto()
    SELECTED = auto()
    BAR = auto()
    KERNEL = auto()
    WARNING = auto()
    ALERT = auto()


class Span(NamedTuple):
    text: str
    style: Style = Style.PLAIN


Line = list[Span]


class Alphabet:
    """What a terminal can show. All else is escaped."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        is_unicode = codecs.lookup(encoding).name == "utf-8"
        self.full, self.light, self.down, self.up, self.more = "█░▼▲…" if is_unicode else "#-v^~"

    def text(self, raw: str) -> str:
        return printable(raw).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def cut(self, text: str, width: int) -> str:
        """Takes what `text` has returned."""
        if width_of(text[: 4 * width + 1]) <= width and len(text) <= 4 * width:
            return text
        return head(text, width - 1) + self.more if width > 0 else ""


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_cells, text))


def head(text: str, width: int) -> str:
    """As much as fits. A flood of combining marks is cut too."""
    text = text[: 4 * max(width, 0)]
    if text.isascii():
        return text[:width]
    for index, character in enumerate(text):
        width -= _cells(character)
        if width < 0:
            return text[:index]
    return text


def padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me") or "\u1160" <= character <= "\u11ff":
        return 0  # marks, and the vowels and finals that join a Hangul syllable
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
