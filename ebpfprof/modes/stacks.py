"""Keeps each thread's latest stack until the note that it belongs to has come."""

from typing import Final

from ebpfprof.aggregate.book import Stack
from ebpfprof.aggregate.ledger import Identity
from ebpfprof.events import Note, Thread
from ebpfprof.unwind.outcome import Outcome

_MAX_SHARED: Final = 1 << 16


class LatestStacks:
    def __init__(self) -> None:
        self._by_thread: dict[int, Stack] = {}
        self._shared: dict[tuple[Identity, bytes, Outcome], Stack] = {}

    def put(self, tid: int, stack: Stack) -> None:
        self._by_thread[tid] = stack

    def forget(self, tid: int) -> None:
        self._by_thread.pop(tid, None)

    def of(self, note: Note, was_captured: bool) -> Stack:
        latest = self._by_thread.get(note.tid)
        if latest is not None and was_captured:
            return latest
        owner = latest.owner if latest else (Thread(note.pid, note.tid, "", ""), "", "")
        return Stack(owner, b"", b"", Outcome.NOT_CAPTURED, 0)

    def shared(self, note: Note, was_captured: bool) -> Stack:
        """For those who keep many, most of them equal."""
        stack = self.of(note, was_captured)
        if len(self._shared) == _MAX_SHARED:
            self._shared.clear()
        return self._shared.setdefault((stack.owner, stack.sites, stack.outcome), stack)
