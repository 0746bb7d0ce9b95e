"""Each sample weighs what its trigger has counted since the last."""

# Compiled with mypyc.

from collections import deque
from typing import Final

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Diagnostics, ProbeEvent, ProcessEvent, Sample
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackCounts, StackTrace
from ebpfprof.pipeline.mode import Units
from ebpfprof.pipeline.packed_counts import Count
from ebpfprof.profile import model

LATEST_CUT_NS: Final = 2_000_000_000  # how long after its moment a cut may come


class Cpu:
    def __init__(self, options: CaptureOptions) -> None:
        perf_event = options.perf_event
        if perf_event.is_clock:
            measure, period = model.ValueType("cpu", "nanoseconds"), options.interval_ns
        else:
            measure, period = model.ValueType(perf_event.name.replace("-", "_"), "count"), 1
        self.stack_counts = StackCounts()
        self.units = Units((model.ValueType("samples", "count"), measure), 1, measure, period)

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._credit(stack, sample.weight, sample.lost)

    def on_probe_event(self, note: ProbeEvent) -> None:
        """The sampler sends none."""

    def on_process_event(self, event: ProcessEvent) -> None:
        """Nothing is open between samples."""

    def finish(self, start: int, end: int) -> Diagnostics:
        return Diagnostics()

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        return model.Sample(stack, (count.samples + count.items, count.weight), labels)

    def _credit(self, stack: StackTrace, weight: i64, lost: i64) -> None:
        """Lost samples count in the profile, but not among the stacks that were captured."""
        count = self.stack_counts.count_of(stack)
        if lost:
            count.items += lost
        else:
            count.samples += 1
        count.weight += weight


class CpuInWindows(Cpu):
    """The latest samples wait, since a cut may yet fall before them."""

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__(options)
        self._latest: deque[tuple[int, StackTrace, int, int]] = deque()  # time, stack, weight, lost

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._latest.append((sample.time, stack, sample.weight, sample.lost))
        while self._latest[0][0] < sample.time - LATEST_CUT_NS:
            _, earlier, weight, lost = self._latest.popleft()
            self._credit(earlier, weight, lost)

    def cut(self, at: int) -> None:
        for time, stack, weight, lost in self._latest:
            if time < at:
                self._credit(stack, weight, lost)
        self._latest = deque(entry for entry in self._latest if entry[0] >= at)

    def open_stacks(self) -> list[StackTrace]:
        return [stack for _, stack, _, _ in self._latest]
