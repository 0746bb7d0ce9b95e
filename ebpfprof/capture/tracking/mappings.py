"""Finds what a process had mapped at a sample, where the records that were passed on do not tell.

/proc is read after the sample, so it holds only for what has not been mapped in between.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import itemgetter
from struct import pack
from typing import NamedTuple

from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.rings.sideband import events_of
from ebpfprof.events import Executed, Exited, Forked, Mapped, MappingsLost, ProcessEvent, Sample
from ebpfprof.linux import procfs

_FOR_EVER = 1 << 62
_ALL_ADDRESSES = 1 << 57
_MAX_EARLY = 256


# MERGED: The latest side-band records of all processes, for those that become targets afterwards.


_MAX_BYTES = 2 << 20
_MAX_ANCESTORS = 8


class History:
    """The records are kept as they came, and decoded only when a process is asked for."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0

    def add(self, records: bytes) -> None:
        if records:
            self._chunks.append(records)
            self._size += len(records)

    def trim(self) -> None:
        """Between batches: the samples of a batch may need all of its records."""
        while self._size > _MAX_BYTES:
            self._size -= len(self._chunks.popleft())

    def recall(self, pid: int, since: int, until: int, depth: int = 0) -> list[ProcessEvent]:
        """From the exec that began its program. None, unless that lies between the two times."""
        number = pack("<i", pid)
        events = [e for chunk in self._chunks if number in chunk for e in events_of(chunk, pid)]
        later: list[ProcessEvent] = []
        for event in sorted(events, key=itemgetter(0))[::-1]:
            if not since <= event.time <= until:
                continue
            if isinstance(event, Executed):
                return [event, *reversed(later)]
            if isinstance(event, Forked) and event.parent != pid:
                inherited = self._inherited(event, since, depth)
                return [*inherited, *reversed(later)] if inherited else []
            # An exec that gains privileges is reported as an exit too.
            if not (isinstance(event, Exited) and event.tid == pid):
                later.append(event)
        return []

    def _inherited(self, fork: Forked, since: int, depth: int) -> list[ProcessEvent]:
        if depth == _MAX_ANCESTORS:
            return []
        events = self.recall(fork.parent, since, fork.time, depth + 1)
        return [e._replace(pid=fork.pid) for e in events if isinstance(e, Executed | Mapped)]


class _Snapshot(NamedTuple):
    events: list[ProcessEvent]
    initial_sp: int
    begun_at: int
    ended_at: int


class Descriptions:
    def __init__(
        self,
        targets: pid_filter.PidFilter,
        scope: int,
        history: History,
        upcoming: Callable[[int], list[ProcessEvent]],
    ) -> None:
        """`upcoming` gives a process's events that have not been passed on, up to now."""
        self.last_gap_end = 0  # no record has been missed since
        self._targets = targets
        self._scope = scope
        self._history = history
        self._upcoming = upcoming
        self._lock = threading.Lock()  # `meet` is the sentry's
        self._early: dict[int, _Snapshot] = {}

    def meet(self, pid: int) -> None:
        """At its first sample. It may be gone by the time that this is read."""
        with suppress(PermissionError):
            snapshot = _take_snapshot(pid, pid)
            with self._lock:
                if len(self._early) == _MAX_EARLY:
                    del self._early[next(iter(self._early))]
                self._early[pid] = snapshot

    def after_gap(self, sample: Sample) -> list[ProcessEvent]:
        """For a process that is known to run the same program as before."""
        if sample.time >= self.last_gap_end:
            with suppress(PermissionError):
                if events := self._from_proc(sample):
                    return events[1:]  # an exec would end its calls and free its heap
        return [MappingsLost(sample.time, sample.thread.pid, _FOR_EVER)]

    def anew(self, sample: Sample, has_missed_records: bool) -> list[ProcessEvent]:
        """For a process that has moved into the target's cgroup, or may have begun a program."""
        pid, at = sample.thread.pid, sample.time
        try:
            events = self._history.recall(pid, self.last_gap_end, at) or self._from_proc(sample)
        except PermissionError:
            return [Executed(at, pid), Mapped(at, pid, 0, _ALL_ADDRESSES, 0, 1, "[closed]")]
        if not events and has_missed_records:
            return [Executed(at, pid), MappingsLost(at, pid, _FOR_EVER)]
        return events

    def _from_proc(self, sample: Sample) -> list[ProcessEvent]:
        """They begin with an exec. There are none if the program has ended."""
        pid, at = sample.thread.pid, sample.time
        if not self._targets.of(pid):
            if self._scope == pid_filter.SCOPE_MARKED:
                return []  # its pid has passed to a process that is no target
            self._targets.set(pid, pid_filter.FAMILY)
        with self._lock:
            snapshot = self._early.pop(pid, None)
        if snapshot is None or snapshot.begun_at < at:
            snapshot = _take_snapshot(pid, sample.thread.tid)
        if not snapshot.events or snapshot.initial_sp != sample.initial_sp:
            return []
        between = [event for event in self._upcoming(pid) if event.time <= snapshot.ended_at]
        if any(map(_begins_a_program, between)):
            return []
        start, *events = (event._replace(time=at) for event in snapshot.events)
        if at < self.last_gap_end:
            return [start, *events, MappingsLost(at, pid, _FOR_EVER)]
        newer = sorted((each.start, each.end) for each in between if isinstance(each, Mapped))
        described: list[ProcessEvent] = [start, MappingsLost(at, pid, snapshot.ended_at)]
        for event in events:
            described += _outside(event, newer) if isinstance(event, Mapped) else [event]
        return described


def _take_snapshot(pid: int, tid: int) -> _Snapshot:
    begun_at = time.monotonic_ns()
    events = procfs.snapshot(pid, begun_at)
    initial_sp = procfs.initial_sp(tid) or procfs.initial_sp(pid)
    return _Snapshot(events, initial_sp, begun_at, time.monotonic_ns())


def _begins_a_program(event: ProcessEvent) -> bool:
    return isinstance(event, Executed) or (isinstance(event, Forked) and event.parent != event.pid)


def _outside(mapped: Mapped, spans: list[tuple[int, int]]) -> Iterator[Mapped]:
    """What the spans, which are sorted, leave of a mapping."""
    start = mapped.start
    for low, high in [*spans, (mapped.end, mapped.end)]:
        if start < (end := min(low, mapped.end)):
            offset = mapped.file_offset + start - mapped.start
            yield mapped._replace(start=start, end=end, file_offset=offset)
        start = max(start, high)


