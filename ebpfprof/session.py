"""Wires the pipeline: a target goes in, a profile comes out."""

import math
import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import StrEnum
from typing import NamedTuple, Self

from ebpfprof.aggregate.builder import Builder
from ebpfprof.aggregate.tally import Tally
from ebpfprof.binary.debug_file import SYSTEM_DEBUG_DIR
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import Counts, LiveCapture
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target
from ebpfprof.process.images import Images
from ebpfprof.profile.model import Profile, ValueType

# Each waking costs as much as dozens of samples. A ring that fills up wakes us sooner.
_READ_INTERVAL_S = 0.2
# The first reads come sooner, so that even a brief command is met while its files are there.
_FIRST_READ_S = 0.01

Progress = Callable[[float, Counts], None]


class Stop(StrEnum):
    DURATION = "duration"
    TARGET_EXITED = "target-exited"
    REQUESTED = "requested"


class Recording(NamedTuple):
    profile: Profile
    counts: Counts
    loader: str
    stopped_by: Stop


class Session:
    """Once it is made, all that could be refused has been granted; nothing is sampled yet."""

    def __init__(
        self, target: Target, options: CaptureOptions, debug_dirs: Sequence[str] = ()
    ) -> None:
        self._target = target
        self._options = options
        self._files = HostFiles()
        self._images = Images(self._files, [*debug_dirs, SYSTEM_DEBUG_DIR])
        with ExitStack() as cleanup:
            self._capture = LiveCapture(target, options, cleanup)
            self._kernel_side = cleanup.pop_all()
        self._tally = Tally(self._images, self._capture.steering)
        self.loader = self._capture.loader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kernel_side.close()
        self._images.close()
        self._files.close()

    def record(
        self,
        duration: float = math.inf,
        stop_fd: int | None = None,
        progress: Progress | None = None,
    ) -> Recording:
        """Until the time is up, the target exits, or `stop_fd` becomes readable. Works once."""
        started_at, start = time.time_ns(), time.monotonic()
        self._capture.start()
        stopped_by = self._read_until_stopped(start, duration, stop_fd, progress)
        self._capture.stop()
        elapsed = time.monotonic() - start
        self._tally.add_all(self._capture.read())
        counts = self._capture.counts()
        self._kernel_side.close()
        return Recording(self._profile(started_at, elapsed), counts, self.loader, stopped_by)

    def _read_until_stopped(
        self, start: float, duration: float, stop_fd: int | None, progress: Progress | None
    ) -> Stop:
        running = set(self._target.pidfds)
        poller = select.poll()
        for fd in (*self._capture.wakeup_fds, *running, *([] if stop_fd is None else [stop_fd])):
            poller.register(fd, select.POLLIN)
        interval = _FIRST_READ_S
        while (left := start + duration - time.monotonic()) > 0:
            ready = {fd for fd, _ in poller.poll(1000 * min(left, interval))}
            interval = min(2 * interval, _READ_INTERVAL_S)
            if stop_fd in ready:
                return Stop.REQUESTED
            for fd in ready & running:
                poller.unregister(fd)
                running.remove(fd)
                if not running:
                    return Stop.TARGET_EXITED
            self._tally.add_all(self._capture.read())
            if progress:
                progress(time.monotonic() - start, self._capture.counts())
        return Stop.DURATION

    def _profile(self, started_at: int, elapsed: float) -> Profile:
        trigger = self._options.trigger
        if trigger.is_clock:
            measure, period = ValueType("cpu", "nanoseconds"), self._options.interval_ns
        else:
            measure, period = ValueType(trigger.name.replace("-", "_"), "count"), 1
        builder = Builder(self._tally, self._files)
        return Profile(
            sample_types=(ValueType("samples", "count"), measure),
            default_type=1,
            period_type=measure,
            period=period,
            time_ns=started_at,
            duration_ns=round(elapsed * 1e9),
            mappings=builder.mappings(),
            samples=builder.samples,
        )
