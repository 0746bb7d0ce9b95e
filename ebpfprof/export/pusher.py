"""Gets windows to one endpoint, without ever making the sampler wait.

submit ──► inbox ──► packer thread ──► spool ──► courier thread ──► server
"""

import hashlib
import importlib
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import Exporter, RejectedError, RetryError
from ebpfprof.export.log import ThrottledLog
from ebpfprof.export.spool import Batch, Spool
from ebpfprof.store.window import ProfileWindow

MOST_WAITING_WINDOWS = 32

_DIALECTS = {
    "pyroscope": "ebpfprof.export.pyroscope",
    "parca": "ebpfprof.export.parca",
    "otlp": "ebpfprof.export.otlp",
    "clickhouse": "ebpfprof.export.clickhouse.writer",
}
# Pyroscope takes a request for each service, and since 2.0 answers only at its next flush.
_MOST_AT_ONCE = {"pyroscope": 32}
_LEAST_DISK_PATIENCE_S = 5
_HANGING_UP_S = 0.1


class PushCounts(NamedTuple):
    """Of parcels. A window that was lost before it was packed counts as one."""

    sent: int
    retried: int
    rejected: int
    dropped: int
    queued: int
    queued_bytes: int


class Pusher:
    def __init__(
        self,
        endpoint: Endpoint,
        spool_root: str,
        spool_bytes: int,
        backoff: Backoff = jittered_backoff,
        delay_s: float = 0,
    ) -> None:
        """A window waits in the spool for `delay_s` before it is sent."""
        self._notices = ThrottledLog(endpoint.name)
        self._dialect = _dialect(endpoint)
        self._client = HttpClient(endpoint)
        folder = os.path.join(os.path.abspath(spool_root), folder_name(endpoint))
        self._spool = Spool(folder, spool_bytes, self._notices)
        at_once = _MOST_AT_ONCE.get(endpoint.kind, 1)
        self._courier = Sender(
            self._spool, self._dialect, self._client, self._notices, backoff, at_once, delay_s
        )
        self._inbox: deque[ProfileWindow] = deque()
        self._inbox_changed = threading.Condition()
        self._closed = False
        self._lost_windows = 0
        # Daemons, since nothing can interrupt a hung disk or a name's look-up.
        self._packing = threading.Thread(target=self._pack_all, name="packer", daemon=True)
        self._delivering = threading.Thread(target=self._courier.run, name="courier", daemon=True)
        self._packing.start()
        self._delivering.start()

    def submit(self, window: ProfileWindow) -> None:
        """Another thread reads the window, so it must not change any more."""
        with self._inbox_changed:
            assert not self._closed
            self._inbox.append(window)
            self._inbox_changed.notify()
            if len(self._inbox) <= MOST_WAITING_WINDOWS:
                return
            self._inbox.popleft()
            self._lost_windows += 1
        text = "windows come faster than they can be spooled: dropping the oldest"
        self._notices.warn_rarely("inbox", text)

    def counts(self) -> PushCounts:
        courier, spool = self._courier, self._spool
        queued, queued_bytes = len(spool), spool.size  # first: a parcel is counted, then leaves
        dropped = spool.dropped + self._lost_windows
        return PushCounts(
            courier.sent, courier.retried, courier.rejected, dropped, queued, queued_bytes
        )

    def close(self, patience_s: float) -> None:
        """It outlasts its patience only to finish spooling, and then by a few seconds at most."""
        deadline = time.monotonic() + patience_s
        with self._inbox_changed:
            self._closed = True
            self._inbox_changed.notify()
        self._packing.join(max(patience_s, _LEAST_DISK_PATIENCE_S))
        self._courier.finish(deadline)
        self._delivering.join(max(0, deadline - _HANGING_UP_S - time.monotonic()))
        self._courier.finish(0)
        self._client.close()
        self._delivering.join(_HANGING_UP_S)
        if self._packing.is_alive():
            self._notices.warn("the spool's disk does not answer: the last windows may be lost")
        elif self._spool.held:
            self._notices.warn(f"parcels lost, neither spooled nor delivered: {self._spool.held}")

    def _pack_all(self) -> None:
        while self._pack_next():
            pass
        self._spool.save()

    def _pack_next(self) -> bool:
        with self._inbox_changed:
            self._inbox_changed.wait_for(lambda: self._inbox or self._closed)
            if not self._inbox:
                return False
            window = self._inbox.popleft()
        try:
            for parcel in self._dialect.pack(window):
                self._spool.put(parcel)
        except Exception as error:  # one strange window must not cost those after it
            with self._inbox_changed:
                self._lost_windows += 1
            self._notices.warn_rarely(
                "pack", f"dropping a window, for a bug in ebpfprof: {error!r}"
            )
        self._courier.wake()
        return True


def check(endpoint: Endpoint) -> None:
    """Raises the ProfilerError that a Pusher would, and touches neither spool nor server."""
    _dialect(endpoint)
    HttpClient(endpoint).close()


def _dialect(endpoint: Endpoint) -> Exporter:
    try:
        dialect: Exporter = importlib.import_module(_DIALECTS[endpoint.kind]).dialect(endpoint)
    except ValueError as error:
        raise ProfilerError(f"{endpoint.name}: {error}") from None
    return dialect


def folder_name(endpoint: Endpoint) -> str:
    """The tenant is part of it, so that one tenant's parcels never reach another."""
    digest = hashlib.sha256(f"{endpoint.name} {endpoint.tenant}".encode()).hexdigest()
    return f"{endpoint.kind}-{digest[:16]}"


# MERGED: Takes parcels from a spool to a server, oldest first, and decides when to try again.


Backoff = Callable[[int], float]  # seconds to wait after so many failures in a row

