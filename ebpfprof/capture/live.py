"""A capture from the running kernel."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack

from ebpfprof.capture import perf, preflight, procfs
from ebpfprof.capture.facts import Counts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.programs import Programs
from ebpfprof.capture.sideband import SideBand
from ebpfprof.capture.steering import StackTops
from ebpfprof.capture.targets import Target
from ebpfprof.capture.timeline import Timeline
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Event


class LiveCapture:
    """One trigger per CPU, whatever the target: BPF tells whose turn it is."""

    def __init__(self, target: Target, options: CaptureOptions, cleanup: ExitStack) -> None:
        preflight.check_host(options)
        self._target = target
        self._triggers: list[int] = []
        try:
            self._programs = Programs(options, cleanup)
            self._side_band = SideBand(self._programs.marks)
            cleanup.callback(self._side_band.close)
            self.wakeup_fds = [self._programs.ring_fd]
            for cpu in perf.cpus("online"):
                self._open_cpu(cpu, options, cleanup)
        except OSError as error:
            raise preflight.explain_refusal(error) from None
        self.loader = self._programs.loader
        self.steering = StackTops(self._programs.stack_tops_fd)
        self._timeline = Timeline(self._programs.ring, self._side_band)
        self._timeline.insert(target.select(self._programs.marks, options.follow_children))

    def start(self) -> None:
        for trigger in self._triggers:
            perf.set_enabled(trigger, True)
        self._target.start()

    def stop(self) -> None:
        """What has been taken can still be read."""
        for trigger in self._triggers:
            perf.set_enabled(trigger, False)

    def read(self) -> Iterator[Event]:
        """The events since the last batch, which has to be read to its end before this one."""
        if self._side_band.take_gap():
            self._describe_targets_anew()
        yield from self._timeline.read()

    def counts(self) -> Counts:
        taken, lost = self._programs.counts()
        side_band, stack_bytes = self._side_band, self._timeline.decoder.stack_bytes
        return Counts(taken, lost, side_band.lost, side_band.throttled, stack_bytes)

    def _open_cpu(self, cpu: int, options: CaptureOptions, cleanup: ExitStack) -> None:
        side_band = self._side_band.listen_on(cpu)
        trigger = _open_trigger(cpu, options)
        cleanup.callback(os.close, trigger)
        perf.share_ring(trigger, side_band)  # to hear of throttling
        perf.set_program(trigger, self._programs.sampler)
        self._triggers.append(trigger)
        self.wakeup_fds.append(side_band)

    def _describe_targets_anew(self) -> None:
        for pid in filter(self._programs.marks.of, procfs.process_ids()):
            try:
                self._timeline.insert(procfs.snapshot(pid, time.monotonic_ns()))
            except PermissionError:
                continue


def _open_trigger(cpu: int, options: CaptureOptions) -> int:
    trigger, flags = options.trigger, perf.Flag.DISABLED
    if not trigger.is_hardware:
        period = options.interval_ns if trigger.is_clock else 1
        flags |= perf.Flag.EXCLUDE_IDLE
        return perf.open_event(perf.SOFTWARE, trigger.config, cpu, flags, rate=period)
    try:
        flags |= perf.Flag.FREQUENCY
        return perf.open_event(perf.HARDWARE, trigger.config, cpu, flags, rate=options.frequency)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.EINVAL):
            raise
        raise ProfilerError(
            f"this machine has no counter for {trigger.name} (most virtual machines have none): "
            "use --event cpu-clock"
        ) from None
