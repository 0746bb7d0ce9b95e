"""Where windows go: the local store, and each destination through its spool."""

import fcntl
import os
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from ebpfprof.agent.settings import Settings
from ebpfprof.errors import ProfilerError
from ebpfprof.fleet.push.endpoint import Endpoint
from ebpfprof.fleet.store.layout import DEFAULT_FOLDER
from ebpfprof.fleet.store.writer import Retention, StoreWriter
from ebpfprof.fleet.window import Window

if TYPE_CHECKING:
    from ebpfprof.fleet.push.pusher import Pusher

_FLUSH_S = 5
_RELOAD_S = 1
_SHARED_SPOOLS = 64


class Outlets:
    def __init__(self, settings: Settings) -> None:
        self.store: StoreWriter | None = None
        self.pushers: dict[str, Pusher] = {}  # replaced whole, for the listener reads it
        self._fixed = settings.fixed
        self._spool = ""
        self._in_use: list[tuple[Endpoint, int]] = []
        self._cleanup = ExitStack()
        with self._cleanup:
            if folder := settings.fixed.store:
                writer = StoreWriter(folder, _retention(settings))
                self.store = self._cleanup.enter_context(closing(writer))
            self.update(settings)
            self._cleanup = self._cleanup.pop_all()

    def update(self, settings: Settings) -> None:
        """Raises ProfilerError before it has changed anything."""
        if settings.endpoints or self.pushers:
            self._replace_pushers(settings)
        if self.store:
            self.store.retention = _retention(settings)

    def submit(self, window: Window) -> None:
        for outlet in (self.store, *self.pushers.values()):
            if outlet:
                outlet.submit(window)

    def close(self) -> None:
        with self._cleanup:
            _close(list(self.pushers.values()), _FLUSH_S)

    def _replace_pushers(self, settings: Settings) -> None:
        from ebpfprof.fleet.push.pusher import Pusher, check  # noqa: PLC0415 - it brings in HTTP

        for endpoint in settings.endpoints:
            check(endpoint)
        self._spool = self._spool or self._lock_spool()
        size = settings.spool_bytes
        # A request that is cut off may count twice, so a pusher goes on if it can. A certificate
        # may have changed behind its path.
        kept = {
            each.name: self.pushers[each.name]
            for each in settings.endpoints
            if (each, size) in self._in_use and not (each.ca_file or each.cert_file)
        }
        _close([p for name, p in self.pushers.items() if name not in kept], _RELOAD_S)
        self.pushers = {
            each.name: kept.get(each.name) or Pusher(each, self._spool, size)
            for each in settings.endpoints
        }
        self._in_use = [(each, size) for each in settings.endpoints]

    def _lock_spool(self) -> str:
        """Agents that were given no folder take the first of the shared ones that is free."""
        own = self._fixed.spool or (self._fixed.store and f"{self._fixed.store}/spool")
        folders = [own] if own else [f"{DEFAULT_FOLDER}/spool/{n}" for n in range(_SHARED_SPOOLS)]
        for folder in folders:
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                self._cleanup.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                reason = str(error.strerror).lower()
                raise ProfilerError(f"cannot spool in {folder}: {reason}; give --spool") from None
            return folder
        raise ProfilerError(f"another agent spools in {folders[0]}: give this one its own --spool")


def _close(pushers: list["Pusher"], patience_s: float) -> None:
    deadline = time.monotonic() + patience_s  # they all deliver meanwhile
    for pusher in pushers:
        pusher.close(max(deadline - time.monotonic(), 0))


def _retention(settings: Settings) -> Retention:
    return Retention(settings.retention_s, settings.store_bytes)
