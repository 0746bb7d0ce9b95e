"""What the later stages have been told of each process, so that no sample comes unannounced."""

from typing import Final

from ebpfprof.capture import marks, procfs
from ebpfprof.capture.cgroups.places import Places, most_telling
from ebpfprof.events import (
    NO_USER_STACK,
    Executed,
    Exited,
    Forked,
    Mapped,
    Placed,
    ProcessEvent,
    Sample,
)
from ebpfprof.native import i64

_MAX_DEPARTED: Final = 1024
_MAX_ANCESTORS: Final = 8
_FOR_EVER: Final = 1 << 62
_ALL_ADDRESSES: Final = 1 << 57


class _Process:
    def __init__(self, parent: int) -> None:
        self.parent = parent
        self.described_at: i64 = -1  # since when all its mappings have been told
        self.initial_sp: i64 = 0  # tells one run of a program from the next; 0 until a sample shows
        self.cgroup = ""
        self.cgroup_id: i64 = 0
        self.placed_until: i64 = 0


class Roster:
    """It sees the events in time order, as the later stages do."""

    def __init__(self, targets: marks.Marks, scope: int, places: Places) -> None:
        self.gap_end: i64 = 0  # before this time, records may have been missed
        self.v1_place_lasts_ns: i64 = 1_000_000_000  # or until an exec
        self._targets = targets
        self._scope = scope
        self._places = places
        self._living: dict[int, _Process] = {}
        self._departed: dict[int, _Process] = {}  # exit goes on for a while after its record

    def pids(self) -> list[int]:
        return list(self._living)

    def note(self, event: ProcessEvent) -> ProcessEvent:
        if isinstance(event, Mapped):
            return event
        pid = event.pid
        if isinstance(event, Executed):
            process = self._living.setdefault(pid, _Process(0))
            process.described_at, process.initial_sp, process.placed_until = event.time, 0, 0
        elif isinstance(event, Forked) and event.parent != pid:
            child = self._living[pid] = _Process(event.parent)
            if parent := self._find(event.parent):
                child.described_at, child.initial_sp = parent.described_at, parent.initial_sp
        elif isinstance(event, Exited) and event.tid == pid and pid in self._living:
            if len(self._departed) == _MAX_DEPARTED:
                del self._departed[next(iter(self._departed))]
            self._departed[pid] = self._living.pop(pid)
        return event

    def has_introduced(self, sample: Sample) -> bool:
        process = self._find(sample.thread.pid)
        return (
            process is not None
            and self._is_described(process, sample)
            and process.cgroup_id == sample.cgroup_id
            and sample.time < process.placed_until
        )

    def introduce(self, sample: Sample) -> list[ProcessEvent]:
        """The events that have to come before this sample."""
        pid, events = sample.thread.pid, []
        process = self._find(pid)
        if process is None:
            process = self._living[pid] = _Process(0)
        if not self._is_described(process, sample):
            events = self._describe(sample)
            if not events and self.gap_end and process.initial_sp not in (0, sample.initial_sp):
                events = [Executed(sample.time, pid)]  # no mappings are better than the last ones
            process.described_at, process.initial_sp = sample.time, sample.initial_sp
        if process.cgroup_id != sample.cgroup_id or sample.time >= process.placed_until:
            cgroup = self._cgroup_of(sample)
            if cgroup != process.cgroup:
                events.append(Placed(sample.time, pid, cgroup))
            process.cgroup, process.cgroup_id = cgroup, sample.cgroup_id
            has_v1 = self._places.has_v1
            process.placed_until = sample.time + self.v1_place_lasts_ns if has_v1 else _FOR_EVER
        return events

    def farewells(self, time: int) -> list[ProcessEvent]:
        """Events that end the processes that are gone by now, in case their exits were missed."""
        events: list[ProcessEvent] = []
        for pid in self._living.keys() - procfs.process_ids():
            events += [Executed(time, pid), Exited(time, pid, pid)]
        return events

    def _find(self, pid: int) -> _Process | None:
        return self._living.get(pid) or self._departed.get(pid)

    def _is_described(self, process: _Process, sample: Sample) -> bool:
        if sample.machine == NO_USER_STACK:
            return True
        process.initial_sp = process.initial_sp or sample.initial_sp
        needed = self.gap_end if sample.time >= self.gap_end else 0
        return process.described_at >= needed and process.initial_sp == sample.initial_sp

    def _describe(self, sample: Sample) -> list[ProcessEvent]:
        """A stranger: it has moved into the target's cgroup, or its records were lost."""
        pid, time = sample.thread.pid, sample.time
        if not self._targets.of(pid):
            if self._scope == marks.SCOPE_MARKED:
                return []  # its pid has passed to a process that is no target
            self._targets.set(pid, marks.FAMILY)
        try:
            events = procfs.snapshot(pid, time)
        except PermissionError:
            return [Executed(time, pid), Mapped(time, pid, 0, _ALL_ADDRESSES, 0, 1, "[closed]")]
        return events if procfs.initial_sp(sample.thread.tid) == sample.initial_sp else []

    def _cgroup_of(self, sample: Sample) -> str:
        """What its id does not tell comes from /proc: of the thread, or of its nearest ancestor."""
        unified = self._places.path_of(sample.cgroup_id)
        if unified and not self._places.has_v1:
            return unified
        paths, pid = self._places.paths_of(sample.thread.tid), sample.thread.pid
        for _ in range(_MAX_ANCESTORS):
            process = self._find(pid)
            if paths or process is None:
                break
            if process.cgroup and process.cgroup_id == sample.cgroup_id:
                return process.cgroup
            pid = process.parent
            paths = {name: path for name, path in procfs.cgroups(pid).items() if name}
        return most_telling(paths | {"": unified} if unified else paths)
