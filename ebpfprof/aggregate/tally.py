"""The per-sample path: follow the address spaces, walk, count."""

from collections.abc import Iterable
from typing import Final

from ebpfprof.events import Event, Sample, Steering, Thread
from ebpfprof.native import i64
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.walk import Unwinder, Walk

_SLACK_ABOVE_ROOT: Final = 4 << 10
_SLACK_ABOVE_FAILURE: Final = 32 << 10  # other walks on that stack may get further
_TOLERATED_WASTE: Final = 16 << 10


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

    def __init__(self, images: Images, steering: Steering) -> None:
        self.unwinder = Unwinder()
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
            self._steer(sample, walk)
            if thread.program is None and space.program is not None:
                thread.program = space.image_of(space.program)

        key = (sample.kernel_stack, walk.sites, walk.outcome)
        count = thread.stacks.get(key)
        if count is None:
            count = thread.stacks[key] = Count()
        count.samples += 1
        count.weight += sample.weight

    def _steer(self, sample: Sample, walk: Walk) -> None:
        """Spares the target the copying of memory that lies beyond its stack."""
        if sample.top_was_learned:
            if walk.outcome is Outcome.COPY_LIMIT:
                self._steering.forget_stack_top(sample.thread.pid, walk.first_sp)
            return
        if not sample.windows:
            return
        last = sample.windows[-1]
        waste = (sample.cut_at or last.address + len(last.data)) - walk.last_sp
        if waste <= _TOLERATED_WASTE or walk.last_sp < walk.first_sp:
            return
        if walk.outcome is Outcome.COMPLETE:
            slack = _SLACK_ABOVE_ROOT
        elif sample.cut_at and walk.outcome is not Outcome.COPY_LIMIT:
            slack = _SLACK_ABOVE_FAILURE
        else:
            return
        if waste > slack:
            self._steering.learn_stack_top(sample.thread.pid, walk.first_sp, walk.last_sp + slack)
