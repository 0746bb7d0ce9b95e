"""Merges samples and side-band records into time order."""

from collections import deque
from collections.abc import Iterator
from operator import itemgetter

from ebpfprof.capture.records import SampleDecoder
from ebpfprof.capture.ring import Ring
from ebpfprof.capture.sideband import SideBand
from ebpfprof.events import Event, ProcessEvent


class Timeline:
    """Two things have to hold, and neither needs a clock or a delay.

    A sample follows every earlier record: the batch of samples is fixed before the
    side-band is read. A record follows every earlier sample: unless a later sample calls
    for it, it waits for the next batch, which is fixed after the record was read.
    """

    def __init__(self, ring: Ring, side_band: SideBand) -> None:
        self._ring = ring
        self._side_band = side_band
        self.decoder = SampleDecoder()
        self._waiting: deque[ProcessEvent] = deque()

    def insert(self, events: list[ProcessEvent]) -> None:
        if events:
            self._waiting = deque(sorted([*self._waiting, *events], key=itemgetter(0)))

    def read(self) -> Iterator[Event]:
        settled_until = self._waiting[-1].time if self._waiting else -1
        is_whole = self._ring.begin_batch()
        self.insert(self._side_band.read())
        waiting = self._waiting
        while (record := self._ring.next_record()) is not None:
            sample = self.decoder.decode(record)
            while waiting and waiting[0].time <= sample.time:
                yield waiting.popleft()
            yield sample
        while is_whole and waiting and waiting[0].time <= settled_until:
            yield waiting.popleft()
