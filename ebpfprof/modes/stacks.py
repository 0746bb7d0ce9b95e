"""BPF sends a probe's stack as a sample, and then its probe event. This joins the two."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import ProbeEvent, Thread
from ebpfprof.pipeline.counts import StackOwner, StackTrace
from ebpfprof.unwind.outcome import Outcome

_MAX_SHARED: Final = 1 << 16


class LatestStacks:
    def __init__(self) -> None:
        self._by_thread: dict[int, StackTrace] = {}
        self._shared: dict[tuple[object, ...], StackTrace] = {}

    def put(self, tid: int, stack: StackTrace) -> None:
        self._by_thread[tid] = stack

    def forget(self, tid: int) -> None:
        self._by_thread.pop(tid, None)

    def of(self, event: ProbeEvent, was_captured: bool) -> StackTrace:
        latest = self._by_thread.get(event.tid)
        if latest is not None and was_captured:
            return latest
        owner = latest.owner if latest else StackOwner(Thread(event.pid, event.tid, "", ""))
        return StackTrace(owner, Outcome.NOT_CAPTURED)

    def shared(self, event: ProbeEvent, was_captured: bool) -> StackTrace:
        """Like `of`, but equal stacks become one object, which saves memory."""
        stack = self.of(event, was_captured)
        if len(self._shared) == _MAX_SHARED:
            self._shared.clear()
        return self._shared.setdefault(stack.key(), stack)
