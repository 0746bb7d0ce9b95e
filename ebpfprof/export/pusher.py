"""Sends windows to one endpoint, without ever blocking the sampler.

submit ──► inbox ──► packer thread ──► spool ──► sender thread ──► server
"""

import hashlib
import os
import pkgutil
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import Exporter, RejectedError, RetryError
from ebpfprof.export.log import ThrottledLog
from ebpfprof.export.spool import Batch, Spool
from ebpfprof.store.window import ProfileWindow

MAX_WAITING_WINDOWS = 32

# Imported on demand, since some need protobuf.
_EXPORTERS = {
    "pyroscope": "ebpfprof.export.pyroscope:PyroscopeExporter",
    "parca": "ebpfprof.export.parca:ParcaExporter",
    "otlp": "ebpfprof.export.otlp:OtlpExporter",
    "clickhouse": "ebpfprof.export.clickhouse.writer:ClickHouseExporter",
}
# Pyroscope takes a request for each service, and since 2.0 answers only at its next flush.
_MAX_PARALLEL = {"pyroscope": 32}
_MIN_SPOOL_TIMEOUT_S = 5
_DISCONNECT_S = 0.1
Backoff = Callable[[int], float]  # seconds to wait after so many failures in a row
_MAX_BACKOFF_S = 60
_MAX_RETRY_AFTER_S = 900  # even if the server asks for more
_ATTEMPTS_AFTER_A_BUG = 3
_WAITING_PER_REQUEST = 8  # a short queue is sent one batch at a time


def jittered_backoff(failures: int) -> float:
    """The jitter keeps a fleet from returning to a restarted server all at once."""
    return min(1 << min(failures, 16), _MAX_BACKOFF_S) * random.uniform(0.5, 1)


class PushCounts(NamedTuple):
    """Counts of batches. A window that was lost before it was packed counts as one."""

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
        self._log = ThrottledLog(endpoint.name)
        folder = os.path.join(os.path.abspath(spool_root), folder_name(endpoint))
        self._spool = Spool(folder, spool_bytes, self._log)
        self._sender = Sender(endpoint, self._spool, self._log, backoff, delay_s)
        self._inbox: SimpleQueue[ProfileWindow | None] = SimpleQueue()  # None ends the packer
        self._overflows = self._pack_failures = 0  # each is written by one thread
        # Daemon threads, since a hung disk or DNS lookup cannot be interrupted.
        self._packing = threading.Thread(target=self._pack_all, name="packer", daemon=True)
        self._delivering = threading.Thread(target=self._sender.run, name="sender", daemon=True)
        self._packing.start()
        self._delivering.start()

    def submit(self, window: ProfileWindow) -> None:
        """Another thread reads the window, so it must not change any more."""
        self._inbox.put(window)
        if self._inbox.qsize() > MAX_WAITING_WINDOWS:
            with suppress(Empty):  # the packer has caught up meanwhile
                self._inbox.get_nowait()
                self._overflows += 1
                text = "windows come faster than they can be spooled: dropping the oldest"
                self._log.warn_rarely("inbox", text)

    def counts(self) -> PushCounts:
        sender, spool = self._sender, self._spool
        # Read first: a batch is counted before it leaves.
        queued, queued_bytes = len(spool), spool.size
        dropped = spool.dropped + self._overflows + self._pack_failures
        return PushCounts(
            sender.sent, sender.retried, sender.rejected, dropped, queued, queued_bytes
        )

    def close(self, timeout_s: float) -> None:
        """Exceeds the timeout only to finish spooling, and then by a few seconds at most."""
        deadline = time.monotonic() + timeout_s
        self._inbox.put(None)
        self._packing.join(max(timeout_s, _MIN_SPOOL_TIMEOUT_S))
        self._sender.finish(deadline)
        self._delivering.join(max(0, deadline - _DISCONNECT_S - time.monotonic()))
        self._sender.finish(0)
        self._sender.client.close()
        self._delivering.join(_DISCONNECT_S)
        if self._packing.is_alive():
            self._log.warn("the spool's disk does not answer: the last windows may be lost")
        elif self._spool.unsaved:
            self._log.warn(f"batches lost, neither spooled nor delivered: {self._spool.unsaved}")

    def _pack_all(self) -> None:
        while window := self._inbox.get():
            self._pack(window)
            del window  # frees it while this thread waits
        self._spool.save()

    def _pack(self, window: ProfileWindow) -> None:
        try:
            for batch in self._sender.exporter.pack(window):
                self._spool.put(batch)
        except Exception as error:  # a bug with one window must not stop later ones
            self._pack_failures += 1
            text = f"dropping a window, because of a bug in ebpfprof: {error!r}"
            self._log.warn_rarely("pack", text)
        self._sender.wake()


def check(endpoint: Endpoint) -> None:
    """Raises the ProfilerError that a Pusher would raise, without using the spool or the server."""
    _make_exporter(endpoint)
    HttpClient(endpoint).close()


def _make_exporter(endpoint: Endpoint) -> Exporter:
    try:
        exporter: Exporter = pkgutil.resolve_name(_EXPORTERS[endpoint.kind])(endpoint)
    except ValueError as error:
        raise ProfilerError(f"{endpoint.name}: {error}") from None
    return exporter


def folder_name(endpoint: Endpoint) -> str:
    """Depends on the tenant, so that one tenant's batches never reach another."""
    digest = hashlib.sha256(f"{endpoint.name} {endpoint.tenant}".encode()).hexdigest()
    return f"{endpoint.kind}-{digest[:16]}"