_LONGEST_BACKOFF_S = 60
_LONGEST_PAUSE_S = 900  # whatever the server asks for
_ATTEMPTS_AFTER_A_BUG = 3
_WAITING_PER_REQUEST = 8  # a short queue goes one parcel at a time


def jittered_backoff(failures: int) -> float:
    """The jitter keeps a fleet from returning to a restarted server all at once."""
    return min(1 << min(failures, 16), _LONGEST_BACKOFF_S) * random.uniform(0.5, 1)


class Sender:
    def __init__(
        self,
        spool: Spool,
        dialect: Exporter,
        client: HttpClient,
        notices: ThrottledLog,
        backoff: Backoff,
        most_at_once: int,
        delay_s: float,
    ) -> None:
        self._spool = spool
        self._dialect = dialect
        self._client = client
        self._notices = notices
        self._backoff = backoff
        self._delay_s = delay_s
        self._news = threading.Event()
        self._finishing = threading.Event()
        self._deadline = float("inf")
        self._most_at_once = most_at_once
        self._width = 1  # how many parcels the next attempt sends
        self._has_delivered = False  # in this attempt
        self._failures = 0
        self._suspect = ""  # the parcel whose failures may be refusals in disguise
        self._strikes = 0
        self._is_probe_due = self._others_get_through = False
        self._counting = threading.Lock()
        self.sent = self.retried = self.rejected = 0

    def wake(self) -> None:
        self._news.set()

    def finish(self, deadline: float) -> None:
        """`run` returns once the spool is empty, an attempt fails, or the deadline has passed."""
        self._deadline = deadline
        self._finishing.set()
        self._news.set()

    def run(self) -> None:
        while time.monotonic() < self._deadline:
            self._news.clear()
            is_last_round = self._finishing.is_set()
            if not self._spool:
                if is_last_round:
                    return
                self._news.wait()
                self._finishing.wait(self._delay_s)
            elif (failure := self._attempt()) and (is_last_round or not self._pause(failure)):
                return

    def _attempt(self) -> RetryError | None:
        is_probe, self._is_probe_due = self._is_probe_due and len(self._spool) > 1, False
        try:
            with self._spool.any_newer() if is_probe else self._spool.oldest(self._width) as lent:
                failures = self._settle_all(lent)
        except OSError as error:
            failures = [RetryError(f"cannot read the spool: {error.strerror}")]
        self._others_get_through = is_probe and not failures
        if not failures:
            needed = len(self._spool) // _WAITING_PER_REQUEST
            self._width = max(min(2 * self._width, needed, self._most_at_once), 1)
            if self._has_delivered:
                self._failures = 0
                self._notices.recovery("server", "delivering again")
            return None
        failure = max(failures, key=lambda each: each.after_s)
        self._width = 1
        self._failures += 1
        self.retried += len(failures)
        if time.monotonic() < self._deadline:  # else it was we who hung up
            reason = self._client.quote(str(failure))
            text = f"cannot deliver, and will keep trying: {reason}"
            self._notices.trouble("server", _gist(reason), text)
        return failure

    def _settle_all(self, parcels: list[Batch]) -> list[RetryError]:
        """At the same time. An executor's threads would be waited for at exit."""
        failures: list[RetryError] = []

        def settle(parcel: Batch) -> None:
            try:
                self._settle(parcel)
            except RetryError as error:
                failures.append(error)

        self._has_delivered = False
        others = [threading.Thread(target=settle, args=[each], daemon=True) for each in parcels[1:]]
        for thread in others:
            thread.start()
        for parcel in parcels[:1]:
            settle(parcel)
        for thread in others:
            thread.join()
        return failures

    def _settle(self, parcel: Batch) -> None:
        try:
            self._deliver(parcel.content)
        except RejectedError as error:
            self._reject(str(error))
        except RetryError as error:
            if not self._is_hopeless(parcel, error):
                raise
            self._reject(str(error))
        else:
            self._has_delivered = True
            with self._counting:
                self.sent += 1
        self._spool.remove(parcel.name)

    def _deliver(self, content: bytes) -> None:
        try:
            self._dialect.deliver(content, self._client)
        except (RetryError, RejectedError):
            raise
        except Exception as error:  # one strange reply must not end all delivery
            reason = f"a bug in ebpfprof: {error!r}"
            raise RetryError(reason, most_attempts=_ATTEMPTS_AFTER_A_BUG) from error

    def _is_hopeless(self, parcel: Batch, error: RetryError) -> bool:
        """An outage can look like a refusal, so another parcel has to get through first."""
        if error.most_attempts == 1:
            return True
        if error.most_attempts is None or self._width > 1 or not self._spool.is_oldest(parcel.name):
            return False
        self._strikes = self._strikes + 1 if parcel.name == self._suspect else 1
        self._suspect = parcel.name
        is_used_up = self._strikes >= error.most_attempts
        self._is_probe_due = is_used_up and not self._others_get_through
        return is_used_up and self._others_get_through

    def _reject(self, reason: str) -> None:
        reason = self._client.quote(reason)
        with self._counting:
            text = f"dropping a parcel that was refused: {reason}"
            self._notices.warn_rarely(_gist(reason), text)
            self.rejected += 1

    def _pause(self, failure: RetryError) -> bool:
        """Finishing cuts our own backoff short, but not the server's. False if time is up."""
        asked_s = min(failure.after_s, _LONGEST_PAUSE_S)
        allowed_at = time.monotonic() + asked_s
        if self._finishing.wait(asked_s + self._backoff(self._failures)):
            if allowed_at >= self._deadline:
                return False
            time.sleep(max(0, allowed_at - time.monotonic()))
        return True


def _gist(reason: str) -> str:
    """What follows the colon has ids, sizes and times, which differ with each attempt."""
    return reason.partition(":")[0]
