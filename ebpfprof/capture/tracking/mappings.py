"""Recovers what a process had mapped at a sample, when the events so far do not say.

That happens after sideband records were lost, and when a process moves into the target's cgroup.
/proc is read after the sample, so it is valid only for what has not been mapped in between.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.capture.bpf.pid_filter import FAMILY, NEEDED, SCOPE_MARKED, PidFilter
from ebpfprof.capture.rings.sideband import SidebandQueue
from ebpfprof.events import Executed, Exited, Forked, Mapped, MappingsLost, ProcessEvent, Sample
from ebpfprof.linux import procfs
from ebpfprof.process.space import FOREVER
from ebpfprof.process.table import put_bounded, starts_a_run

MAX_ANCESTORS = 8

_ALL_ADDRESSES = 1 << 57
_MAX_EARLY_SNAPSHOTS = 256


class _Snapshot(NamedTuple):
    events: list[ProcessEvent]
    initial_sp: int
    begun_at: int
    ended_at: int


class MappingRecovery:
    """Makes the missing process events, from the sideband's history or from /proc."""

    def __init__(self, sideband: SidebandQueue, targets: PidFilter, scope: int) -> None:
        self._sideband = sideband
        self._targets = targets
        self._scope = scope
        self._lock = threading.Lock()
        self._early_snapshots: dict[int, _Snapshot] = {}

    def on_new_process(self, pid: int) -> None:
        """Runs on the watcher thread, at the first sample of a process that has moved in."""
        with suppress(PermissionError):
            snapshot = _take_snapshot(pid, pid)
            with self._lock:
                put_bounded(self._early_snapshots, pid, snapshot, _MAX_EARLY_SNAPSHOTS)

    def of_same_program(self, sample: Sample) -> list[ProcessEvent]:
        """For a process that still runs the program that it ran before a gap."""
        if sample.time >= self._sideband.gaps.latest_end:
            with suppress(PermissionError):
                if events := self._from_proc(sample):
                    return events[1:]  # the exec would end its traced calls and free its heap
        return [MappingsLost(sample.time, sample.thread.pid, FOREVER)]

    def of_new_program(self, sample: Sample, has_missed_records: bool) -> list[ProcessEvent]:
        """For a process that has moved into the target's cgroup, or may have called exec."""
        pid, at = sample.thread.pid, sample.time
        try:
            events = self._from_history(pid, at) or self._from_proc(sample)
        except PermissionError:
            return [Executed(at, pid), Mapped(at, pid, 0, _ALL_ADDRESSES, 0, 1, "[closed]")]
        if not events and has_missed_records:
            return [Executed(at, pid), MappingsLost(at, pid, FOREVER)]
        return events

    def _from_history(self, pid: int, until: int, depth: int = 0) -> list[ProcessEvent]:
        """Returns the events since the program's exec, or none if that is before the last gap."""
        later: list[ProcessEvent] = []
        for event in reversed(self._sideband.history.events_of(pid)):
            if not self._sideband.gaps.latest_end <= event.time <= until:
                continue
            if isinstance(event, Executed):
                return [event, *reversed(later)]
            if isinstance(event, Forked) and event.parent != pid:
                inherited = self._inherited(event, depth) if depth < MAX_ANCESTORS else []
                return [*inherited, *reversed(later)] if inherited else []
            # An exec that gains privileges is also reported as an exit.
            if not (isinstance(event, Exited) and event.tid == pid):
                later.append(event)
        return []

    def _inherited(self, fork: Forked, depth: int) -> list[ProcessEvent]:
        events = self._from_history(fork.parent, fork.time, depth + 1)
        return [e._replace(pid=fork.pid) for e in events if isinstance(e, Executed | Mapped)]

    def _from_proc(self, sample: Sample) -> list[ProcessEvent]:
        """Returns events that begin with an exec, or none if the program has ended."""
        pid, at = sample.thread.pid, sample.time
        if not self._targets.of(pid):
            if self._scope == SCOPE_MARKED:
                return []  # the pid now belongs to a process that is not a target
            self._targets.set(pid, FAMILY | NEEDED)
        with self._lock:
            snapshot = self._early_snapshots.pop(pid, None)
        if snapshot is None or snapshot.begun_at < at:
            snapshot = _take_snapshot(pid, sample.thread.tid)
        if not snapshot.events or snapshot.initial_sp != sample.initial_sp:
            return []
        between = [e for e in self._sideband.upcoming(pid) if e.time <= snapshot.ended_at]
        if any(map(starts_a_run, between)):
            return []
        executed, *events = (event._replace(time=at) for event in snapshot.events)
        if at < self._sideband.gaps.latest_end:
            return [executed, *events, MappingsLost(at, pid, FOREVER)]
        newer = sorted((each.start, each.end) for each in between if isinstance(each, Mapped))
        recovered: list[ProcessEvent] = [executed, MappingsLost(at, pid, snapshot.ended_at)]
        for event in events:
            recovered += _parts_outside(event, newer) if isinstance(event, Mapped) else [event]
        return recovered


def _take_snapshot(pid: int, tid: int) -> _Snapshot:
    begun_at = time.monotonic_ns()
    events = procfs.snapshot(pid, begun_at)
    initial_sp = procfs.initial_sp(tid) or procfs.initial_sp(pid)
    return _Snapshot(events, initial_sp, begun_at, time.monotonic_ns())


def _parts_outside(mapped: Mapped, sorted_spans: list[tuple[int, int]]) -> Iterator[Mapped]:
    start = mapped.start
    for low, high in [*sorted_spans, (mapped.end, mapped.end)]:
        if start < (end := min(low, mapped.end)):
            offset = mapped.file_offset + start - mapped.start
            yield mapped._replace(start=start, end=end, file_offset=offset)
        start = max(start, high)
