"""Recognizes fixed instruction sequences by their bytes, for the descriptors."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable

from ebpfprof.arch.descriptor import FrameLayout, ReadCode

ROOT = FrameLayout(0, 0, (), is_root=True)

_REACH = 32  # the longest pattern


def pattern(expression: bytes) -> re.Pattern[bytes]:
    return re.compile(expression, re.DOTALL)


def word_at(read: ReadCode, address: int, signed: bool = False) -> int:
    """A 32-bit instruction, or 0 outside the file."""
    return int.from_bytes(read(address, 4), "little", signed=signed)


def signed_number(code: bytes) -> int:
    return int.from_bytes(code, "little", signed=True)


def code_before(read: ReadCode, address: int, size: int) -> bytes:
    """The bytes before an address. Fewer at the start of a segment."""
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
    """Byte patterns, each with the frame layout that applies throughout it."""

    def __init__(self, *patterns: tuple[bytes, FrameLayout], address_mask: int = -1) -> None:
        self._patterns = patterns  # compiled on first use, since most CPUs' are never needed
        self._address_mask = address_mask

    def starting_at(self, read: ReadCode, address: int) -> FrameLayout | None:
        code = read(address & self._address_mask, _REACH)
        for expression, layout in self._patterns:
            if re.match(expression, code, re.DOTALL):
                return layout
        return None

    def signal_frame_around(self, read: ReadCode, pc: int) -> FrameLayout | None:
        """A PC just after the pattern also counts: that is the PC during its system call."""
        for expression, layout in self._patterns:
            if layout.is_signal_frame and pc_matcher(expression, self._address_mask)(read, pc):
                return layout
        return None


def pc_matcher(expression: bytes, address_mask: int = -1) -> Callable[[ReadCode, int], bool]:
    """Makes a test of whether a PC is in the pattern, or in its group `here` if it has one."""

    def test(read: ReadCode, pc: int) -> bool:
        before = code_before(read, pc & address_mask, _REACH)
        code = before + read(pc & address_mask, _REACH)
        for match in re.finditer(expression, code, re.DOTALL):
            start, end = match.span("here" if "here" in match.re.groupindex else 0)
            if start <= len(before) <= end:
                return True
        return False

    return test