class Sender:
    """Delivers the spool's batches, oldest first, and decides when to retry."""

    def __init__(
        self, endpoint: Endpoint, spool: Spool, log: ThrottledLog, backoff: Backoff, delay_s: float
    ) -> None:
        self.exporter = _make_exporter(endpoint)
        self.client = HttpClient(endpoint)
        self._spool = spool
        self._log = log
        self._backoff = backoff
        self._delay_s = delay_s
        self._wakeup = threading.Event()
        self._finishing = threading.Event()
        self._deadline = float("inf")
        self._max_parallel = _MAX_PARALLEL.get(endpoint.kind, 1)
        self._parallel = 1  # how many batches the next attempt sends
        self._has_delivered = False  # in this attempt
        self._failures = 0
        self._suspect = ""  # the batch whose failures may be permanent
        self._suspect_failures = 0
        self._should_try_newer = self._newer_succeeded = False
        self._counts_lock = threading.Lock()
        self.sent = self.retried = self.rejected = 0

    def wake(self) -> None:
        self._wakeup.set()

    def finish(self, deadline: float) -> None:
        """`run` returns once the spool is empty, an attempt fails, or the deadline has passed."""
        self._deadline = deadline
        self._finishing.set()
        self._wakeup.set()

    def run(self) -> None:
        while time.monotonic() < self._deadline:
            self._wakeup.clear()
            is_last_round = self._finishing.is_set()
            if not self._spool:
                if is_last_round:
                    return
                self._wakeup.wait()
                self._finishing.wait(self._delay_s)
            elif (failure := self._attempt()) and (is_last_round or not self._pause(failure)):
                return

    def _attempt(self) -> RetryError | None:
        is_newer, self._should_try_newer = self._should_try_newer and len(self._spool) > 1, False
        borrowed = self._spool.any_newer() if is_newer else self._spool.oldest(self._parallel)
        try:
            with borrowed as batches:
                failures = self._send_all(batches)
        except OSError as error:
            failures = [RetryError(f"cannot read the spool: {error.strerror}")]
        self._newer_succeeded = is_newer and not failures
        if not failures:
            needed = len(self._spool) // _WAITING_PER_REQUEST
            self._parallel = max(min(2 * self._parallel, needed, self._max_parallel), 1)
            if self._has_delivered:
                self._failures = 0
                self._log.recovered("server", "delivering again")
            return None
        failure = max(failures, key=lambda each: each.after_s)
        self._parallel = 1
        self._failures += 1
        self.retried += len(failures)
        # After the deadline, we closed the connection ourselves.
        if time.monotonic() < self._deadline:
            reason = self.client.quote(str(failure))
            text = f"cannot deliver, and will keep trying: {reason}"
            self._log.warn_once("server", _topic(reason), text)
        return failure

    def _send_all(self, batches: list[Batch]) -> list[RetryError]:
        """Sends in parallel. Not with an executor, whose threads Python waits for at exit."""
        failures: list[RetryError] = []

        def send(batch: Batch) -> None:
            try:
                self._send(batch)
            except RetryError as error:
                failures.append(error)

        self._has_delivered = False
        others = [threading.Thread(target=send, args=[each], daemon=True) for each in batches[1:]]
        for thread in others:
            thread.start()
        for batch in batches[:1]:
            send(batch)
        for thread in others:
            thread.join()
        return failures

    def _send(self, batch: Batch) -> None:
        try:
            self._deliver(batch.content)
        except RejectedError as error:
            self._reject(str(error))
        except RetryError as error:
            if not self._should_give_up(batch, error):
                raise
            self._reject(str(error))
        else:
            self._has_delivered = True
            with self._counts_lock:
                self.sent += 1
        self._spool.remove(batch.name)

    def _deliver(self, content: bytes) -> None:
        try:
            self.exporter.deliver(content, self.client)
        except (RetryError, RejectedError):
            raise
        except Exception as error:  # a bug with one reply must not stop all delivery
            reason = f"a bug in ebpfprof: {error!r}"
            raise RetryError(reason, max_attempts=_ATTEMPTS_AFTER_A_BUG) from error

    def _should_give_up(self, batch: Batch, error: RetryError) -> bool:
        """An outage can look like a rejection, so a newer batch has to succeed first."""
        if error.max_attempts == 1:
            return True
        if (
            error.max_attempts is None
            or self._parallel > 1
            or not self._spool.is_oldest(batch.name)
        ):
            return False
        self._suspect_failures = self._suspect_failures + 1 if batch.name == self._suspect else 1
        self._suspect = batch.name
        is_used_up = self._suspect_failures >= error.max_attempts
        self._should_try_newer = is_used_up and not self._newer_succeeded
        return is_used_up and self._newer_succeeded

    def _reject(self, reason: str) -> None:
        reason = self.client.quote(reason)
        with self._counts_lock:
            text = f"dropping a batch that was refused: {reason}"
            self._log.warn_rarely(_topic(reason), text)
            self.rejected += 1

    def _pause(self, failure: RetryError) -> bool:
        """Waits before a retry. Returns False if the deadline comes first.

        `finish` ends our own backoff early, but not a wait that the server asked for.
        """
        asked_s = min(failure.after_s, _MAX_RETRY_AFTER_S)
        allowed_at = time.monotonic() + asked_s
        if self._finishing.wait(asked_s + self._backoff(self._failures)):
            if allowed_at >= self._deadline:
                return False
            time.sleep(max(0, allowed_at - time.monotonic()))
        return True


def _topic(reason: str) -> str:
    """Drops what follows the colon: ids, sizes and times, which differ with each attempt."""
    return reason.partition(":")[0]
