"""Feeds a batch of events in slices of time, so that a slow batch does not delay a stop request."""

import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Protocol

from ebpfprof.events import Event, Sample, lost_samples
from ebpfprof.syscalls import readable

_SLICE_S = 0.2
_REQUEST_CHECK_S = 0.005
_EVENTS_AT_ONCE = 16
_REPEATED_SIGNAL_S = 1.0  # timeout(1) sends its signal twice, which counts as one request


class StopRequests(Protocol):
    fd: int
    """Readable while there is a request that has not been taken."""

    def take(self) -> bool:
        """Handles the waiting requests. Returns whether one of them was to stop."""


class BatchFeeder:
    """It is true while a batch is partly fed."""

    def __init__(
        self, read: Callable[[], Iterator[Event]], feed: Callable[[list[Event]], None]
    ) -> None:
        self._read = read
        self._feed = feed
        self._batch: Iterator[Event] | None = None  # partly fed

    def __bool__(self) -> bool:
        return self._batch is not None

    def feed_slice(self, requests: StopRequests | None = None) -> None:
        """Returns early when a request comes."""
        batch = self._batch = self._batch or self._read()
        deadline = time.monotonic() + _SLICE_S
        check_due = time.monotonic() + _REQUEST_CHECK_S
        while (now := time.monotonic()) < deadline:
            if requests and now > check_due:
                check_due = now + _REQUEST_CHECK_S
                if readable([requests.fd]):
                    return
            events = list(islice(batch, _EVENTS_AT_ONCE))
            self._feed(events)
            if len(events) < _EVENTS_AT_ONCE:
                self._batch = None
                return

    def finish(self, requests: StopRequests | None) -> int:
        """Feeds all that is left, unless another request comes. Returns the samples dropped."""
        ignore_until = time.monotonic() + _REPEATED_SIGNAL_S
        self._batch = chain(self._batch or (), self._read())
        while self._batch:
            if requests and requests.take() and time.monotonic() > ignore_until:
                return self._drop_stacks(self._batch)
            self.feed_slice()
        return 0

    def _drop_stacks(self, batch: Iterator[Event]) -> int:
        """The samples keep their weight, so the totals stay right."""
        count = 0
        for event in batch:
            if isinstance(event, Sample) and not event.lost:
                count += 1
                self._feed([lost_samples(event.time, event.thread, 1, event.weight)])
            else:
                self._feed([event])
        return count
