"""Address spaces as they follow mmap, fork, exec and exit."""

from ebpfprof.events import Executed, Exited, Forked, Mapped, ProcessEvent
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace


class ProcessTable:
    """Given events in time order, it holds the address spaces of that moment."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._spaces: dict[int, AddressSpace] = {}
        self._threads: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return len(self._spaces)

    def space_of(self, pid: int) -> AddressSpace:
        """An empty one, for a process of which we have not heard."""
        return self._spaces.get(pid) or AddressSpace(pid, self._images)

    def apply(self, event: ProcessEvent) -> None:
        pid = event.pid
        if isinstance(event, Mapped):
            self.space_of(pid).add(event)
        elif isinstance(event, Executed):
            self._start(AddressSpace(pid, self._images))
        elif isinstance(event, Forked):
            if event.parent != pid:
                self._start(self.space_of(event.parent).forked(pid))
            elif pid in self._threads:
                self._threads[pid].add(event.tid)
        elif pid in self._threads:
            self._end_thread(event)

    def _start(self, space: AddressSpace) -> None:
        self._spaces[space.pid] = space
        self._threads[space.pid] = {space.pid}

    def _end_thread(self, event: Exited) -> None:
        # The main thread may go first: a process lives as long as its last thread.
        threads = self._threads[event.pid]
        threads.discard(event.tid)
        if not threads:
            del self._spaces[event.pid], self._threads[event.pid]
