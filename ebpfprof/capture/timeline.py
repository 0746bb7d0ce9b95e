"""Merges samples and side-band records into time order."""

from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter, itemgetter
from typing import Final

from ebpfprof.capture.records import SAMPLE_BYTES, TIME, SampleDecoder, decode_note
from ebpfprof.capture.ring import Ring
from ebpfprof.capture.roster import Roster
from ebpfprof.events import Event, Note, ProcessEvent, Sample
from ebpfprof.native import i64, read_i64_le

_NEVER: Final = 1 << 61


class Timeline:
    """Two things have to hold, and neither needs a clock or a delay.

    A sample follows every earlier record: the batch of samples is fixed before the
    side-band is read. A record follows every earlier sample: unless a later sample calls
    for it, it waits for the next batch, which is fixed after the record was read.
    """

    def __init__(self, ring: Ring, roster: Roster) -> None:
        self.decoder = SampleDecoder()
        self.start = self.end = 0  # of the recording, once they have come
        self.arrivals: list[ProcessEvent] = []  # for the next batch, in any order
        self.last_words: list[Sample | Note] = []  # later than all that the ring will hold
        self._ring = ring
        self._roster = roster
        self._waiting: deque[ProcessEvent] = deque()

    def read(self, read_side_band: Callable[[], None]) -> Iterator[Event]:
        settled_until = self._waiting[-1].time if self._waiting else -1
        last_words, self.last_words = self.last_words, []
        self._ring.begin_batch()
        read_side_band()
        if self.arrivals:
            self._waiting = deque(sorted([*self._waiting, *self.arrivals], key=itemgetter(0)))
            self.arrivals.clear()
        ring, waiting, roster = self._ring, self._waiting, self._roster
        due = self._next_due()
        while ring.advance():
            while due <= read_i64_le(ring.piece, ring.start + TIME) and waiting:
                yield roster.note(waiting.popleft())
                due = self._next_due()
            if ring.end - ring.start < SAMPLE_BYTES:
                yield decode_note(ring.piece[ring.start : ring.end])
                continue
            sample = self.decoder.decode(ring.piece, ring.start, ring.end)
            if not roster.has_introduced(sample):
                yield from roster.introduce(sample)
            yield sample
        while ring.has_ended_batch() and waiting and waiting[0].time <= settled_until:
            yield roster.note(waiting.popleft())
        if last_words:
            yield from self._read_last_words(last_words)

    def _next_due(self) -> i64:
        return self._waiting[0].time if self._waiting else _NEVER

    def _read_last_words(self, words: list[Sample | Note]) -> Iterator[Event]:
        waiting, roster = self._waiting, self._roster
        # Each sample must meet the address space of its moment, and come before its notes.
        for event in sorted(words, key=attrgetter("time")):
            while waiting and waiting[0].time <= event.time:
                yield roster.note(waiting.popleft())
            if isinstance(event, Sample) and not roster.has_introduced(event):
                yield from roster.introduce(event)
            yield event
