"""Address spaces as they follow mmap, fork, exec and exit."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import (
    CgroupChanged,
    Executed,
    Exited,
    Forked,
    Mapped,
    MappingsLost,
    ProcessEvent,
)
from ebpfprof.process.images import Image, Images
from ebpfprof.process.space import AddressSpace

_MAX_DEPARTED: Final = 1024


class ProcessTable:
    """Given events in time order, it holds the address spaces of that moment."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._spaces: dict[int, AddressSpace] = {}
        self._threads: dict[int, set[int]] = {}
        self._departed: dict[int, AddressSpace] = {}  # exit goes on for a while after its record

    def __len__(self) -> int:
        return len(self._spaces)

    def space_of(self, pid: int) -> AddressSpace:
        """An empty one, for a process of which we have not heard."""
        return self._spaces.get(pid) or self._departed.get(pid) or AddressSpace(pid, self._images)

    def has(self, pid: int) -> bool:
        return pid in self._spaces

    def sizes(self) -> dict[int, int]:
        """How many mappings and threads are on record, by pid."""
        return {pid: space.size() + len(self._threads[pid]) for pid, space in self._spaces.items()}

    def images_in_use(self) -> set[Image]:
        return {image for space in self._spaces.values() for image in space.images()}

    def apply(self, event: ProcessEvent) -> None:
        pid = event.pid
        if isinstance(event, Mapped):
            self.space_of(pid).add(event)
        elif isinstance(event, Executed):
            space = AddressSpace(pid, self._images)
            space.cgroup = self._spaces[pid].cgroup if pid in self._spaces else ""
            self._start(space)
        elif isinstance(event, Forked):
            if event.parent != pid:
                self._start(self.space_of(event.parent).forked(pid, event.time))
            elif pid in self._threads:
                self._threads[pid].add(event.tid)
        elif isinstance(event, CgroupChanged):
            if pid not in self._spaces and pid not in self._departed:  # as with kernel threads
                self._start(AddressSpace(pid, self._images))
            self.space_of(pid).cgroup = event.cgroup
        elif isinstance(event, MappingsLost):
            self.space_of(pid).doubt(event.until)
        elif pid in self._threads:
            self._end_thread(event)

    def _start(self, space: AddressSpace) -> None:
        self._departed.pop(space.pid, None)
        self._spaces[space.pid] = space
        self._threads[space.pid] = {space.pid}

    def _end_thread(self, event: Exited) -> None:
        # The main thread may go first: a process lives as long as its last thread.
        threads = self._threads[event.pid]
        threads.discard(event.tid)
        if not threads:
            del self._threads[event.pid]
            if len(self._departed) == _MAX_DEPARTED:
                del self._departed[next(iter(self._departed))]
            space = self._departed[event.pid] = self._spaces.pop(event.pid)
            space.release()


# MERGED: Tells when a process's run of a program is over.


class ProcessLifetimes:
    def __init__(self) -> None:
        self._threads: dict[int, set[int]] = {}

    def ends_a_run(self, event: ProcessEvent) -> bool:
        """By an exec, by the last thread's exit, or by the pid passing to another process."""
        pid = event.pid
        if isinstance(event, Executed) or (isinstance(event, Forked) and event.parent != pid):
            self._threads[pid] = {pid}
            return True
        if isinstance(event, Forked):
            self._threads.setdefault(pid, {pid}).add(event.tid)
        elif isinstance(event, Exited) and pid in self._threads:
            self._threads[pid].discard(event.tid)
            if not self._threads[pid]:
                del self._threads[pid]
                return True
        return False

Lives = ProcessLifetimes  # FORWARD  # noqa  # fmt: skip
