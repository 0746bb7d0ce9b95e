"""Each sample weighs what its trigger has counted since the last."""

from collections import deque
from typing import Final

from ebpfprof.aggregate.book import Book, Mode, Stack, Units
from ebpfprof.aggregate.ledger import Count
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Account, Note, ProcessEvent, Sample
from ebpfprof.native import i64
from ebpfprof.profile import model

LATEST_CUT_NS: Final = 2_000_000_000  # how long after its moment a cut may come


class Cpu:
    def __init__(self, options: CaptureOptions) -> None:
        trigger = options.trigger
        if trigger.is_clock:
            measure, period = model.ValueType("cpu", "nanoseconds"), options.interval_ns
        else:
            measure, period = model.ValueType(trigger.name.replace("-", "_"), "count"), 1
        self.book = Book()
        self.units = Units((model.ValueType("samples", "count"), measure), 1, measure, period)

    def take(self, sample: Sample, stack: Stack) -> None:
        self._credit(stack, sample.weight, sample.lost)

    def note(self, note: Note) -> None:
        """The sampler sends none."""

    def follow(self, event: ProcessEvent) -> None:
        """Nothing is open between samples."""

    def finish(self, start: int, end: int) -> Account:
        return Account()

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        return model.Sample(stack, (count.samples + count.items, count.weight), labels)

    def _credit(self, stack: Stack, weight: i64, lost: i64) -> None:
        """Lost samples count in the profile, but not among the stacks that were captured."""
        count = self.book.count_of(stack)
        if lost:
            count.items += lost
        else:
            count.samples += 1
        count.weight += weight


class CpuInWindows(Cpu):
    """The latest samples wait, since a cut may yet fall before them."""

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__(options)
        self._latest: deque[tuple[int, Stack, int, int]] = deque()  # time, stack, weight, lost

    def take(self, sample: Sample, stack: Stack) -> None:
        self._latest.append((sample.time, stack, sample.weight, sample.lost))
        while self._latest[0][0] < sample.time - LATEST_CUT_NS:
            _, earlier, weight, lost = self._latest.popleft()
            self._credit(earlier, weight, lost)

    def cut(self, at: int) -> None:
        for time, stack, weight, lost in self._latest:
            if time < at:
                self._credit(stack, weight, lost)
        self._latest = deque(entry for entry in self._latest if entry[0] >= at)

    def open_stacks(self) -> list[Stack]:
        return [stack for _, stack, _, _ in self._latest]


def make(options: CaptureOptions) -> Mode:
    return Cpu(options)
