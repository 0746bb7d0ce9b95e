"""Finds a trace by an address in its machine code.

BPF cannot list the running trace while that calls the garbage collector, nor ever on arm64.
"""

# Compiled with mypyc.

from bisect import bisect_right, insort
from typing import Final

from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.luajit.traces import Trace, code_range, read_trace, trace_addresses

_MAX_TRACES: Final = 1 << 16
_CHECK_INTERVAL_NS: Final = 100_000_000


class _Entry:
    def __init__(self, address: int, end: int, trace: Trace | None) -> None:
        self.address = address
        self.end = end
        self.trace = trace  # it is read when it is first needed
        self.check_due = 0


class TraceIndex:
    """The traces of one process."""

    def __init__(self, live: Memory) -> None:
        self._live = live
        self._starts: list[int] = []  # of their machine code, in order
        self._by_start: dict[int, _Entry] = {}
        self._addresses: set[int] = set()
        self._scanned_at: dict[int, int] = {}  # by table, of which each VM has one

    def add(self, trace: Trace) -> None:
        known = self._by_start.get(trace.start)
        if known is None or known.trace is not trace:
            self._insert(trace.start, _Entry(trace.address, trace.end, trace))

    def find(self, pc: int, time: int, table_pointer: int) -> Trace | None:
        trace = self._checked(pc, time)
        if trace is None and time > self._scanned_at.get(table_pointer, -1):
            self._scan(table_pointer)
            self._scanned_at[table_pointer] = max(time, self._live.context.clock())
            return self._checked(pc, time)
        return trace

    def _checked(self, pc: int, time: int) -> Trace | None:
        index = bisect_right(self._starts, pc) - 1
        entry = self._by_start[self._starts[index]] if index >= 0 else None
        if entry is None or pc >= entry.end:
            return None
        if time >= entry.check_due:
            entry.check_due = time + _CHECK_INTERVAL_NS
            now = code_range(self._live, entry.address)
            if now is not None and now != (self._starts[index], entry.end):
                self._clear()  # a flush has freed all traces
                return None
            entry.trace = entry.trace or read_trace(self._live, entry.address)
        return entry.trace

    def _scan(self, table_pointer: int) -> None:
        addresses = trace_addresses(self._live, table_pointer)
        if len(self._scanned_at) >= _MAX_TRACES:
            self._clear()
        for address in addresses:
            found = None if address in self._addresses else code_range(self._live, address)
            if found and found[0]:
                self._insert(found[0], _Entry(address, found[1], None))

    def _insert(self, start: int, entry: _Entry) -> None:
        known = self._by_start.get(start)
        if len(self._addresses) >= _MAX_TRACES or (known and known.address != entry.address):
            self._clear()
        if start not in self._by_start:
            insort(self._starts, start)
        self._by_start[start] = entry
        self._addresses.add(entry.address)

    def _clear(self) -> None:
        self._starts, self._by_start, self._addresses, self._scanned_at = [], {}, set(), {}
