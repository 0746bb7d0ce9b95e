"""The names of the running kernel's code."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise

from ebpfprof.binary.elf import build_id_in
from ebpfprof.capture.kernel import bpf
from ebpfprof.capture.kernel.asking import symbols_at
from ebpfprof.capture.loaders import LoaderError

END_MARK = b" A end\n"  # a line of our own making, where a program ends

_BLOCK_BYTES = 32 << 10
_MAX_PASSING = 1 << 16
_LABEL = re.compile(rb" [.$]")
_TEXT_START = b" _stext\n"
_CONTESTED = b"bpf_prog"


class KernelCode:
    """/proc/kallsyms tells what is there at the end. BPF programs come and go before that."""

    def __init__(self) -> None:
        # With the time of the latest news of each, and whether that was of its going.
        self._passing: dict[tuple[int, int, bytes], tuple[int, bool]] = {}
        self._kept: list[int] = []

    def keep_loaded(self, program: int) -> None:
        """Takes over one of our own. Once closed, its name lingers, but nothing tells its end."""
        self._kept.append(program)

    def close(self) -> None:
        while self._kept:
            os.close(self._kept.pop())

    def add(self, start: int, size: int, name: bytes, time: int = 0, is_gone: bool = False) -> None:
        """Code that was loaded or unloaded during the recording."""
        if len(self._passing) < _MAX_PASSING:
            code = (start, start + size, name)
            self._passing[code] = max((time, is_gone), self._passing.get(code, (0, False)))

    def forget_the_gone(self) -> list[tuple[int, int]]:
        """Returns where they were."""
        gone = [code for code, (_, is_gone) in self._passing.items() if is_gone]
        for code in gone:
            del self._passing[code]
        return [(start, end) for start, end, _ in gone]

    def forget_passing(self) -> None:
        self._passing.clear()

    def symbols_for(self, addresses: list[int]) -> Iterable[list[bytes]]:
        """Those of `symbols` that matter to these addresses, and perhaps all the others."""
        start = next((line for lines in self.symbols() for line in lines if _is_start(line)), b"")
        digits = start.find(b" ")
        if start and int(start[:digits], 16):  # or else we may not know them
            with suppress(LoaderError, OSError):
                lines = [
                    b"%0*x%s" % (digits, address, b" t %s\n" % name if name else END_MARK)
                    for address, name in symbols_at(self._outside_the_passing(addresses))
                ]
                if not any(map(_LABEL.search, lines)):
                    return [[start, *lines, *self.passing_lines(digits)]]
        return self.symbols()

    def symbols(self) -> Iterator[list[bytes]]:
        first = last = b""
        with suppress(OSError), open("/proc/kallsyms", "rb", _BLOCK_BYTES) as file:
            while lines := file.readlines(_BLOCK_BYTES):
                first = first or lines[-1].partition(b" ")[0]
                if lines[-1].endswith(b"]\n"):  # modules come last, and riscv64's keep their labels
                    lines = [line for line in lines if not _LABEL.search(line)]
                if lines := _without_aliases(last, lines, len(first)):
                    last = lines[-1]
                    yield lines
        if not first.strip(b"0"):  # the addresses are hidden from us
            return
        # Code with no symbol, such as a seccomp filter, lies among the programs.
        ends = {end for p in chain(self._kept, bpf.loaded_programs()) for end in bpf.code_ends(p)}
        lines = [b"%0*x%s" % (len(first), end, END_MARK) for end in ends]
        if lines := lines + self.passing_lines(len(first)):
            yield lines

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        starts: dict[bytes, list[int]] = {}
        for lines in self.symbols():
            for start, _, name, *_ in map(bytes.split, lines):
                if name in names and int(start, 16):
                    starts.setdefault(name, []).append(int(start, 16))
        return starts

    def build_id(self) -> str:
        with suppress(OSError), open("/sys/kernel/notes", "rb") as file:
            return build_id_in(file.read())
        return ""

    def _outside_the_passing(self, addresses: list[int]) -> list[int]:
        """The kernel knows only what is there now."""
        ordered = sorted(set(addresses))
        for start, end in self.passing_ranges():
            del ordered[bisect_left(ordered, start) : bisect_left(ordered, end)]
        return ordered

    def passing_ranges(self) -> list[tuple[int, int]]:
        return [(start, end) for start, end, _ in self._passing]

    def passing_lines(self, digits: int) -> list[bytes]:
        # At one address, the line that sorts last prevails: "w" over "t", and that over "A".
        lines = {b"%0*x%s" % (digits, end, END_MARK) for _, end, _ in self._passing}
        return [*lines, *{b"%0*x w %s\t[bpf]\n" % (digits, *each) for each in self.passing_names()}]

    def passing_names(self) -> Iterator[tuple[int, bytes]]:
        """Where several programs have had an address in turn, none lends its name."""
        ranges = sorted(self._passing)
        reach = 0
        for index, (start, end, name) in enumerate(ranges):
            overlaps = start < reach or (index + 1 < len(ranges) and ranges[index + 1][0] < end)
            yield start, _CONTESTED if overlaps else name
            reach = max(reach, end)


def _is_start(line: bytes) -> bool:
    return line.endswith(_TEXT_START)


def _without_aliases(previous: bytes, lines: list[bytes], digits: int) -> list[bytes]:
    """At one address the kernel lists first the name that it goes by."""
    pairs = pairwise([previous, *lines])
    return [line for before, line in pairs if line[:digits] != before[:digits] or _is_start(line)]
