"""Watches code that can be freed: dynamic methods, and the methods of collectible assemblies.

The process is read some time after a sample, when other code may have taken the address. So a
method counts for a sample only if it was found both before and after it.
"""

# Compiled with mypyc.

from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.process.table import put_bounded
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.dotnet.code_map import Section
from ebpfprof.runtimes.dotnet.compilation import Compilation
from ebpfprof.runtimes.dotnet.process import ProcessReader

_MAX_WATCHED: Final = 8192
_MAX_FREED: Final = 4096
_MAX_SCANNED: Final = 1024  # methods that no sample has asked for


class WatchedCode:
    def __init__(self, compilation: Compilation, time: int) -> None:
        self.compilation = compilation
        self.first_seen = time
        self.last_seen = time
        # The same method has left its address and come back. That can also happen between two
        # reads, so finding it twice proves nothing.
        self.is_recurring = False

    def covers(self, time: int) -> bool:
        return self.first_seen <= time <= self.last_seen and not self.is_recurring


class CollectibleCode:
    def __init__(self, context: RuntimeContext, reader: ProcessReader) -> None:
        self._reader = reader
        self._context = context
        self._starts: list[int] = []
        self._watched: list[WatchedCode] = []  # in the same order
        self._freed: dict[object, WatchedCode] = {}  # by identity
        self._scanned_heaps: set[int] = set()
        self._scanned = 0

    def known_at(self, address: int, time: int) -> WatchedCode | None:
        """The code at an address, if it has been looked at since `time`."""
        index = bisect_right(self._starts, address) - 1
        watched = self._watched[index] if index >= 0 else None
        if watched and address < watched.compilation.end and time <= watched.last_seen:
            return watched
        return None

    def read_at(self, section: Section, address: int) -> WatchedCode | None:
        """None for a stub. Raises BadFileError."""
        self._scan(section)
        before = self._context.clock()
        try:
            compilation = self._reader.compilation_at(section, address)
        except BadFileError:
            self._free(address, address + 1)
            raise
        if compilation is None:
            self._free(address, address + 1)
            return None
        return self._watch(compilation, before)

    def _scan(self, section: Section) -> None:
        """Finds all the methods of a new heap, so that their first samples have names."""
        if section.begin in self._scanned_heaps or self._scanned >= _MAX_SCANNED:
            return
        self._scanned_heaps.add(section.begin)
        self._scanned += 1
        for start in self._reader.code_map.starts_in(section):
            self._scanned += 1
            if self._scanned > _MAX_SCANNED:
                return
            try:
                if compilation := self._reader.compilation_at(section, start):
                    self._watch(compilation, 0)
            except BadFileError:  # it is being compiled or freed
                continue

    def _watch(self, compilation: Compilation, read_after: int) -> WatchedCode:
        start, identity = compilation.start, compilation.identity()
        index = bisect_left(self._starts, start)
        if index < len(self._starts) and self._watched[index].compilation.identity() == identity:
            known = self._watched[index]
            known.last_seen = max(known.last_seen, read_after)
            return known
        self._free(start, compilation.end)
        watched = WatchedCode(compilation, self._context.clock())
        if earlier := self._freed.get(identity):
            earlier.compilation.withdraw_name(self._context)
            watched.is_recurring = True
        if len(self._starts) == _MAX_WATCHED:
            self._starts, self._watched = [], []
        index = bisect_left(self._starts, start)
        self._starts.insert(index, start)
        self._watched.insert(index, watched)
        return watched

    def _free(self, start: int, end: int) -> None:
        index = bisect_left(self._starts, end) - 1
        while index >= 0 and self._watched[index].compilation.end > start:
            del self._starts[index]
            watched = self._watched.pop(index)
            put_bounded(self._freed, watched.compilation.identity(), watched, _MAX_FREED)
            index -= 1
