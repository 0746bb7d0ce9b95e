"""Merges samples and side-band records into time order."""

# Compiled with mypyc.

from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter, itemgetter
from typing import Final

from ebpfprof.capture.kernel_symbols import CodeChanges
from ebpfprof.capture.records import SAMPLE_BYTES, TIME, SampleDecoder, decode_note
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.tracking.tracker import ProcessTracker
from ebpfprof.events import Event, ProbeEvent, ProcessEvent, Sample
from ebpfprof.native import i64, read_i64_le

_NEVER: Final = 1 << 61


class OrderedEvents:
    """Two things have to hold, and neither needs a clock or a delay.

    A sample follows every earlier record: the batch of samples is fixed before the
    side-band is read. A record follows every earlier sample: unless a later sample calls
    for it, it waits for the next batch, which is fixed after the record was read.
    """

    def __init__(self, ring: BpfRing, process_tracker: ProcessTracker, kernel: CodeChanges) -> None:
        self.decoder = SampleDecoder()
        self.start = self.end = 0  # of the recording, once they have come
        self.arrivals: list[ProcessEvent] = []  # for the next batch, in any order
        self.final_events: list[Sample | ProbeEvent] = []  # later than all that the ring will hold
        self.losses: list[Sample] = []  # for the next batch, in any order
        self._ring = ring
        self._process_tracker = process_tracker
        self._kernel = kernel
        self._waiting: deque[ProcessEvent] = deque()
        self._lost: deque[Sample] = deque()

    def read(self, read_side_band: Callable[[], None]) -> Iterator[Event]:
        settled_until = self._waiting[-1].time if self._waiting else -1
        if self.losses:  # they were read before the batch is fixed, so it has all earlier samples
            self._lost = deque(sorted([*self._lost, *self.losses], key=attrgetter("time")))
            self.losses.clear()
        if self._lost:
            settled_until = max(settled_until, self._lost[-1].time)
        final_events, self.final_events = self.final_events, []
        self._ring.begin_batch()
        read_side_band()
        if self.arrivals:
            self._waiting = deque(sorted([*self._waiting, *self.arrivals], key=itemgetter(0)))
            self.arrivals.clear()
        ring, process_tracker = self._ring, self._process_tracker
        due = self._next_due()
        while ring.advance():
            time = read_i64_le(ring.piece, ring.start + TIME)
            if due <= time:
                yield from self._release(time)
                due = self._next_due()
            if ring.end - ring.start < SAMPLE_BYTES:
                yield decode_note(ring.piece[ring.start : ring.end])
                continue
            sample = self.decoder.decode(ring.piece, ring.start, ring.end)
            if sample.kernel_stack and self._kernel.has_any:
                sample.kernel_stack = self._kernel.with_aliases(sample.kernel_stack, sample.time)
            if not process_tracker.has_introduced(sample):
                yield from process_tracker.introduce(sample)
            yield sample
        if ring.has_ended_batch():
            yield from self._release(settled_until)
        if final_events:
            yield from self._read_last_words(final_events)

    def upcoming(self, pid: int) -> list[ProcessEvent]:
        """A process's events that have been read, and not yet passed on."""
        return [event for event in (*self._waiting, *self.arrivals) if event.pid == pid]

    def _next_due(self) -> i64:
        due: i64 = self._waiting[0].time if self._waiting else _NEVER
        return min(due, self._lost[0].time) if self._lost else due

    def _release(self, until: i64) -> Iterator[Event]:
        """The records and the lost samples up to that time."""
        waiting, lost, process_tracker = self._waiting, self._lost, self._process_tracker
        while (waiting or lost) and (due := self._next_due()) <= until:
            if waiting and waiting[0].time == due:
                yield process_tracker.note(waiting.popleft())
            else:
                sample = lost.popleft()
                if sample.thread.pid and not process_tracker.has_introduced(sample):
                    yield from process_tracker.introduce(sample)
                yield sample

    def _read_last_words(self, words: list[Sample | ProbeEvent]) -> Iterator[Event]:
        process_tracker = self._process_tracker
        # Each sample must meet the address space of its moment, and come before its notes.
        for event in sorted(words, key=attrgetter("time")):
            yield from self._release(event.time)
            if isinstance(event, Sample) and self._kernel.has_any:
                event.kernel_stack = self._kernel.with_aliases(event.kernel_stack, event.time)
            if isinstance(event, Sample) and not process_tracker.has_introduced(event):
                yield from process_tracker.introduce(event)
            yield event
