"""Gets windows to one endpoint, without ever making the sampler wait.

submit ──► inbox ──► packer thread ──► spool ──► courier thread ──► server
"""

import hashlib
import importlib
import os
import threading
import time
from collections import deque
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.courier import Backoff, Courier, jittered_backoff
from ebpfprof.export.dialect import Dialect
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.notices import Notices
from ebpfprof.export.spool import Spool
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
        self._notices = Notices(endpoint.name)
        self._dialect = _dialect(endpoint)
        self._client = HttpClient(endpoint)
        folder = os.path.join(os.path.abspath(spool_root), folder_name(endpoint))
        self._spool = Spool(folder, spool_bytes, self._notices)
        at_once = _MOST_AT_ONCE.get(endpoint.kind, 1)
        self._courier = Courier(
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


def _dialect(endpoint: Endpoint) -> Dialect:
    try:
        dialect: Dialect = importlib.import_module(_DIALECTS[endpoint.kind]).dialect(endpoint)
    except ValueError as error:
        raise ProfilerError(f"{endpoint.name}: {error}") from None
    return dialect


def folder_name(endpoint: Endpoint) -> str:
    """The tenant is part of it, so that one tenant's parcels never reach another."""
    digest = hashlib.sha256(f"{endpoint.name} {endpoint.tenant}".encode()).hexdigest()
    return f"{endpoint.kind}-{digest[:16]}"
