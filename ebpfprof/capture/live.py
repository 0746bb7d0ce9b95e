"""A capture from the running kernel."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from itertools import chain
from typing import TYPE_CHECKING

from ebpfprof.binary.debug_file import DebugSearch
from ebpfprof.capture import marks, procfs
from ebpfprof.capture.cgroups.moves import Moves
from ebpfprof.capture.cgroups.places import Places
from ebpfprof.capture.cpus import Cpus
from ebpfprof.capture.descriptions import Descriptions
from ebpfprof.capture.facts import Counts
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.history import History
from ebpfprof.capture.instruments import Rig, instrument_for
from ebpfprof.capture.jit.files import LiveJitFiles
from ebpfprof.capture.kernel import preflight
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.pauses import Pauses
from ebpfprof.capture.programs import NEWCOMER, Programs
from ebpfprof.capture.roster import Roster
from ebpfprof.capture.sentry import Sentry
from ebpfprof.capture.sideband import SideBand
from ebpfprof.capture.steering import LiveSteering
from ebpfprof.capture.targets import Target
from ebpfprof.capture.timeline import Timeline
from ebpfprof.events import Event, Executed, Exited, ProcessEvent
from ebpfprof.fs.stalls import Timeouts

if TYPE_CHECKING:
    from ebpfprof.probing.calls import CallPlanner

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
            search.note(note)
        self._target = target
        self._files = files
        self._has_sampler = options.has_sampler
        self._has_probes = options.has_probes
        self.jit_maps = options.jit_maps
        self.jit_files = LiveJitFiles(files.views, search.note, options.ask_dotnet)
        cleanup.callback(self.jit_files.close)
        try:
            self._sentry = cleanup.enter_context(closing(Sentry()))
            self._programs = programs = Programs(options, target.scope, cleanup, is_continuous)
            self._cpus = cleanup.enter_context(closing(Cpus(options, programs, self._sentry)))
            self._cpus.open()
        except OSError as error:
            raise preflight.explain_refusal(error) from None

        self.loader = programs.loader
        self.ring_fd = programs.ring.fd  # wakes those who poll it when it is filling up
        self.steering = LiveSteering(programs.maps)
        self.marks = programs.marks
        self.follow_children = options.follow_children
        self.needs_every_pid = options.has_probes
        self.admit_cgroup = programs.admit_cgroup
        self._places = Places()
        self._moves = Moves(programs.moves)
        if self._places.has_v1:
            programs.report_moves()
            self._sentry.on(programs.moves.fd, self._moves.read)
        self._history = History()
        self._descriptions = Descriptions(self.marks, target.scope, self._history, self._upcoming)
        self._roster = Roster(self._descriptions, self._places, self._moves)
        if is_continuous:  # at its low rate, every few samples would take a look into /proc
            self._roster.v1_place_lasts_ns *= 10
        self._side_band = SideBand(self.marks, files.kernel)
        self._timeline = Timeline(programs.ring, self._roster, files.kernel.changes)
        self._has_started = self._has_news = False
        self.pauses = Pauses()
        self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
        files.views.targets = self._roster.pids
        self._sentry.on(programs.newcomers.fd, self._meet_newcomers)
        self._sentry.start()
        cleanup.callback(self._sentry.stop)
        rig = Rig(
            target, options, programs, self._cpus, self._timeline, files, search, cleanup, planner
        )
        try:
            self.instrument = instrument_for(rig)
        except OSError as error:
            raise preflight.explain_refusal(error) from None
        for program in programs.loaded:
            files.kernel.keep_loaded(os.dup(program))
        with self.attaching():
            target.select(self)
        self.instrument.prepare()

    def attaching(self) -> AbstractContextManager[None]:
        """Running processes pay for their first probes while a stalled file is waited for."""
        return Timeouts.while_attaching() if self._has_probes else nullcontext()

    def add(self, pid: int) -> None:
        self.marks.set(pid, marks.FAMILY if self.follow_children else marks.SAMPLE)
        self._files.views.root_of(pid)
        now = time.monotonic_ns() if self._has_started else 0
        self._timeline.arrivals += procfs.snapshot(pid, now)
        self.instrument.add(pid)

    def first_events(self) -> list[ProcessEvent]:
        """What the first batch will tell of processes that were running already."""
        return self._timeline.arrivals

    def start(self, now: int, is_paused: bool = False) -> None:
        self._timeline.start = now
        self._has_started = True
        if is_paused:
            self.pause(now)
        self._cpus.set_sampling(self._has_sampler and not is_paused)
        self.instrument.start()
        self._target.start()

    def pause(self, now: int) -> None:
        """Processes and their mappings are still followed."""
        self._cpus.set_sampling(False)
        self.pauses.begin(now)
        self.instrument.pause(now)

    def resume(self) -> None:
        self.pauses.end(self.instrument.resume())
        self._cpus.set_sampling(self._has_sampler)

    def stop(self, now: int) -> None:
        """What has been taken can still be read."""
        self._timeline.end = now
        self._cpus.set_sampling(False)
        self.instrument.stop()

    def stop_sampling(self) -> None:
        self._cpus.set_sampling(False)

    def set_rate(self, options: CaptureOptions) -> None:
        self._cpus.set_rate(options)
        self.instrument.set_rate(options)

    def review(self, sizes: dict[int, int]) -> None:
        """Takes how much is on record of each process. Unmappings go untold, and exits may."""
        living = set(procfs.process_ids() if sizes else ())
        now, arrivals = time.monotonic_ns(), self._timeline.arrivals
        for pid, size in sizes.items():
            if pid not in living:
                arrivals += [Executed(now, pid), Exited(now, pid, pid)]
            elif size > _MAX_UNREVIEWED:
                with suppress(PermissionError):
                    arrivals += procfs.snapshot(pid, time.monotonic_ns())

    def refresh(self) -> bool:
        """Follows what changes around the target. False if it is found to have ended."""
        self._sentry.check()
        self._cpus.follow_hotplug()
        if time.monotonic() > self._roll_call_due:
            self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
            self._timeline.arrivals += self._roster.farewells(time.monotonic_ns())
        self._files.views.expire()
        self.jit_files.expire()
        self.instrument.refresh()
        return self._target.refresh(self)

    def read(self) -> Iterator[Event]:
        """The events since the last batch, which has to be read to its end before this one."""
        self._timeline.losses += self._programs.lost_samples.take()
        return chain(self._timeline.read(self._read_side_band), self._after_batch())

    def look_for_news(self) -> bool:
        """Reads the side-band alone, between batches."""
        self._read_side_band()
        return self._has_news

    def take_news(self) -> bool:
        """Whether a process of the target has come, gone or changed since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def counts(self) -> Counts:
        return self._programs.counts()._replace(
            lost_records=max(self._side_band.lost, self._cpus.lost_records),
            throttled=self._side_band.throttled,
            stack_bytes=self._timeline.decoder.stack_bytes,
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
            self._files.views.meet(pid)
            self.jit_files.meet(pid)
            self._places.meet(pid, cgroup_id)

    def _upcoming(self, pid: int) -> list[ProcessEvent]:
        self._read_side_band()
        return self._timeline.upcoming(pid)

    def _read_side_band(self) -> None:
        records, gaps = self._cpus.take_records()
        self._timeline.arrivals += self._side_band.decode(records)
        self._files.kernel.follow(bool(gaps))
        if self._places.has_v1:
            self._roster.note_moves()
        self._has_news |= bool(gaps or self._timeline.arrivals)
        for gap in gaps:
            self._roster.add_gap(*gap)
        if self._target.scope == marks.SCOPE_CGROUP:
            self._history.add(records)
