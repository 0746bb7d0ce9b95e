"""The agent's main loop: reads samples, cuts windows, keeps the budgets and handles signals."""

import logging
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from ebpfprof.agent.budgets import CpuBudget, MemoryBudget, resident_bytes
from ebpfprof.agent.labels import Labeller, PodNames
from ebpfprof.agent.settings import AgentSettings
from ebpfprof.agent.sinks import Sinks
from ebpfprof.agent.status import AgentStatus, ProfileSum
from ebpfprof.errors import ProfilerError
from ebpfprof.modes.cpu import MAX_FLUSH_DELAY_NS
from ebpfprof.profile.conventions import SPAN, with_extent
from ebpfprof.profile.losses import Losses
from ebpfprof.session.continuous import ContinuousSession
from ebpfprof.session.poll_interval import AFTER_EXEC_S
from ebpfprof.session.signals import AgentSignals
from ebpfprof.store.window import ProfileWindow

_POLL_INTERVAL_S = 1.0
_LOSS_LOG_INTERVAL_S = 600
_MIN_CLOCK_STEP_NS = 500_000_000

_log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        settings: AgentSettings,
        sessions: Mapping[str, ContinuousSession],
        sinks: Sinks,
        status: AgentStatus,
    ) -> None:
        self._sessions = sessions
        self._sinks = sinks
        self._status = status
        self._pods = PodNames(settings.fixed.pods)
        self._clock = WallClock()
        self._windows = {kind: ProfileSum() for kind in sessions}
        self._window_start = self._cut_at = 0
        self._cpu_time = 0.0
        self._has_target = True
        self._last_error = ""
        self._next_loss_log = 0.0
        status.hertz = settings.frequency
        self._apply_settings(settings)

    def run(
        self, signals: AgentSignals, read_settings: Callable[[], AgentSettings], pidfds: list[int]
    ) -> None:
        """Runs until a stop signal comes, or all processes of `pidfds` have exited."""
        with select.epoll() as poller, closing(self._pods):
            runtime_fds = {session.capture.runtime_fd for session in self._sessions.values()}
            for fd in (*runtime_fds, *(session.fd for session in self._sessions.values())):
                poller.register(fd, select.EPOLLIN | select.EPOLLET)
            for fd in (signals.fd, self._status.wakeup):
                poller.register(fd, select.EPOLLIN)
            for fd in pidfds:
                poller.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
            running, interval_s = set(pidfds), _POLL_INTERVAL_S
            self._start()
            while running or not pidfds:
                left = (self._next_cut() - time.monotonic_ns()) / 1e9
                ready = {fd for fd, _ in poller.poll(min(max(left, 0), interval_s))}
                longer_s = min(2 * interval_s, _POLL_INTERVAL_S)
                interval_s = AFTER_EXEC_S if ready & runtime_fds else longer_s
                running -= ready
                requests = signals.take_orders() if signals.fd in ready else set()
                if "stop" in requests:
                    break
                try:
                    self._step()
                    if "reload" in requests:
                        self._reload(read_settings)
                except (OSError, ProfilerError) as error:  # such as running out of descriptors
                    self._recover(error)
        self._finish()

    def _start(self) -> None:
        self._window_start = self._cut_at = time.monotonic_ns()
        self._cpu_time = time.process_time()
        for session in self._sessions.values():
            session.start(self._cut_at)
        self._status.heartbeat()
        pace = (self._settings.frequency, self._settings.interval_s)
        _log.info("Sampling %s at %d Hz, in windows of %g s.", " and ".join(self._sessions), *pace)

    def _step(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._status.wakeup)
        if (now := time.monotonic_ns()) >= self._next_cut():
            if now < self._window_end():
                self._cut(now)
            else:
                due = self._clock.round_time(now, self._interval_ns)
                self._cut(due if due > max(self._cut_at, now - MAX_FLUSH_DELAY_NS // 2) else now)
                self._keep_budgets(self._end_window())
        has_target = all([session.read() for session in self._sessions.values()])  # noqa: C419
        if has_target != self._has_target and self._settings.fixed.cgroup:
            _log.warning("The cgroup is %s.", "back" if has_target else "gone; waiting for it")
        self._has_target = has_target
        self._status.heartbeat("" if has_target else "the target is gone")

    def _recover(self, error: Exception) -> None:
        if str(error) != self._last_error:
            _log.error("Continuing after an error: %s", error)
        self._last_error = str(error)
        self._status.heartbeat(self._last_error)
        time.sleep(_POLL_INTERVAL_S)

    def _finish(self) -> None:
        self._status.heartbeat("the agent is stopping")
        for session in self._sessions.values():
            session.stop()
        self._cut(time.monotonic_ns())
        self._end_window()
        for pull in self._status.open_pulls():
            pull.is_done.set()

    def _window_end(self) -> int:
        """Windows end at round times, so that all hosts and typical queries share their bounds."""
        return self._clock.round_time(self._window_start, self._interval_ns) + self._interval_ns

    def _next_cut(self) -> int:
        """A pull starts and ends with an extra cut, which does not end the window."""
        return min([self._window_end(), *(pull.ends_at or 0 for pull in self._status.open_pulls())])

    def _cut(self, now: int) -> None:
        pulls, date = self._status.open_pulls(), self._clock.date(self._cut_at)
        for kind, session in self._sessions.items():
            cut = session.cut(now)
            self._status.counters[kind].add(cut)
            self._log_losses(cut.profile.losses)
            profile = self._labeller.apply(cut.profile._replace(time_ns=date))
            self._windows[kind].add(profile)
            for pull in pulls:
                if pull.kind == kind and pull.ends_at is not None:
                    pull.total.add(with_extent(profile, SPAN))
        self._cut_at = now
        for pull in pulls:
            if pull.ends_at is None:
                pull.ends_at = now + int(pull.seconds * 1e9)
            elif now >= pull.ends_at:
                pull.is_done.set()

    def _log_losses(self, losses: Losses) -> None:
        if any(losses) and time.monotonic() >= self._next_loss_log:
            self._next_loss_log = time.monotonic() + _LOSS_LOG_INTERVAL_S
            _log.warning("In the last window: %s", " ".join(losses.sentences()))

    def _end_window(self) -> float:
        """Ends the window at the last cut, and returns its length in seconds."""
        for kind, total in self._windows.items():
            labels = self._labeller.window_labels
            self._sinks.submit(ProfileWindow(os.urandom(16).hex(), kind, labels, total.profile()))
            self._status.counters[kind].windows += 1
        self._windows = {kind: ProfileSum() for kind in self._sessions}
        self._clock.follow_steps()
        start, self._window_start = self._window_start, self._cut_at
        return (self._cut_at - start) / 1e9

    def _keep_budgets(self, elapsed_s: float) -> None:
        before, self._cpu_time = self._cpu_time, time.process_time()
        self._cpu_budget.spend(self._cpu_time - before, elapsed_s)
        self._set_frequency(self._cpu_budget.hertz)
        if self._memory_budget.should_drop_caches(resident := resident_bytes(), time.monotonic()):
            for session in self._sessions.values():
                session.drop_caches()
            self._status.cache_drops += 1
            self._memory_budget.dropped_caches(resident, resident_bytes(), time.monotonic())

    def _set_frequency(self, hertz: int) -> None:
        if hertz != self._status.hertz:
            for session in self._sessions.values():
                session.set_frequency(hertz)
            self._status.hertz = hertz

    def _reload(self, read_settings: Callable[[], AgentSettings]) -> None:
        old = self._settings.fixed
        try:
            settings = read_settings()
            if old.listen and not old.listen.is_loopback and not settings.listen_token:
                raise ProfilerError(f"listening on {old.listen} still takes a token")
            self._sinks.check(settings)
            self._set_frequency(settings.frequency)
        except ProfilerError as error:
            self._status.failed_reloads += 1
            _log.error("The settings stay as they were: %s", error)
            return
        # The open window keeps the labels and the destinations under which it was taken.
        self._cut(time.monotonic_ns())
        self._end_window()
        self._apply_settings(settings._replace(fixed=old))
        self._sinks.update(settings)
        _log.info("Reloaded the settings.")
        if changed := old.differences(settings.fixed):
            _log.warning("These changes take a restart: %s.", ", ".join(changed))

    def _apply_settings(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._interval_ns = round(settings.interval_s * 1e9)
        self._labeller = Labeller(settings, self._pods)
        self._cpu_budget = CpuBudget(settings.cpu_budget, settings.frequency)
        self._memory_budget = MemoryBudget(settings.memory_budget)
        self._status.listen_token = settings.listen_token
        self._status.window_labels = self._labeller.window_labels


class WallClock:
    """Converts monotonic times to dates.

    NTP slews both clocks alike, so the offset is constant and windows adjoin exactly until the wall
    clock is stepped.
    """

    def __init__(self) -> None:
        self._offset = _wall_offset()

    def date(self, monotonic_ns: int) -> int:
        return monotonic_ns + self._offset

    def round_time(self, monotonic_ns: int, interval_ns: int) -> int:
        """Returns the latest time up to `monotonic_ns` whose date is a multiple of the interval."""
        return monotonic_ns - self.date(monotonic_ns) % interval_ns

    def follow_steps(self) -> None:
        offset = _wall_offset()
        if abs(step := offset - self._offset) > _MIN_CLOCK_STEP_NS:
            self._offset = offset
            _log.warning(
                "The clock has stepped by %+.1f s; windows follow it from here.", step / 1e9
            )


def _wall_offset() -> int:
    """Takes the largest of three: preemption between the two readings makes it too small."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))
