"""Finds the JIT code that was at an address at a given time."""

# Compiled with mypyc.

from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.events import MAX_TIME_NS
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.profile.model import Function
from ebpfprof.unwind.sites import Site

MAX_RANGES: Final = 400_000
MAX_KEPT_BYTES: Final = 256 << 20  # of names and tables; a sparse file can have any amount
_MAX_CODE_BYTES: Final = 1 << 30
AMBIGUOUS: Final = b"[unknown]"  # the name of a range that was reused at an unknown time

_ADDRESS_LIMIT: Final = 1 << 60
_MAX_REPLACED: Final = 64
_MAX_FOUND: Final = 1 << 16


class JitCode:
    """A function that a file lists. An empty name marks a range that code has moved away from."""

    def __init__(self, start: int, size: int, name: bytes, loaded_at: int = 0) -> None:
        self.start = start
        self.end = start + size
        self.name = name
        self.loaded_at = loaded_at  # 0 if it is not known
        self.serial = 0
        self.sampled_at = 0
        self.replaced: list[JitCode] | None = None
        # Only from a jitdump:
        self.file_offset = -1  # of the instructions
        self.debug_info = b""
        self.eh_frame = b""
        # Made on first use:
        self.function: Function | None = None
        self.sites: IntMap[Site] | None = None

    def kept_bytes(self) -> int:
        return len(self.name) + len(self.debug_info) + len(self.eh_frame)


class CodeTable:
    """New code replaces old code, which is kept while unprocessed samples may refer to it."""

    def __init__(self) -> None:
        self.now = 0  # no later lookup is for an earlier time
        self._starts: list[int] = []  # of ranges, which never overlap
        self._ends: list[int] = []
        self._codes: list[JitCode] = []
        self._found: IntMap[JitCode] = IntMap()  # by address, until any range is replaced
        self.found_until: i64 = 0  # the last `find` holds until then, or until an `add`
        self.serial = 0  # of the newest code
        self._kept_bytes = 0  # an upper bound, since some code has been replaced

    def find(self, address: int, time: int) -> JitCode | None:
        """Also finds code that was listed after `time`, unless other code was there before."""
        code, self.found_until = self._newest_at(address), MAX_TIME_NS
        if code is None:
            return None
        while code.loaded_at > time and (earlier := _predecessor(code, address)):
            self.found_until = min(code.loaded_at - 1, int(self.found_until))
            if not earlier.name and earlier.loaded_at <= time:
                break
            code = earlier
        return code if code.name else None

    def between(self, start: int, end: int) -> list[JitCode]:
        return self._codes[bisect_right(self._ends, start) : bisect_left(self._starts, end)]

    def add(self, code: JitCode) -> None:
        start, end = code.start, code.end
        if not 0 < start < end <= min(start + _MAX_CODE_BYTES, _ADDRESS_LIMIT):
            return
        self.serial = code.serial = self.serial + 1
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        starts, ends, codes = [start], [end], [code]
        if first < last:
            self._found = IntMap()
            if code.loaded_at > self.now:
                code.replaced = self._codes[first : min(last, first + _MAX_REPLACED)]
                for old in code.replaced:
                    if old.loaded_at <= self.now:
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
        if len(self._codes) > MAX_RANGES:
            self._drop_oldest()
        self._kept_bytes += code.kept_bytes()
        if self._kept_bytes > MAX_KEPT_BYTES:
            while self._recount() > MAX_KEPT_BYTES * 3 // 4:
                self._drop_oldest()

    def _newest_at(self, address: int) -> JitCode | None:
        if not 0 < address < _ADDRESS_LIMIT:
            return None
        code = self._found.get(address)
        if code is None:
            index = bisect_right(self._starts, address) - 1
            if index < 0 or address >= self._ends[index]:
                return None
            if self._found.count == _MAX_FOUND:
                self._found = IntMap()
            code = self._codes[index]
            self._found.put(address, code)
        return code

    def _recount(self) -> int:
        self._kept_bytes = sum([code.kept_bytes() for code in set(self._codes)])
        return self._kept_bytes

    def _drop_oldest(self) -> None:
        """Drops a quarter of the ranges. Code that has been sampled is dropped last."""
        ranks = [(code.sites is not None, code.serial) for code in self._codes]
        lowest = sorted(ranks)[len(ranks) // 4]
        kept = [index for index, rank in enumerate(ranks) if rank > lowest]
        self._starts = [self._starts[index] for index in kept]
        self._ends = [self._ends[index] for index in kept]
        self._codes = [self._codes[index] for index in kept]
        self._found = IntMap()


def _predecessor(code: JitCode, address: int) -> JitCode | None:
    """The code that `code` replaced at an address. If several contain it, the newest."""
    found: JitCode | None = None
    for old in code.replaced or []:
        if old.start <= address < old.end and (found is None or old.serial > found.serial):
            found = old
    return found
