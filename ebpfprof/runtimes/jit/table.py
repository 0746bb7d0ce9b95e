"""Which code lay at an address, and when."""

# Compiled with mypyc.

from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.profile.model import Function
from ebpfprof.unwind.sites import Site

MAX_PIECES: Final = 400_000
MAX_KEPT_BYTES = 256 << 20  # of names and tables, which cost a sparse file nothing
MAX_CODE_BYTES: Final = 1 << 30
IN_DOUBT: Final = b"[unknown]"  # the name of a place that was reused at an unknown time

_ADDRESS_LIMIT: Final = 1 << 60
_MAX_REPLACED: Final = 64


class Code:
    """A function, as its compiler has announced it. Without a name it marks a vacated place."""

    def __init__(self, start: int, size: int, name: bytes, born: int = 0) -> None:
        self.start = start
        self.end = start + size
        self.name = name
        self.born = born  # 0 if it is not known
        self.serial = 0
        self.sampled_at = 0
        self.replaced: list[Code] | None = None
        # What a jitdump adds:
        self.position = -1  # of the instructions, in the file
        self.lines = b""
        self.unwinding = b""
        # Made on first need:
        self.function: Function | None = None
        self.sites: dict[int, Site] | None = None

    def kept_bytes(self) -> int:
        return len(self.name) + len(self.lines) + len(self.unwinding)


class CodeTable:
    """New code covers the old. Of the past it keeps what samples yet to come may ask for."""

    def __init__(self) -> None:
        self.now = 0  # no later question is about an earlier time
        self._starts: list[int] = []  # of pieces, which never overlap
        self._ends: list[int] = []
        self._codes: list[Code] = []
        self.serial = 0  # of the newest code
        self._kept_bytes = 0  # or fewer, since some code has been covered

    def find(self, address: int, time: int) -> Code | None:
        """Code that is announced only after it has run counts, if none was there before."""
        index = bisect_right(self._starts, address) - 1
        if index < 0 or address >= self._ends[index]:
            return None
        code = self._codes[index]
        while code.born > time and (earlier := _predecessor(code, address)):
            if not earlier.name and earlier.born <= time:
                break
            code = earlier
        return code if code.name else None

    def between(self, start: int, end: int) -> list[Code]:
        return self._codes[bisect_right(self._ends, start) : bisect_left(self._starts, end)]

    def add(self, code: Code) -> None:
        start, end = code.start, code.end
        if not 0 < start < end <= min(start + MAX_CODE_BYTES, _ADDRESS_LIMIT):
            return
        self.serial = code.serial = self.serial + 1
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        starts, ends, codes = [start], [end], [code]
        if first < last:
            if code.born > self.now:
                code.replaced = self._codes[first : min(last, first + _MAX_REPLACED)]
                for old in code.replaced:
                    if old.born <= self.now:
                        old.replaced = None
            if self._starts[first] < start:
                starts, ends = [self._starts[first], start], [start, end]
                codes.insert(0, self._codes[first])
            if self._ends[last - 1] > end:
                starts.append(end)
                ends.append(self._ends[last - 1])
                codes.append(self._codes[last - 1])
        self._starts[first:last] = starts
        self._ends[first:last] = ends
        self._codes[first:last] = codes
        if len(self._codes) > MAX_PIECES:
            self._drop_the_oldest()
        self._kept_bytes += code.kept_bytes()
        if self._kept_bytes > MAX_KEPT_BYTES:
            while self._recount() > MAX_KEPT_BYTES * 3 // 4:
                self._drop_the_oldest()

    def _recount(self) -> int:
        self._kept_bytes = sum([code.kept_bytes() for code in set(self._codes)])
        return self._kept_bytes

    def _drop_the_oldest(self) -> None:
        """What has been sampled stays the longest."""
        ranks = [(code.sites is not None, code.serial) for code in self._codes]
        lowest = sorted(ranks)[len(ranks) // 4]
        kept = [index for index, rank in enumerate(ranks) if rank > lowest]
        self._starts = [self._starts[index] for index in kept]
        self._ends = [self._ends[index] for index in kept]
        self._codes = [self._codes[index] for index in kept]


def _predecessor(code: Code, address: int) -> Code | None:
    """Where several reach over the address, the latest had covered the others."""
    found: Code | None = None
    for old in code.replaced or []:
        if old.start <= address < old.end and (found is None or old.serial > found.serial):
            found = old
    return found
