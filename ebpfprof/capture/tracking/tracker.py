"""What the later stages have been told of each process, so that no sample comes unannounced."""

# Compiled with mypyc.

from collections import deque
from typing import Final

from ebpfprof.capture.tracking.cgroups import CgroupResolver, Moves, primary_cgroup
from ebpfprof.capture.tracking.mappings import Descriptions
from ebpfprof.events import (
    NO_USER_STACK,
    CgroupChanged,
    Executed,
    Exited,
    Forked,
    Mapped,
    ProcessEvent,
    Sample,
)
from ebpfprof.linux import procfs
from ebpfprof.native import i64

_MAX_DEPARTED: Final = 1024
_MAX_ANCESTORS: Final = 8
_FOR_EVER: Final = 1 << 62


class _Process:
    def __init__(self, parent: int, born_at: int = 0) -> None:
        self.parent = parent
        self.born_at = born_at
        self.described_at: i64 = -1  # since when all its mappings have been told
        self.initial_sp: i64 = 0  # tells one run of a program from the next; 0 until a sample shows
        self.name = ""  # as that sample had it
        self.is_doubted = False  # and has been told no mapping since
        self.cgroup = ""
        self.cgroup_id: i64 = 0
        self.placed_at: i64 = 0
        self.placed_until: i64 = 0


class ProcessTracker:
    """It sees the events in time order, as the later stages do."""

    def __init__(self, descriptions: Descriptions, places: CgroupResolver, moves: Moves) -> None:
        self.v1_place_lasts_ns: i64 = 1_000_000_000  # in case a move goes unreported
        self._descriptions = descriptions
        self._gaps: deque[tuple[int, int]] = deque()  # that the samples have not passed yet
        self._gap_start: i64 = _FOR_EVER  # of the first of them
        self._gap_end: i64 = 0  # of the last one passed
        self._places = places
        self._moves = moves
        self._living: dict[int, _Process] = {}
        self._departed: dict[int, _Process] = {}  # exit goes on for a while after its record

    def pids(self) -> list[int]:
        return list(self._living)

    def add_gap(self, start: int, end: int) -> None:
        """Between these times, any process may have mapped anything. Gaps come as they end."""
        while self._gaps and start <= self._gaps[-1][1]:
            start = min(start, self._gaps.pop()[0])
        self._gaps.append((start, end))
        self._gap_start, self._descriptions.last_gap_end = self._gaps[0][0], end

    def note_moves(self) -> None:
        for pid, time in self._moves.take_news().items():
            if process := self._find(pid):
                process.placed_until = min(process.placed_until, time)

    def note(self, event: ProcessEvent) -> ProcessEvent:
        pid = event.pid
        if isinstance(event, Mapped):
            if process := self._find(pid):
                process.is_doubted = False
        elif isinstance(event, Executed):
            process = self._living.setdefault(pid, _Process(0))
            process.described_at, process.initial_sp, process.placed_until = event.time, 0, 0
        elif isinstance(event, Forked) and event.parent != pid:
            child = self._living[pid] = _Process(event.parent, event.time)
            if parent := self._find(event.parent):
                child.described_at, child.initial_sp = parent.described_at, parent.initial_sp
                child.name = parent.name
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
            events = self._describe(process, sample)
        if process.cgroup_id != sample.cgroup_id or sample.time >= process.placed_until:
            cgroup = self._cgroup_of(sample)
            if cgroup != process.cgroup:
                events.append(CgroupChanged(sample.time, pid, cgroup))
            process.cgroup, process.cgroup_id = cgroup, sample.cgroup_id
            process.placed_at, process.placed_until = sample.time, _FOR_EVER
            if self._places.has_v1:
                _, move = self._moves.around(pid, process.born_at, sample.time)
                process.placed_until = move.time if move else sample.time + self.v1_place_lasts_ns
        return events

    def exits(self, time: int) -> list[ProcessEvent]:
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
        if sample.time >= self._gap_start and self._is_in_a_gap(sample.time):
            return process.is_doubted and process.initial_sp == sample.initial_sp
        if process.described_at < self._gap_end:
            return False
        if not process.initial_sp:
            process.initial_sp, process.name = sample.initial_sp, sample.thread.process_name
        return process.initial_sp == sample.initial_sp

    def _is_in_a_gap(self, time: i64) -> bool:
        gaps = self._gaps
        while gaps and gaps[0][1] <= time:
            self._gap_end = gaps.popleft()[1]
        self._gap_start = gaps[0][0] if gaps else _FOR_EVER
        return time >= self._gap_start

    def _describe(self, process: _Process, sample: Sample) -> list[ProcessEvent]:
        is_in_a_gap, name = sample.time >= self._gap_start, sample.thread.process_name
        # Without address randomisation, two programs can start with the same SP.
        if process.initial_sp == sample.initial_sp and process.name == name:
            events = self._descriptions.after_gap(sample)
        else:
            has_missed_records = is_in_a_gap or process.described_at < self._gap_end
            events = self._descriptions.anew(sample, has_missed_records)
        process.described_at, process.is_doubted = sample.time, is_in_a_gap
        process.initial_sp, process.name = sample.initial_sp, name
        return events

    def _cgroup_of(self, sample: Sample) -> str:
        """What its id does not tell comes from /proc. A process that was never moved is where its
        parent was at the fork.
        """
        unified = self._places.path_of(sample.cgroup_id)
        if unified and not self._places.has_v1:
            return unified
        paths: dict[str, str] = {}
        pid, time = sample.thread.pid, int(sample.time)
        for depth in range(_MAX_ANCESTORS):
            process = self._find(pid)
            before, after = self._moves.around(pid, process.born_at if process else 0, time)
            if after is None and depth:
                paths = {name: path for name, path in procfs.cgroups(pid).items() if name}
            elif after is None:
                paths = self._places.paths_of(sample.thread.tid)
            if paths or before or process is None:
                paths = paths or (before.paths if before else {})
                break
            is_current = after is None or process.placed_at < after.time
            if process.cgroup and process.cgroup_id == sample.cgroup_id and is_current:
                return process.cgroup
            pid, time = process.parent, process.born_at
        return primary_cgroup(paths | {"": unified} if unified else paths)
