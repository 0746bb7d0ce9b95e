"""Tracks what the later stages know of each process, and supplies what a sample needs first."""

# Compiled with mypyc.

import time
from contextlib import suppress
from typing import Final

from ebpfprof.capture.rings.sideband import SidebandQueue
from ebpfprof.capture.tracking.cgroups import CgroupResolver, primary_cgroup
from ebpfprof.capture.tracking.mappings import MAX_ANCESTORS, MappingRecovery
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
from ebpfprof.process.table import ProcessMap

_EXIT_CHECK_INTERVAL_S: Final = 30
_MAX_PROCESS_SIZE: Final = 1024  # mappings and threads; a larger process is read again from /proc


class _Process:
    def __init__(self, parent: int = 0, forked_at: int = 0) -> None:
        self.parent = parent
        self.forked_at = forked_at
        self.mappings_known_since: i64 = -1
        self.has_lost_mappings = False  # and none has been reported since
        # These two identify the run of a program. The first sample after an exec sets them.
        self.initial_sp: i64 = 0
        self.name = ""
        self.cgroup = ""
        self.cgroup_id: i64 = 0
        self.cgroup_found_at: i64 = 0
        self.cgroup_valid_until: i64 = 0


class ProcessTracker:
    """It must see the events in time order, as the later stages do."""

    def __init__(
        self, sideband: SidebandQueue, mappings: MappingRecovery, cgroups: CgroupResolver
    ) -> None:
        self._sideband = sideband
        self._gaps = sideband.gaps
        self._mappings = mappings
        self._cgroups = cgroups
        self._processes: ProcessMap[_Process] = ProcessMap()
        self._exit_check_due = time.monotonic() + _EXIT_CHECK_INTERVAL_S

    def pids(self) -> list[int]:
        return list(self._processes.running)

    def apply(self, event: ProcessEvent) -> None:
        pid, processes = event.pid, self._processes
        if isinstance(event, Mapped):
            if process := processes.find(pid):
                process.has_lost_mappings = False
        elif isinstance(event, Executed):
            process = processes.running.get(pid) or _Process()
            process.mappings_known_since = event.time
            process.initial_sp = process.cgroup_valid_until = 0
            processes.start(pid, process)
        elif isinstance(event, Forked) and event.parent != pid:
            child = _Process(event.parent, event.time)
            if parent := processes.find(event.parent):
                child.mappings_known_since = parent.mappings_known_since
                child.initial_sp, child.name = parent.initial_sp, parent.name
            processes.start(pid, child)
        else:
            processes.apply_thread_event(event)

    def apply_cgroup_moves(self) -> None:
        for pid, moved_at in self._cgroups.take_moves().items():
            if process := self._processes.find(pid):
                process.cgroup_valid_until = min(process.cgroup_valid_until, moved_at)

    def is_current(self, sample: Sample) -> bool:
        """Whether `catch_up` has nothing to do. This is the fast check for every sample."""
        process = self._processes.find(sample.thread.pid)
        return (
            process is not None
            and self._knows_mappings(process, sample)
            and _knows_cgroup(process, sample)
        )

    def catch_up(self, sample: Sample) -> list[ProcessEvent]:
        """Returns the events that have to come before this sample."""
        pid, events = sample.thread.pid, []
        process = self._processes.find(pid)
        if process is None:
            process = _Process()
            self._processes.start(pid, process)
        if not self._knows_mappings(process, sample):
            events = self._recover_mappings(process, sample)
        if not _knows_cgroup(process, sample):
            cgroup = self._cgroup_of(sample)
            if cgroup != process.cgroup:
                events.append(CgroupChanged(sample.time, pid, cgroup))
            process.cgroup, process.cgroup_id = cgroup, sample.cgroup_id
            process.cgroup_found_at = sample.time
            process.cgroup_valid_until = self._cgroups.valid_until(
                pid, process.forked_at, sample.time
            )
        return events

    def check_for_missed_exits(self) -> None:
        """Now and then, ends the processes that are gone. Their exit records may have been lost."""
        if time.monotonic() > self._exit_check_due:
            self._exit_check_due = time.monotonic() + _EXIT_CHECK_INTERVAL_S
            self.reconcile(dict.fromkeys(self._processes.running, 0))

    def reconcile(self, sizes: dict[int, int]) -> None:
        """Queues events that correct the later stages, given their mappings and threads by pid.

        perf reports no munmap, and exit records can be lost, so those numbers could only grow.
        """
        alive = set(procfs.process_ids() if sizes else ())
        now, incoming = time.monotonic_ns(), self._sideband.incoming
        for pid, size in sizes.items():
            if pid not in alive:
                incoming += [Executed(now, pid), Exited(now, pid, pid)]  # exec leaves one thread
            elif size > _MAX_PROCESS_SIZE:
                with suppress(PermissionError):
                    incoming += procfs.snapshot(pid, time.monotonic_ns())

    def _knows_mappings(self, process: _Process, sample: Sample) -> bool:
        if sample.machine == NO_USER_STACK:
            return True
        if self._gaps.advance_to(sample.time):
            return process.has_lost_mappings and process.initial_sp == sample.initial_sp
        if process.mappings_known_since < self._gaps.passed_end:
            return False
        if not process.initial_sp:
            process.initial_sp, process.name = sample.initial_sp, sample.thread.process_name
        return process.initial_sp == sample.initial_sp

    def _recover_mappings(self, process: _Process, sample: Sample) -> list[ProcessEvent]:
        is_in_gap, name = sample.time >= self._gaps.next_start, sample.thread.process_name
        # Without address randomisation, two programs can start with the same SP.
        if process.initial_sp == sample.initial_sp and process.name == name:
            events = self._mappings.of_same_program(sample)
        else:
            has_missed_records = is_in_gap or process.mappings_known_since < self._gaps.passed_end
            events = self._mappings.of_new_program(sample, has_missed_records)
        process.mappings_known_since, process.has_lost_mappings = sample.time, is_in_gap
        process.initial_sp, process.name = sample.initial_sp, name
        return events

    def _cgroup_of(self, sample: Sample) -> str:
        """Uses the sample's cgroup id for v2, and /proc for v1.

        If /proc is too late, a process that was never moved is where its parent was at the fork.
        """
        cgroups = self._cgroups
        unified = cgroups.path_of(sample.cgroup_id)
        if unified and not cgroups.has_v1:
            return unified
        paths: dict[str, str] = {}
        pid, at = sample.thread.pid, int(sample.time)
        for depth in range(MAX_ANCESTORS):
            process = self._processes.find(pid)
            before, after = cgroups.moves_around(pid, process.forked_at if process else 0, at)
            if after is None and depth:
                paths = {name: path for name, path in procfs.cgroups(pid).items() if name}
            elif after is None:
                paths = cgroups.paths_of(sample.thread.tid)
            if paths or before or process is None:
                paths = paths or (before.paths if before else {})
                break
            is_valid = after is None or process.cgroup_found_at < after.time
            if process.cgroup and process.cgroup_id == sample.cgroup_id and is_valid:
                return process.cgroup
            pid, at = process.parent, process.forked_at
        return primary_cgroup(paths | {"": unified} if unified else paths)


def _knows_cgroup(process: _Process, sample: Sample) -> bool:
    return process.cgroup_id == sample.cgroup_id and sample.time < process.cgroup_valid_until
