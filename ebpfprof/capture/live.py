"""A capture from the running kernel."""

import os
import select
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from ebpfprof.capture import marks, preflight, procfs
from ebpfprof.capture.cgroups.places import Places
from ebpfprof.capture.cpus import Cpus
from ebpfprof.capture.facts import Counts
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.programs import Programs
from ebpfprof.capture.roster import Roster
from ebpfprof.capture.sideband import SideBand
from ebpfprof.capture.steering import StackTops
from ebpfprof.capture.targets import Target
from ebpfprof.capture.timeline import Timeline
from ebpfprof.events import Event

_SIDE_BAND_INTERVAL_S = 0.01  # while a batch is being read
_MAX_ARRIVALS = 100_000  # beyond these, the kernel has to drop records, and counts them
_ROLL_CALL_INTERVAL_S = 30


class LiveCapture:
    """One trigger per CPU, whatever the target: BPF tells whose turn it is."""

    def __init__(
        self, target: Target, options: CaptureOptions, files: HostFiles, cleanup: ExitStack
    ) -> None:
        preflight.check_host(options)
        self._target = target
        self._files = files
        try:
            self._wakeups = cleanup.enter_context(select.epoll())
            self._programs = programs = Programs(options, target.scope, cleanup)
            self._cpus = cleanup.enter_context(closing(Cpus(options, programs, self._wakeups)))
            self._cpus.open()
        except OSError as error:
            raise preflight.explain_refusal(error) from None
        for ring in (programs.ring, programs.newcomers):
            self._wakeups.register(ring.fd, select.EPOLLIN | select.EPOLLET)
        for program in programs.followers:
            files.kernel.keep_loaded(os.dup(program))

        self.loader = programs.loader
        self.steering = StackTops(programs.stack_tops_fd)
        self.marks = programs.marks
        self.follow_children = options.follow_children
        self.admit_cgroup = programs.admit_cgroup
        places = Places()
        self._roster = Roster(self.marks, places)
        self._side_band = SideBand(self.marks, files.kernel, places)
        self._timeline = Timeline(programs.ring, self._roster)
        self._has_started = False
        self._lost_before = 0
        self._side_band_due = 0.0
        self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
        files.views.targets = self._roster.pids
        target.select(self)

    def add(self, pid: int) -> None:
        self.marks.set(pid, marks.FAMILY if self.follow_children else marks.SAMPLE)
        now = time.monotonic_ns() if self._has_started else 0
        self._timeline.arrivals += procfs.snapshot(pid, now)

    def start(self) -> None:
        self._has_started = True
        self._cpus.set_sampling(True)
        self._target.start()

    def stop(self) -> None:
        """What has been taken can still be read."""
        self._cpus.set_sampling(False)

    def watch(self, fd: int, *, once: bool = False) -> None:
        """Makes `wait` end when `fd` is readable."""
        self._wakeups.register(fd, select.EPOLLIN | (select.EPOLLONESHOT if once else 0))

    def wait(self, seconds: float) -> set[int]:
        """Ends early when a ring is filling up. Returns the descriptors that ended it."""
        deadline = time.monotonic() + seconds
        while True:
            ready = {fd for fd, _ in self._wakeups.poll(max(deadline - time.monotonic(), 0))}
            self._meet_newcomers()
            if ready != {self._programs.newcomers.fd} or time.monotonic() >= deadline:
                return ready

    def refresh(self) -> bool:
        """Follows what changes around the target. False if it is found to have ended."""
        has_gap = self._cpus.follow_hotplug() or self._side_band.lost != self._lost_before
        if has_gap:
            self._lost_before = self._side_band.lost
            self._roster.doubt_all()
        if has_gap or time.monotonic() > self._roll_call_due:
            self._roll_call_due = time.monotonic() + _ROLL_CALL_INTERVAL_S
            self._timeline.arrivals += self._roster.farewells(time.monotonic_ns())
        self._files.views.expire()
        return self._target.refresh(self)

    def read(self) -> Iterator[Event]:
        """The events since the last batch, which has to be read to its end before this one."""
        return self._timeline.read(self._read_side_band)

    def attend(self) -> None:
        """What cannot wait for a long batch to end. If anything is shed, it should be samples."""
        self._meet_newcomers()
        has_room = len(self._timeline.arrivals) < _MAX_ARRIVALS
        if has_room and time.monotonic() > self._side_band_due:
            self._read_side_band()

    def counts(self) -> Counts:
        taken, lost = self._programs.counts()
        side_band, stack_bytes = self._side_band, self._timeline.decoder.stack_bytes
        return Counts(taken, lost, side_band.lost, side_band.throttled, stack_bytes)

    def _meet_newcomers(self) -> None:
        ring = self._programs.newcomers
        if ring.has_news():
            ring.begin_batch()
            while (record := ring.next_record()) is not None:
                self._files.views.meet(int.from_bytes(record, "little"))

    def _read_side_band(self) -> None:
        for records in self._cpus.take_records():
            self._timeline.arrivals += self._side_band.decode(records)
        self._side_band_due = time.monotonic() + _SIDE_BAND_INTERVAL_S
