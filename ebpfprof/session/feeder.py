"""Feeds a batch of events in slices of time, so that a slow batch does not delay a stop request."""

# Compiled with mypyc.

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Final, Protocol

from ebpfprof.events import Event, Sample, lost_samples
from ebpfprof.syscalls import readable

_SLICE_S: Final = 0.2
_REQUEST_CHECK_S: Final = 0.005
_EVENTS_AT_ONCE: Final = 16
_REPEATED_SIGNAL_S: Final = 1.0  # timeout(1) sends its signal twice, which counts as one request


class StopRequests(Protocol):
    fd: int
    """Readable while there is a request that has not been taken."""

    def take(self) -> bool:
        """Handles the waiting requests. Returns whether one of them was to stop."""


class BatchFeeder:
    """It is true while a batch is partly fed."""

    def __init__(
        self, read: Callable[[], Iterator[Event]], feed: Callable[[Iterable[Event]], None]
    ) -> None:
        self._read = read
        self._feed = feed
        self._batch: Iterator[Event] | None = None  # partly fed

    def __bool__(self) -> bool:
        return self._batch is not None

    def feed_slice(self, requests: StopRequests | None = None) -> None:
        """Returns early when a request comes."""
        self._batch = self._batch or self._read()
        self._feed(self._slice(self._batch, requests))

    def finish(self, requests: StopRequests | None) -> int:
        """Feeds all that is left, unless another request comes. Returns the samples dropped."""
        ignore_until = time.monotonic() + _REPEATED_SIGNAL_S
        self._batch = chain(self._batch or (), self._read())
        while self._batch:
            if requests and requests.take() and time.monotonic() > ignore_until:
                return self._drop_stacks(self._batch)
            self.feed_slice()
        return 0

    def _slice(self, batch: Iterator[Event], requests: StopRequests | None) -> Iterator[Event]:
        """Never reads ahead, since that would give back the memory of the current sample."""
        started = time.monotonic()
        check_due = started + _REQUEST_CHECK_S
        for count, event in enumerate(batch, 1):
            yield event
            if count % _EVENTS_AT_ONCE == 0 and (now := time.monotonic()) > check_due:
                check_due = now + _REQUEST_CHECK_S
                if now > started + _SLICE_S or (requests and readable([requests.fd])):
                    return
        self._batch = None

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
