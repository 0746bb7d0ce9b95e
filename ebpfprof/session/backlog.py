"""Hands on events in slices: code without tables makes a batch slow, and a stop must not wait."""

import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Protocol

from ebpfprof.events import Event, Sample, lost_samples
from ebpfprof.syscalls import readable

_SLICE_S = 0.2
_LOOK_INTERVAL_S = 0.005  # for requests
_EVENTS_AT_ONCE = 16
_ECHO_S = 1.0  # timeout(1) and the like send their signal twice


class StopRequests(Protocol):
    fd: int
    """Readable while there is a request that has not been taken."""

    def take(self) -> bool:
        """Whether there was one to stop."""


class Backlog:
    def __init__(
        self, read: Callable[[], Iterator[Event]], feed: Callable[[list[Event]], None]
    ) -> None:
        self._read = read
        self._feed = feed
        self._batch: Iterator[Event] | None = None  # one that has been begun

    def __bool__(self) -> bool:
        return self._batch is not None

    def work(self, requests: StopRequests | None = None) -> None:
        """For one slice, or until a request comes."""
        batch = self._batch = self._batch or self._read()
        deadline = time.monotonic() + _SLICE_S
        look_due = time.monotonic() + _LOOK_INTERVAL_S
        while (now := time.monotonic()) < deadline:
            if requests and now > look_due:
                look_due = now + _LOOK_INTERVAL_S
                if readable([requests.fd]):
                    return
            events = list(islice(batch, _EVENTS_AT_ONCE))
            self._feed(events)
            if len(events) < _EVENTS_AT_ONCE:
                self._batch = None
                return

    def finish(self, requests: StopRequests | None) -> int:
        """Where that is slow, a further request gives it up. Returns the samples given up."""
        patient_until = time.monotonic() + _ECHO_S
        self._batch = chain(self._batch or (), self._read())
        while self._batch:
            if requests and requests.take() and time.monotonic() > patient_until:
                return self._give_up(self._batch)
            self.work()
        return 0

    def _give_up(self, batch: Iterator[Event]) -> int:
        """Only the stacks are dropped, so the totals stay right."""
        count = 0
        for event in batch:
            if isinstance(event, Sample) and not event.lost:
                count += 1
                self._feed([lost_samples(event.time, event.thread, 1, event.weight)])
            else:
                self._feed([event])
        return count
