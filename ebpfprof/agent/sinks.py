"""Sends windows to the local store, and to each destination through its spool."""

import glob
import logging
import os
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from ebpfprof import sudo
from ebpfprof.agent.settings import AgentSettings
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.store.files import FolderLock
from ebpfprof.store.layout import DEFAULT_FOLDER
from ebpfprof.store.retention import Retention
from ebpfprof.store.window import ProfileWindow
from ebpfprof.store.writer import StoreWriter

if TYPE_CHECKING:
    from ebpfprof.export.pusher import Pusher

_CLOSE_TIMEOUT_S = 5
_MAX_DELAY_S = 60
_RELOAD_TIMEOUT_S = 1
_SHARED_SPOOLS = 64

_log = logging.getLogger(__name__)


class Sinks:
    def __init__(self, settings: AgentSettings) -> None:
        self.store: StoreWriter | None = None
        self.pushers: dict[str, Pusher] = {}  # replaced, never changed: the listener reads it
        self._fixed = settings.fixed
        self._spool = ""
        self._setups: dict[str, object] = {}  # a reload replaces a pusher if its setup changes
        self._cleanup = ExitStack()
        with self._cleanup:
            if folder := settings.fixed.store:
                writer = StoreWriter(folder, _retention(settings))
                self.store = self._cleanup.enter_context(closing(writer))
            self.check(settings)
            self.update(settings)
            self._cleanup = self._cleanup.pop_all()

    def check(self, settings: AgentSettings) -> None:
        """Raises the ProfilerError that `update` would raise, without changing any sink."""
        if not settings.endpoints:
            if not self.store:
                raise ProfilerError("no destination is left: keep a push, or restart with a store")
            return
        from ebpfprof.export import pusher  # noqa: PLC0415 - imports HTTP

        for endpoint in settings.endpoints:
            pusher.check(endpoint)
        self._spool = self._spool or self._lock_spool()
        for endpoint in settings.endpoints:
            with _spool_errors(folder := os.path.join(self._spool, pusher.folder_name(endpoint))):
                sudo.make_folders(folder, 0o700)

    def update(self, settings: AgentSettings) -> None:
        """Applies settings that have passed `check`."""
        if self.store:
            self.store.retention = _retention(settings)
        setups: dict[str, object] = {
            each.name: (each, settings.spool_bytes, _certificates(each))
            for each in settings.endpoints
        }
        # Keep unchanged pushers: a request that is interrupted may be counted twice.
        before = self.pushers
        self.pushers = {n: p for n, p in before.items() if self._setups[n] == setups.get(n)}
        _close([p for n, p in before.items() if n not in self.pushers], _RELOAD_TIMEOUT_S)
        self._setups = setups
        for endpoint in [each for each in settings.endpoints if each.name not in self.pushers]:
            from ebpfprof.export.pusher import Pusher  # noqa: PLC0415

            # All hosts end their windows at the same moments, and must not all push then.
            delay_s = random.uniform(0, min(settings.interval_s, _MAX_DELAY_S))
            pusher = Pusher(endpoint, self._spool, settings.spool_bytes, delay_s=delay_s)
            self.pushers = self.pushers | {endpoint.name: pusher}
        if self._spool:
            self._warn_of_orphaned_batches(settings)

    def submit(self, window: ProfileWindow) -> None:
        for sink in (self.store, *self.pushers.values()):
            if sink:
                sink.submit(window)

    def close(self) -> None:
        with self._cleanup:
            _close(list(self.pushers.values()), _CLOSE_TIMEOUT_S)

    def _warn_of_orphaned_batches(self, settings: AgentSettings) -> None:
        """They may belong to another tenant, so only the user can decide where they go."""
        from ebpfprof.export.pusher import folder_name  # noqa: PLC0415

        in_use = {folder_name(endpoint) for endpoint in settings.endpoints}
        waiting = Counter(map(os.path.dirname, glob.iglob("*/*.parcel", root_dir=self._spool)))
        for name in sorted(waiting.keys() - in_use):
            _log.warning(
                "%s has batches for a former destination (%d): delete it, or stop the agent and "
                "move them into the new destination's folder.",
                *(os.path.join(self._spool, name), waiting[name]),
            )

    def _lock_spool(self) -> str:
        """An agent without a folder of its own takes the first free shared one."""
        own = self._fixed.spool or (self._fixed.store and f"{self._fixed.store}/spool")
        folders = [own] if own else [f"{DEFAULT_FOLDER}/spool/{n}" for n in range(_SHARED_SPOOLS)]
        for folder in folders:
            with _spool_errors(folder), suppress(BlockingIOError):
                sudo.make_folders(folder, 0o700)
                self._cleanup.enter_context(closing(FolderLock(folder)))
                return folder
        raise ProfilerError(f"another agent spools in {folders[0]}: give this one its own --spool")


@contextmanager
def _spool_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = reason_of(error)
        raise ProfilerError(f"cannot spool in {folder}: {reason}; give another --spool") from None


def _certificates(endpoint: Endpoint) -> list[bytes]:
    """The files can change while their paths do not."""
    contents = []
    for path in filter(None, (endpoint.ca_file, endpoint.cert_file)):
        with suppress(OSError), open(path, "rb") as file:
            contents.append(file.read())
    return contents


def _close(pushers: list["Pusher"], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s  # the pushers deliver in parallel
    for pusher in pushers:
        pusher.close(max(deadline - time.monotonic(), 0))


def _retention(settings: AgentSettings) -> Retention:
    return Retention(settings.retention_s, settings.store_bytes)
