"""Finds what a process had mapped at a sample, where the records that were passed on do not tell.

/proc is read after the sample, so it holds only for what has not been mapped in between.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.capture import pid_filter
from ebpfprof.capture.history import History
from ebpfprof.events import Executed, Forked, Mapped, MappingsLost, ProcessEvent, Sample
from ebpfprof.linux import procfs

_FOR_EVER = 1 << 62
_ALL_ADDRESSES = 1 << 57
_MAX_EARLY = 256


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
