"""Merges samples, probe events and process events into time order."""

# Compiled with mypyc.

from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Final

from ebpfprof.capture.kernel_symbols import KernelCodeChanges
from ebpfprof.capture.records import SAMPLE_BYTES, TIME, SampleDecoder, decode_probe_event
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.rings.sideband import SidebandQueue
from ebpfprof.capture.tracking.tracker import ProcessTracker
from ebpfprof.events import Event, ProbeEvent, Sample
from ebpfprof.native import i64, read_i64_le

_NEVER: Final = 1 << 61


class OrderedEvents:
    """Keeps two guarantees, and needs neither a clock nor a delay for them.

    A sample comes after every earlier process event, because the batch of samples is fixed before
    the sideband is read. A process event comes after every earlier sample, because it is held back
    until a later sample arrives, or else until the end of the next batch.
    """

    def __init__(
        self,
        ring: BpfRing,
        sideband: SidebandQueue,
        tracker: ProcessTracker,
        kernel_changes: KernelCodeChanges,
    ) -> None:
        self.decoder = SampleDecoder()
        self.start = self.end = 0  # of the recording; each is 0 until then
        # A trigger may add events here that are later than all in the ring. They end the batch.
        self.final_events: list[Sample | ProbeEvent] = []
        self._ring = ring
        self._sideband = sideband
        self._tracker = tracker
        self._kernel_changes = kernel_changes
        self._lost: deque[Sample] = deque()

    def add_lost_samples(self, samples: list[Sample]) -> None:
        """Call it before `read`, so that the batch has all the samples that are earlier."""
        if samples:
            self._lost = deque(sorted([*self._lost, *samples], key=attrgetter("time")))

    def read(self) -> Iterator[Event]:
        """Yields one batch. A sample's stack is valid until the next event is taken."""
        ring, sideband, tracker = self._ring, self._sideband, self._tracker
        complete_until = sideband.pending[-1].time if sideband.pending else -1
        if self._lost:
            complete_until = max(complete_until, self._lost[-1].time)
        final_events, self.final_events = self.final_events, []
        ring.begin_batch()
        sideband.read()
        sideband.merge_incoming()
        tracker.apply_cgroup_moves()
        due = self._next_due()
        while ring.advance():
            time = read_i64_le(ring.data, ring.start + TIME)
            if due <= time:
                yield from self._release(time)
                due = self._next_due()
            if ring.end - ring.start < SAMPLE_BYTES:
                yield decode_probe_event(ring.data[ring.start : ring.end])
                continue
            sample = self.decoder.decode(ring.data, ring.start, ring.end)
            self._alias_kernel_frames(sample)
            if not tracker.is_current(sample):
                yield from tracker.catch_up(sample)
            yield sample
        if ring.has_ended_batch():
            yield from self._release(complete_until)
        # The sort is stable, so a sample stays ahead of its probe events.
        for event in sorted(final_events, key=attrgetter("time")):
            yield from self._release(event.time)
            if isinstance(event, Sample):
                self._alias_kernel_frames(event)
                yield from tracker.catch_up(event)
            yield event

    def _alias_kernel_frames(self, sample: Sample) -> None:
        changes = self._kernel_changes
        if sample.kernel_stack and changes.has_any:
            sample.kernel_stack = changes.with_aliases(sample.kernel_stack, sample.time)

    def _next_due(self) -> i64:
        pending = self._sideband.pending
        due: i64 = pending[0].time if pending else _NEVER
        return min(due, self._lost[0].time) if self._lost else due

    def _release(self, until: i64) -> Iterator[Event]:
        """Yields the process events and the lost samples up to that time."""
        pending, lost = self._sideband.pending, self._lost
        while (pending or lost) and (due := self._next_due()) <= until:
            if pending and pending[0].time == due:
                event = pending.popleft()
                self._tracker.apply(event)
                yield event
            else:
                sample = lost.popleft()
                if sample.thread.pid:
                    yield from self._tracker.catch_up(sample)
                yield sample
