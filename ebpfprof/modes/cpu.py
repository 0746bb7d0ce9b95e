"""Each sample weighs what its trigger has counted since the last."""

from ebpfprof.aggregate.book import Book, Mode, Stack, Units
from ebpfprof.aggregate.ledger import Count
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Account, Note, ProcessEvent, Sample
from ebpfprof.profile import model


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
        count = self.book.count_of(stack)
        count.samples += 1
        count.weight += sample.weight

    def note(self, note: Note) -> None:
        """The sampler sends none."""

    def follow(self, event: ProcessEvent) -> None:
        """Nothing is open between samples."""

    def finish(self, start: int, end: int) -> Account:
        return Account()

    def entry(
        self, stack: list[model.Location], state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        return model.Sample(stack, (count.samples, count.weight), labels)


def make(options: CaptureOptions) -> Mode:
    return Cpu(options)
