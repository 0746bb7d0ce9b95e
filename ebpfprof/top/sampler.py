"""Runs the recording, and adds a profile to the history at each interval."""

import select
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from ebpfprof.capture.metadata import StopReason
from ebpfprof.capture.targets import Target
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import RUN, SPAN, with_extent
from ebpfprof.session.continuous import ContinuousSession
from ebpfprof.top.history import History, Interval
from ebpfprof.top.options import TopOptions
from ebpfprof.top.totals import totals_of

_MAX_SLEEP_S = 1.0
_FIRST_SLEEP_S = 0.01  # so that the files of a short command are opened while they exist


class IntervalSampler(ExitStack):
    """Does its work inside `wait`, so top needs no thread. Times are monotonic seconds."""

    def __init__(
        self, target: Target, options: TopOptions, warn: Callable[[str], None], history: History
    ) -> None:
        super().__init__()
        request = options.request
        self._session = self.enter_context(
            ContinuousSession(target, request.options, request.unwind_options(warn))
        )
        self._kernel_events = self.enter_context(select.epoll())
        for fd in (self._session.fd, self._session.capture.runtime_fd):
            self._kernel_events.register(fd, select.EPOLLIN | select.EPOLLET)
        for fd in target.pidfds:
            self._kernel_events.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
        self._options = options
        self._history = history
        self._sleep_s = _FIRST_SLEEP_S
        self._wakes_at = self._cuts_at = self._ends_at = 0.0
        self.loader = self._session.options.loader
        self.intervals = 0
        self.stopped_by: StopReason | None = None
        self.failure = ""

    def start(self, first_interval_s: float) -> None:
        now = time.monotonic()
        self._cuts_at, self._ends_at = now + first_interval_s, now + self._options.request.duration
        self._session.start(time.monotonic_ns())

    def wait(self, fds: Iterable[int]) -> set[int]:
        """Waits for an event and does the sampling work that is due. Returns the readable `fds`."""
        poller = select.poll()
        for fd in fds:
            poller.register(fd, select.POLLIN)
        if self.stopped_by:
            return {fd for fd, _ in poller.poll(_MAX_SLEEP_S * 1000)}
        poller.register(self._kernel_events, select.POLLIN)
        due_at = min(self._wakes_at, self._cuts_at, self._ends_at)
        ready = {fd for fd, _ in poller.poll(max(due_at - time.monotonic(), 0) * 1000)}
        ours = self._kernel_events.fileno()
        woken_by = dict(self._kernel_events.poll(0) if ours in ready else ())
        if self._session.capture.runtime_fd in woken_by:
            self._sleep_s = _FIRST_SLEEP_S
        if woken_by or time.monotonic() >= due_at:
            try:
                self._step()
            except (OSError, ProfilerError) as error:  # the history can still be saved
                self.stopped_by, self.failure = StopReason.CUT, str(error)
                self.close()
        return ready - {ours}

    def stop(self, cause: StopReason = StopReason.REQUESTED) -> None:
        """Adds the last interval, and releases everything in the kernel."""
        if not self.stopped_by:
            self.stopped_by = cause
            self._session.stop()
            self._cut()
            self.close()

    def _step(self) -> None:
        now = time.monotonic()
        self._wakes_at, self._sleep_s = now + self._sleep_s, min(2 * self._sleep_s, _MAX_SLEEP_S)
        if now >= self._ends_at:
            self.stop(StopReason.DURATION)
        elif not self._session.read():
            self.stop(StopReason.TARGET_EXITED)
        elif now >= self._cuts_at:
            self._cut()
            interval_s = self._options.interval_s
            self._cuts_at = max(self._cuts_at + interval_s, time.monotonic() + interval_s / 2)
            if abs(self._ends_at - self._cuts_at) < interval_s / 4:  # avoids a tiny last interval
                self._cuts_at = self._ends_at

    def _cut(self) -> None:
        date_ns = time.time_ns()
        profile, counts, outcomes = self._session.cut(time.monotonic_ns())
        profile = profile._replace(time_ns=date_ns - profile.duration_ns)
        extent = RUN if self.stopped_by is StopReason.TARGET_EXITED else SPAN
        profile = self._history.named(with_extent(profile, extent))
        self._history.add(Interval(profile, totals_of(profile, counts, outcomes)))
        self.intervals += 1
