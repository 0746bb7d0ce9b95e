"""Recognising fixed runs of instructions by their bytes, for the descriptors."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable

from ebpfprof.arch.descriptor import FrameLayout, ReadCode

ROOT = FrameLayout(0, 0, (), is_root=True)

_REACH = 32  # the longest idiom


def pattern(expression: bytes) -> re.Pattern[bytes]:
    return re.compile(expression, re.DOTALL)


def word_at(read: ReadCode, address: int, signed: bool = False) -> int:
    """A 32-bit instruction; 0, which is none, outside the file."""
    return int.from_bytes(read(address, 4), "little", signed=signed)


def code_before(read: ReadCode, address: int, size: int) -> bytes:
    """Less of it at the start of a segment."""
    code = read(address - size, size)
    if len(code) < size:
        size = bisect_left(range(1, size), True, key=lambda n: len(read(address - n, n)) < n)
        code = read(address - size, size)
    return code


def signal_frame(
    sp: int, pc: int, offset: int, order: Iterable[int], word_size: int
) -> FrameLayout:
    """The kernel has saved the registers in `order`, from `offset` bytes above SP."""
    saved = tuple((number, word_size * slot) for slot, number in enumerate(order) if number >= 0)
    return FrameLayout(sp, offset, saved, is_signal_frame=True, return_register=pc)


class FramePatterns:
    """Patterns, each with the frame that holds throughout it."""

    def __init__(self, *idioms: tuple[bytes, FrameLayout], address_mask: int = -1) -> None:
        self._idioms = idioms  # `re` compiles them on first use: most CPUs never need theirs
        self._address_mask = address_mask

    def starting_at(self, read: ReadCode, address: int) -> FrameLayout | None:
        code = read(address & self._address_mask, _REACH)
        for expression, layout in self._idioms:
            if re.match(expression, code, re.DOTALL):
                return layout
        return None

    def signal_frame_around(self, read: ReadCode, pc: int) -> FrameLayout | None:
        """A PC right behind the idiom counts too: that is the PC during its system call."""
        for expression, layout in self._idioms:
            if layout.is_signal_frame and pc_matcher(expression, self._address_mask)(read, pc):
                return layout
        return None


def pc_matcher(expression: bytes, address_mask: int = -1) -> Callable[[ReadCode, int], bool]:
    """Tests whether a PC lies in the pattern's group `here`, or else anywhere in the pattern."""

    def test(read: ReadCode, pc: int) -> bool:
        before = code_before(read, pc & address_mask, _REACH)
        code = before + read(pc & address_mask, _REACH)
        for match in re.finditer(expression, code, re.DOTALL):
            start, end = match.span("here" if "here" in match.re.groupindex else 0)
            if start <= len(before) <= end:
                return True
        return False

    return test


Idioms = FramePatterns  # FORWARD  # noqa  # fmt: skip
holds = pc_matcher  # FORWARD  # noqa  # fmt: skip
