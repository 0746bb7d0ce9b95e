"""A live recording: a target goes in, and a profile or a raw capture comes out."""

import math
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from ebpfprof.capture.facts import Facts, Stop
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import LiveCapture
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target
from ebpfprof.pipeline import Pipeline, Result, UnwindOptions

if TYPE_CHECKING:
    from ebpfprof.capture.raw.writer import RawWriter

# Each waking costs as much as dozens of samples. A ring that fills up wakes us sooner.
_READ_INTERVAL_S = 0.2
# The first reads come sooner, so that even a brief command is met while its files are there.
_FIRST_READ_S = 0.01


class Recording(NamedTuple):
    facts: Facts
    result: Result | None  # None if nothing was unwound
    raw_failure: OSError | None


class Session:
    """Once it is made, all that could be refused has been granted; nothing is sampled yet."""

    def __init__(
        self, target: Target, options: CaptureOptions, unwind: UnwindOptions | None
    ) -> None:
        self._target = target
        self._files = HostFiles()
        with ExitStack() as cleanup:
            self._capture = LiveCapture(target, options, cleanup)
            self._kernel_side = cleanup.pop_all()
        self.options = options._replace(loader=self._capture.loader)
        self._pipeline = Pipeline(self._files, self._capture.steering, unwind) if unwind else None
        self._raw: RawWriter | None = None
        self._started_at_ns = self._start_ns = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._files), self._kernel_side:
            if self._pipeline:
                self._pipeline.close()

    def save_to(self, file: BinaryIO) -> None:
        """Before `run`."""
        from ebpfprof.capture.raw.writer import RawWriter  # noqa: PLC0415 - most runs need none

        self._raw = RawWriter(file, self._files)

    def start(self) -> None:
        """The last step that can be refused, by a command that will not run."""
        self._started_at_ns, self._start_ns = time.time_ns(), time.monotonic_ns()
        self._capture.start()

    def run(
        self,
        duration: float = math.inf,
        stop_fd: int | None = None,
        progress: Callable[[Facts], None] | None = None,
    ) -> Recording:
        """Until the time is up, the target exits, or `stop_fd` becomes readable. Works once."""
        stopped_by = self._read_until_stopped(duration, stop_fd, progress)
        self._capture.stop()
        duration_ns = self._elapsed_ns()
        self._read()
        facts = self._facts()._replace(duration_ns=duration_ns, stopped_by=stopped_by)
        self._kernel_side.close()
        if self._raw:
            self._raw.finish(facts)
        result = self._pipeline.finish(facts) if self._pipeline else None
        return Recording(facts, result, self._raw.failure if self._raw else None)

    def _read_until_stopped(
        self, duration: float, stop_fd: int | None, progress: Callable[[Facts], None] | None
    ) -> Stop:
        running = set(self._target.pidfds)
        poller = select.poll()
        for fd in (*self._capture.wakeup_fds, *running, *([] if stop_fd is None else [stop_fd])):
            poller.register(fd, select.POLLIN)
        interval = _FIRST_READ_S
        while (left := duration - self._elapsed_ns() / 1e9) > 0:
            facts = self._facts()
            if self._raw:
                self._raw.checkpoint(facts)
                if self._raw.failure and not self._pipeline:
                    return Stop.CUT
            if progress:
                progress(facts)
            ready = {fd for fd, _ in poller.poll(1000 * min(left, interval))}
            interval = min(2 * interval, _READ_INTERVAL_S)
            if stop_fd in ready:
                return Stop.REQUESTED
            for fd in ready & running:
                poller.unregister(fd)
                running.remove(fd)
                if not running:
                    return Stop.TARGET_EXITED
            self._read()
        return Stop.DURATION

    def _read(self) -> None:
        events = self._raw.passing(self._capture.read()) if self._raw else self._capture.read()
        if self._pipeline:
            self._pipeline.feed(events)
        else:
            deque(events, maxlen=0)

    def _elapsed_ns(self) -> int:
        return time.monotonic_ns() - self._start_ns

    def _facts(self) -> Facts:
        return Facts(self.options, self._started_at_ns, self._elapsed_ns(), self._capture.counts())
