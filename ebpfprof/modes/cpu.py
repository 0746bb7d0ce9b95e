"""The mode `cpu`: a sample weighs what its perf event has counted since the last sample."""

# Compiled with mypyc.

from collections import deque
from typing import Final

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Diagnostics, Sample
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.profile.model import ValueType

MAX_FLUSH_DELAY_NS: Final = 2_000_000_000  # how long after a window's end its flush may come


class CpuMode(Mode):
    def __init__(self, options: CaptureOptions) -> None:
        event = options.perf_event
        if event.is_clock:
            measure, period = ValueType("cpu", "nanoseconds"), options.interval_ns
        else:
            measure, period = ValueType(event.name.replace("-", "_"), "count"), 1
        super().__init__(SampleTypes((ValueType("samples", "count"), measure), 1, measure, period))

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._count(stack, sample.weight, sample.lost)

    def _count(self, stack: StackTrace, weight: i64, lost: i64) -> None:
        """Lost samples count in the profile, but not among the stacks that were captured."""
        count = self.stack_counts.count_of(stack)
        if lost:
            count.items += lost
        else:
            count.samples += 1
        count.weight += weight


class WindowedCpuMode(CpuMode):
    """Holds back the latest samples, since a window may still end before them."""

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__(options)
        self._latest: deque[tuple[int, StackTrace, int, int]] = deque()  # time, stack, weight, lost

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._latest.append((sample.time, stack, sample.weight, sample.lost))
        while self._latest[0][0] < sample.time - MAX_FLUSH_DELAY_NS:
            _, earlier, weight, lost = self._latest.popleft()
            self._count(earlier, weight, lost)

    def flush(self, start: int, end: int) -> Diagnostics:
        for time, stack, weight, lost in self._latest:
            if time < end:
                self._count(stack, weight, lost)
        self._latest = deque(entry for entry in self._latest if entry[0] >= end)
        return Diagnostics()

    def open_stacks(self) -> list[StackTrace]:
        return [stack for _, stack, _, _ in self._latest]
