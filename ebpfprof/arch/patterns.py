"""Recognizes fixed instruction sequences by their bytes, for the descriptors."""

from __future__ import annotations

import re
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebpfprof.arch.descriptor import FrameLayout, ReadCode

_REACH = 32  # the longest pattern
_LOOK_BEHIND = 8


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


class CodePatterns:
    """Code that unwind tables omit or describe wrongly. Each pattern is compiled on first use.

    A trampoline comes with the frame layout that applies throughout it.
    """

    def __init__(
        self, *trampolines: tuple[bytes, FrameLayout], clone: bytes, address_mask: int = -1
    ) -> None:
        self._trampolines = trampolines
        self._clone = clone
        self._address_mask = address_mask

    def trampoline(self, read: ReadCode, address: int) -> FrameLayout | None:
        """The frame at a return address in a signal trampoline or a thread's root."""
        before = code_before(read, address & self._address_mask, _LOOK_BEHIND)
        code = before + read(address & self._address_mask, _REACH)
        for expression, layout in self._trampolines:
            if pattern(expression).match(code, len(before)):
                return layout
        return None

    def in_sigreturn(self, read: ReadCode, pc: int) -> FrameLayout | None:
        """The frame at an interrupted PC in a signal trampoline, or in its final system call."""
        for expression, layout in self._trampolines:
            if layout.is_signal_frame and self._is_within(expression, read, pc):
                return layout
        return None

    def after_clone(self, read: ReadCode, pc: int) -> bool:
        """Whether a PC lies between the clone system call and the test of its result."""
        code = read((pc & self._address_mask) - _REACH, 2 * _REACH)
        if len(code) == 2 * _REACH and not self._clone_pattern.search(code):
            return False  # the usual answer, from one read
        return self._is_within(self._clone, read, pc)

    @cached_property
    def _clone_pattern(self) -> re.Pattern[bytes]:
        return pattern(self._clone)

    def _is_within(self, expression: bytes, read: ReadCode, pc: int) -> bool:
        """Whether a PC is in the pattern, or in its group `here` if it has one, or just after."""
        before = code_before(read, pc & self._address_mask, _REACH)
        code = before + read(pc & self._address_mask, _REACH)
        for match in re.finditer(expression, code, re.DOTALL):
            start, end = match.span("here" if "here" in match.re.groupindex else 0)
            if start <= len(before) <= end:
                return True
        return False
