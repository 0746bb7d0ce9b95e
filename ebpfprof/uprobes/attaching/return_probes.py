"""Probes on return sites. They are added and removed one by one, on request from BPF."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from struct import Struct

from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.uprobes.attaching.files import Cookies, ProbedFile
from ebpfprof.uprobes.attaching.links import UprobeLinks, attach
from ebpfprof.uprobes.planning.trace_tables import ProbedInterval, ProbedIntervals

_REQUEST = Struct("=QII")
_SITES_PER_LINK = 256  # removing one site recreates its link
_MAX_GROUPS = 128  # in a process; each takes a descriptor


class _Group:
    """The return sites that share one link."""

    def __init__(self, file: ProbedFile, cookies: Cookies) -> None:
        self.file = file
        self.cookies = cookies
        self.descriptors: list[int] = []


class ReturnProbes:
    """Has its own lock, so that a removal does not wait while a large file is planned."""

    def __init__(self, links: UprobeLinks, probed_intervals: ProbedIntervals) -> None:
        self.probed_intervals = probed_intervals
        self._links = links
        self._groups: dict[int, list[_Group]] = {}
        self._is_paused = False
        self._lock = threading.RLock()

    def has(self, pid: int, offset: int) -> bool:
        with self._lock:
            return any(offset in group.cookies for group in self._groups.get(pid, ()))

    def add(self, pid: int, file: ProbedFile, cookies: Cookies) -> None:
        size = _SITES_PER_LINK if self._links.is_multi else 1
        with self._lock:
            new = [each for each in cookies.items() if not self.has(pid, each[0])]
            for first in range(0, len(new), size):
                if len(groups := self._groups.setdefault(pid, [])) < _MAX_GROUPS:
                    groups.append(_Group(file, dict(new[first : first + size])))
                    if not self._is_paused:
                        self._attach(pid, groups[-1])

    def inherit(self, pid: int, parent: int) -> None:
        with self._lock:
            for group in self._groups.get(parent, ()):
                self.add(pid, group.file, group.cookies)

    def remove(self, pid: int, number: int) -> None:
        """The other sites of its link get a new link first, so that they miss no hit."""
        with self._lock:
            for group in list(self._groups.get(pid, ())):
                rest = {at: c for at, c in group.cookies.items() if c >> 32 != number}
                if len(rest) == len(group.cookies):
                    continue
                has_rest = rest and group.descriptors
                kept = attach(self._links, pid, group.file, rest).descriptors if has_rest else []
                if kept:
                    group.cookies = {at: c for at, c in group.cookies.items() if at not in rest}
                self._detach(pid, group)
                group.cookies, group.descriptors = rest, kept
                if not rest:
                    self._groups[pid].remove(group)

    def set_paused(self, is_paused: bool) -> None:
        with self._lock:
            self._is_paused = is_paused
            for pid, groups in self._groups.items():
                for group in groups:
                    if is_paused:
                        self._detach(pid, group)
                    elif not group.descriptors:
                        self._attach(pid, group)

    def forget(self, pid: int, file: ProbedFile | None = None) -> None:
        """Removes the probes of a process, or only those in one file."""
        with self._lock:
            for group in self._groups.pop(pid, ()):
                if file in (None, group.file):
                    self._detach(pid, group)
                else:
                    self._groups.setdefault(pid, []).append(group)

    def _attach(self, pid: int, group: _Group) -> None:
        """If this fails, the calls that return there are counted as unseen."""
        attachment = attach(self._links, pid, group.file, group.cookies)
        group.descriptors = attachment.descriptors
        for offset in group.cookies if group.descriptors else ():
            by_offset = self.probed_intervals.setdefault(pid, {})
            by_offset.setdefault(offset, []).append(ProbedInterval(attachment.since))

    def _detach(self, pid: int, group: _Group) -> None:
        now, probed_intervals = time.monotonic_ns(), self.probed_intervals.get(pid, {})
        for offset in group.cookies:
            for interval in probed_intervals.get(offset, [])[-1:]:
                interval.until = min(interval.until, now)
        self._links.detach(group.descriptors)
        group.descriptors = []


class SiteRequests(WatcherThread):
    """Serves BPF's requests at once, since a hot return site slows the target until removed."""

    def __init__(
        self, ring: BpfRing, add: Callable[[int, int], None], remove: Callable[[int, int], None]
    ) -> None:
        super().__init__("site-requests", is_batch=True)
        self._ring = ring
        self._add = add
        self._remove = remove
        self._adder = ThreadPoolExecutor(1, "return-sites")  # adding is slow, and reads files
        self.watch(ring.fd, self._on_requests)

    def stop(self, timeout_s: float | None = None) -> None:
        """Waits without a limit, since the ring and the links are closed next."""
        super().stop(timeout_s)
        self._adder.shutdown(cancel_futures=True)

    def _on_requests(self) -> None:
        for address, pid, number in map(_REQUEST.unpack, self._ring.records()):
            if address:
                self._adder.submit(self._serve, self._add, pid, address)
            else:
                self._serve(self._remove, pid, number)

    def _serve(self, action: Callable[[int, int], None], pid: int, site: int) -> None:
        try:
            with suppress(OSError):  # the process has exited, or its file system has stalled
                action(pid, site)
        except Exception as error:
            self.fail(error)
