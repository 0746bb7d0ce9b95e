"""Follows processes through mmap, fork, exec and exit."""

# Compiled with mypyc.

from typing import Final, Generic, TypeVar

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

_MAX_EXITED: Final = 1024

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def starts_a_run(event: ProcessEvent) -> bool:
    """A run is one process executing one program. It starts with a fork or an exec."""
    return isinstance(event, Executed) or (isinstance(event, Forked) and event.parent != event.pid)


def put_bounded(items: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    """Stores a value as the newest, and drops the oldest if there would be more than `limit`."""
    items.pop(key, None)
    if len(items) >= limit:
        del items[next(iter(items))]
    items[key] = value


class ProcessLifetimes:
    """Keeps the threads of each process, since the main thread may exit before the others."""

    def __init__(self) -> None:
        self.threads: dict[int, set[int]] = {}

    def start(self, pid: int) -> None:
        self.threads[pid] = {pid}

    def ends_a_run(self, event: ProcessEvent) -> bool:
        """Applies an event. True for an exec, the last thread's exit, or a reuse of the pid."""
        pid = event.pid
        if starts_a_run(event):
            self.start(pid)
            return True
        if isinstance(event, Forked):
            self.threads.setdefault(pid, {pid}).add(event.tid)
        elif isinstance(event, Exited) and pid in self.threads:
            self.threads[pid].discard(event.tid)
            if not self.threads[pid]:
                del self.threads[pid]
                return True
        return False


class ProcessMap(Generic[_Value]):
    """A value for each running process.

    Those that have exited are kept a while: the kernel's exit path is sampled after the record.
    """

    def __init__(self) -> None:
        self.running: dict[int, _Value] = {}
        self._exited: dict[int, _Value] = {}
        self._lifetimes = ProcessLifetimes()

    def find(self, pid: int) -> _Value | None:
        value = self.running.get(pid)
        return self._exited.get(pid) if value is None else value

    def start(self, pid: int, value: _Value) -> None:
        self._exited.pop(pid, None)
        self.running[pid] = value
        self._lifetimes.start(pid)

    def apply_thread_event(self, event: ProcessEvent) -> _Value | None:
        """Takes a thread's start or exit. Returns the value of a process that this ends."""
        if event.pid not in self.running or not self._lifetimes.ends_a_run(event):
            return None
        value = self.running.pop(event.pid)
        put_bounded(self._exited, event.pid, value, _MAX_EXITED)
        return value

    def thread_count(self, pid: int) -> int:
        return len(self._lifetimes.threads[pid])


class ProcessTable:
    """The address space of each process. It must get the events in time order."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._spaces: ProcessMap[AddressSpace] = ProcessMap()

    def __len__(self) -> int:
        return len(self._spaces.running)

    def has(self, pid: int) -> bool:
        return pid in self._spaces.running

    def space_of(self, pid: int) -> AddressSpace:
        """An unknown process has an empty one."""
        return self._spaces.find(pid) or AddressSpace(pid, self._images)

    def spaces(self) -> list[AddressSpace]:
        return list(self._spaces.running.values())

    def sizes(self) -> dict[int, int]:
        """The number of mappings and threads, by pid."""
        return {s.pid: len(s.mappings) + self._spaces.thread_count(s.pid) for s in self.spaces()}

    def images_in_use(self) -> set[Image]:
        return {m.image for space in self.spaces() for m in space.mappings if m.image is not None}

    def apply(self, event: ProcessEvent) -> None:
        pid, spaces = event.pid, self._spaces
        if isinstance(event, Mapped):
            self.space_of(pid).add(event)
        elif isinstance(event, Executed):
            space = AddressSpace(pid, self._images)
            space.cgroup = spaces.running[pid].cgroup if pid in spaces.running else ""
            spaces.start(pid, space)
        elif isinstance(event, Forked) and event.parent != pid:
            spaces.start(pid, self.space_of(event.parent).forked(pid, event.time))
        elif isinstance(event, CgroupChanged):
            if spaces.find(pid) is None:  # a kernel thread has no other event
                spaces.start(pid, AddressSpace(pid, self._images))
            self.space_of(pid).cgroup = event.cgroup
        elif isinstance(event, MappingsLost):
            self.space_of(pid).forget_mappings(event.until)
        elif ended := spaces.apply_thread_event(event):
            ended.release()
