"""The per-sample path: follow the address spaces, walk, count."""

from collections.abc import Iterable

from ebpfprof.aggregate.steer import steer
from ebpfprof.events import Event, Sample, Steering, Thread
from ebpfprof.native import i64
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.walk import Unwinder


class Count:
    def __init__(self) -> None:
        self.samples: i64 = 0
        self.weight: i64 = 0


StackKey = tuple[bytes, bytes, Outcome]  # kernel addresses, user sites, how the walk ended


class ThreadTally:
    def __init__(self) -> None:
        self.program: Image | None = None
        self.stacks: dict[StackKey, Count] = {}


class Tally:
    """Its memory follows the number of distinct stacks, not that of samples."""

    def __init__(self, images: Images, unwinder: Unwinder, steering: Steering | None) -> None:
        self.unwinder = unwinder
        self.threads: dict[Thread, ThreadTally] = {}
        self._processes = ProcessTable(images)
        self._steering = steering

    def add_all(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Sample):
                self._add(event)
            else:
                self._processes.apply(event)

    def _add(self, sample: Sample) -> None:
        space = self._processes.space_of(sample.thread.pid)
        walk = self.unwinder.walk(sample, space)
        thread = self.threads.get(sample.thread)
        if thread is None:
            thread = self.threads[sample.thread] = ThreadTally()
        if walk.sites:
            if self._steering is not None:
                steer(self._steering, sample, walk)
            if thread.program is None and space.program is not None:
                thread.program = space.image_of(space.program)

        key = (sample.kernel_stack, walk.sites, walk.outcome)
        count = thread.stacks.get(key)
        if count is None:
            count = thread.stacks[key] = Count()
        count.samples += 1
        count.weight += sample.weight
