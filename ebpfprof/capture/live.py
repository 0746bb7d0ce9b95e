"""A capture from the running kernel."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from itertools import chain
from typing import TYPE_CHECKING

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture import preflight
from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.bpf.maps import LiveControl
from ebpfprof.capture.bpf.programs import NEWCOMER, BpfPrograms
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.rings.ordering import OrderedEvents
from ebpfprof.capture.rings.perf_events import CpuEvents
from ebpfprof.capture.rings.sideband import SidebandDecoder
from ebpfprof.capture.targets import Target
from ebpfprof.capture.tracking.cgroups import CgroupResolver, Moves
from ebpfprof.capture.tracking.mappings import Descriptions, History
from ebpfprof.capture.tracking.tracker import ProcessTracker
from ebpfprof.capture.trigger import TriggerContext, trigger_for
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.events import Event, Executed, Exited, ProcessEvent
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.linux import procfs
from ebpfprof.runtimes.jit.live_files import LiveJitFiles

if TYPE_CHECKING:
    from ebpfprof.uprobes.planning.calls import CallPlanner

_ROLL_CALL_INTERVAL_S = 30
_MAX_UNREVIEWED = 1024  # mappings and threads of one process


class LiveCapture:
    """Triggers are per CPU, whatever the target: BPF tells whose turn it is."""

    def __init__(
        self,
        target: Target,
        options: CaptureOptions,
        files: HostFiles,
        search: DebugSearch,
        cleanup: ExitStack,
        planner: "CallPlanner | None" = None,
        *,
        is_continuous: bool = False,
    ) -> None:
        for note in preflight.check_host(options):
            search.warn(note)
        self._target = target
        self._files = files
        self._has_sampler = options.has_sampler
        self._has_probes = options.has_probes
        self.jit_maps = options.jit_maps
        self.jit_files = LiveJitFiles(files.mount_namespaces, search.warn, options.ask_dotnet)
        cleanup.callback(self.jit_files.close)
        try:
            self._watcher = cleanup.enter_context(closing(WatcherThread()))
            self._programs = programs = BpfPrograms(options, target.scope, cleanup, is_continuous)
            self._cpus = cleanup.enter_context(closing(CpuEvents(options, programs, self._watcher)))
            self._cpus.open()
        except OSError as error:
            raise preflight.explain_refusal(error) from None

        self.loader = programs.loader
        self.ring_fd = programs.ring.fd  # wakes those who poll it when it is filling up
        self.control = LiveControl(programs.maps)
        self.pid_filter = programs.pid_filter
        self.follow_children = options.follow_children
        self.needs_every_pid = options.has_probes
        self.admit_cgroup = programs.admit_cgroup
        self._places = CgroupResolver()
        self._moves = Moves(programs.moves)
        if self._places.has_v1:
            programs.report_moves()
            self._watcher.on(programs.moves.fd, self._moves.read)
        self._history = History()
        self._descriptions = Descriptions(
            self.pid_filter, target.scope, self._history, self._upcoming
        )
        self._process_tracker = ProcessTracker(self._descriptions, self._places, self._moves)
        if is_continuous:  # at its low rate, every few samples would take a look into /proc
            self._process_tracker.v1_place_lasts_ns *= 10
        self._side_band = SidebandDecoder(self.pid_filter, files.kernel)
        self._ordered_events = OrderedEvents(
            programs.ring, self._process_tracker, files.kernel.changes
        )
        self._has_started = self._has_news = False
        self.pauses = Pauses()
        self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
        files.mount_namespaces.targets = self._process_tracker.pids
        self._watcher.on(programs.newcomers.fd, self._meet_newcomers)
        self._watcher.start()
        cleanup.callback(self._watcher.stop)
        context = TriggerContext(
            target,
            options,
            programs,
            self._cpus,
            self._ordered_events,
            files,
            search,
            cleanup,
            planner,
        )
        try:
            self.trigger = trigger_for(context)
        except OSError as error:
            raise preflight.explain_refusal(error) from None
        for program in programs.loaded:
            files.kernel.keep_loaded(os.dup(program))
        with self.attaching():
            target.select(self)
        self.trigger.prepare()

    def attaching(self) -> AbstractContextManager[None]:
        """Running processes pay for their first probes while a stalled file is waited for."""
        return Timeouts.while_attaching() if self._has_probes else nullcontext()

    def add(self, pid: int) -> None:
        self.pid_filter.set(pid, pid_filter.FAMILY if self.follow_children else pid_filter.SAMPLE)
        self._files.mount_namespaces.root_of(pid)
        now = time.monotonic_ns() if self._has_started else 0
        self._ordered_events.arrivals += procfs.snapshot(pid, now)
        self.trigger.add(pid)

    def first_events(self) -> list[ProcessEvent]:
        """What the first batch will tell of processes that were running already."""
        return self._ordered_events.arrivals

    def start(self, now: int, is_paused: bool = False) -> None:
        self._ordered_events.start = now
        self._has_started = True
        if is_paused:
            self.pause(now)
        self._cpus.set_sampling(self._has_sampler and not is_paused)
        self.trigger.start()
        self._target.start()

    def pause(self, now: int) -> None:
        """Processes and their mappings are still followed."""
        self._cpus.set_sampling(False)
        self.pauses.begin(now)
        self.trigger.pause(now)

    def resume(self) -> None:
        self.pauses.end(self.trigger.resume())
        self._cpus.set_sampling(self._has_sampler)

    def stop(self, now: int) -> None:
        """What has been taken can still be read."""
        self._ordered_events.end = now
        self._cpus.set_sampling(False)
        self.trigger.stop()

    def stop_sampling(self) -> None:
        self._cpus.set_sampling(False)

    def set_rate(self, options: CaptureOptions) -> None:
        self._cpus.set_rate(options)
        self.trigger.set_rate(options)

    def review(self, sizes: dict[int, int]) -> None:
        """Takes how much is on record of each process. Unmappings go untold, and exits may."""
        living = set(procfs.process_ids() if sizes else ())
        now, arrivals = time.monotonic_ns(), self._ordered_events.arrivals
        for pid, size in sizes.items():
            if pid not in living:
                arrivals += [Executed(now, pid), Exited(now, pid, pid)]
            elif size > _MAX_UNREVIEWED:
                with suppress(PermissionError):
                    arrivals += procfs.snapshot(pid, time.monotonic_ns())

    def refresh(self) -> bool:
        """Follows what changes around the target. False if it is found to have ended."""
        self._watcher.check()
        self._cpus.follow_hotplug()
        if time.monotonic() > self._roll_call_due:
            self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
            self._ordered_events.arrivals += self._process_tracker.exits(time.monotonic_ns())
        self._files.mount_namespaces.expire()
        self.jit_files.expire()
        self.trigger.refresh()
        return self._target.refresh(self)

    def read(self) -> Iterator[Event]:
        """The events since the last batch, which has to be read to its end before this one."""
        self._ordered_events.losses += self._programs.lost_samples.take()
        return chain(self._ordered_events.read(self._read_side_band), self._after_batch())

    def look_for_news(self) -> bool:
        """Reads the side-band alone, between batches."""
        self._read_side_band()
        return self._has_news

    def take_news(self) -> bool:
        """Whether a process of the target has come, gone or changed since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def counts(self) -> CaptureCounts:
        return self._programs.counts()._replace(
            lost_records=max(self._side_band.lost, self._cpus.lost_records),
            throttled=self._side_band.throttled,
            stack_bytes=self._ordered_events.decoder.stack_bytes,
        )

    def _after_batch(self) -> Iterator[Event]:
        self._history.trim()
        self._cpus.vary_periods()
        yield from ()

    def _meet_newcomers(self) -> None:
        ring = self._programs.newcomers
        ring.begin_batch()
        while (record := ring.next_record()) is not None:
            pid, has_moved_in, cgroup_id = NEWCOMER.unpack(record)
            if has_moved_in:
                self._descriptions.meet(pid)
            self._files.mount_namespaces.meet(pid)
            self.jit_files.meet(pid)
            self._places.meet(pid, cgroup_id)

    def _upcoming(self, pid: int) -> list[ProcessEvent]:
        self._read_side_band()
        return self._ordered_events.upcoming(pid)

    def _read_side_band(self) -> None:
        records, gaps = self._cpus.take_records()
        self._ordered_events.arrivals += self._side_band.decode(records)
        self._files.kernel.follow(bool(gaps))
        if self._places.has_v1:
            self._process_tracker.note_moves()
        self._has_news |= bool(gaps or self._ordered_events.arrivals)
        for gap in gaps:
            self._process_tracker.add_gap(*gap)
        if self._target.scope == pid_filter.SCOPE_CGROUP:
            self._history.add(records)


# MERGED: The parts of a recording that are left out.


class Pauses:
    """Times are on the events' clock."""

    def __init__(self) -> None:
        self.count = 0
        self._began: int | None = None
        self._ended_ns = 0

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def begin(self, now: int) -> None:
        self._began = now
        self.count += 1

    def end(self, now: int) -> None:
        self._began, self._ended_ns = None, self.total_ns(now)

    def total_ns(self, now: int) -> int:
        return self._ended_ns + (0 if self._began is None else now - self._began)
