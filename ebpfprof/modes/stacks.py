"""Keeps each thread's latest stack until the note that it belongs to has come."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import ProbeEvent, Thread
from ebpfprof.pipeline.counts import StackTrace, ThreadIdentity
from ebpfprof.unwind.outcome import Outcome

_MAX_SHARED: Final = 1 << 16


class LatestStacks:
    def __init__(self) -> None:
        self._by_thread: dict[int, StackTrace] = {}
        self._shared: dict[tuple[ThreadIdentity, bytes, Outcome], StackTrace] = {}

    def put(self, tid: int, stack: StackTrace) -> None:
        self._by_thread[tid] = stack

    def forget(self, tid: int) -> None:
        self._by_thread.pop(tid, None)

    def of(self, note: ProbeEvent, was_captured: bool) -> StackTrace:
        latest = self._by_thread.get(note.tid)
        if latest is not None and was_captured:
            return latest
        owner = latest.owner if latest else (Thread(note.pid, note.tid, "", ""), "", "")
        return StackTrace(owner, b"", b"", Outcome.NOT_CAPTURED, 0)

    def shared(self, note: ProbeEvent, was_captured: bool) -> StackTrace:
        """For those who keep many, most of them equal."""
        stack = self.of(note, was_captured)
        if len(self._shared) == _MAX_SHARED:
            self._shared.clear()
        return self._shared.setdefault((stack.owner, stack.sites, stack.outcome), stack)
