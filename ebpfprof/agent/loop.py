"""The agent's main thread: read samples, cut windows, keep the budgets, heed signals."""

import logging
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from ebpfprof.agent.budgets import CpuBudget, MemoryBudget, resident_bytes
from ebpfprof.agent.labels import Labeller, PodNames
from ebpfprof.agent.settings import AgentSettings
from ebpfprof.agent.sinks import Sinks
from ebpfprof.agent.status import AgentStatus, ProfileSum, relabelled
from ebpfprof.errors import ProfilerError
from ebpfprof.modes.cpu import LATEST_CUT_NS
from ebpfprof.profile.conventions import SPAN, with_extent
from ebpfprof.profile.losses import Losses
from ebpfprof.session.continuous import ContinuousSession
from ebpfprof.store.window import ProfileWindow

_PUMP_INTERVAL_S = 1.0
_LOSS_LOG_INTERVAL_S = 600

_log = logging.getLogger(__name__)


class Orders(Protocol):
    fd: int
    """Readable while there is one that has not been taken."""

    def take_orders(self) -> set[str]:
        """Of "stop" and "reload"."""


class Agent:
    def __init__(
        self,
        settings: AgentSettings,
        sessions: Mapping[str, ContinuousSession],
        outlets: Sinks,
        status: AgentStatus,
    ) -> None:
        self._sessions = sessions
        self._outlets = outlets
        self._status = status
        self._pods = PodNames(settings.fixed.pods)
        self._clock = WallClock()
        self._windows = {kind: ProfileSum() for kind in sessions}
        self._window_start = self._cut_at = 0
        self._cpu_time = 0.0
        self._is_target_there = True
        self._last_error = ""
        self._next_loss_log = 0.0
        status.hertz = settings.frequency
        self._adopt(settings)

    def run(
        self, orders: Orders, read_settings: Callable[[], AgentSettings], pidfds: list[int]
    ) -> None:
        """Until it is told to stop, or the processes behind `pidfds` have all ended."""
        with select.epoll() as poller:
            for session in self._sessions.values():
                poller.register(session.fd, select.EPOLLIN | select.EPOLLET)
            for fd in (orders.fd, self._status.wakeup):
                poller.register(fd, select.EPOLLIN)
            for fd in pidfds:
                poller.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
            running = set(pidfds)
            self._start()
            while running or not pidfds:
                left = (self._next_cut() - time.monotonic_ns()) / 1e9
                ready = {fd for fd, _ in poller.poll(min(max(left, 0), _PUMP_INTERVAL_S))}
                running -= ready
                taken = orders.take_orders() if orders.fd in ready else set()
                if "stop" in taken:
                    break
                try:
                    self._turn()
                    if "reload" in taken:
                        self._reload(read_settings)
                except (OSError, ProfilerError) as error:  # such as running out of descriptors
                    self._bear(error)
        self._finish()

    def _start(self) -> None:
        self._window_start = self._cut_at = time.monotonic_ns()
        self._cpu_time = time.process_time()
        for session in self._sessions.values():
            session.start(self._cut_at)
        self._status.beat()
        pace = (self._settings.frequency, self._settings.interval_s)
        _log.info("Sampling %s at %d Hz, in windows of %g s.", " and ".join(self._sessions), *pace)

    def _turn(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._status.wakeup)
        if (now := time.monotonic_ns()) >= self._next_cut():
            if now < self._window_end():
                self._cut(now)
            else:
                due = self._clock.round_time(now, self._interval_ns)
                self._cut(due if due > max(self._cut_at, now - LATEST_CUT_NS // 2) else now)
                self._keep_budgets(self._end_window())
        is_there = all([session.read() for session in self._sessions.values()])  # noqa: C419
        if is_there != self._is_target_there and self._settings.fixed.cgroup:
            _log.warning("The cgroup is %s.", "back" if is_there else "gone; waiting for it")
        self._is_target_there = is_there
        self._status.beat("" if is_there else "the target is gone")

    def _bear(self, error: Exception) -> None:
        if str(error) != self._last_error:
            _log.error("Going on after a failure: %s", error)
        self._last_error = str(error)
        self._status.beat(self._last_error)
        time.sleep(_PUMP_INTERVAL_S)

    def _finish(self) -> None:
        self._status.beat("the agent is stopping")
        for session in self._sessions.values():
            session.stop()
        self._cut(time.monotonic_ns())
        self._end_window()
        for pull in self._status.open_pulls():
            pull.is_over.set()

    def _window_end(self) -> int:
        """On a round time, so that hosts' windows and people's ranges have the same bounds."""
        return self._clock.round_time(self._window_start, self._interval_ns) + self._interval_ns

    def _next_cut(self) -> int:
        """A pull begins and ends with a cut of its own, which no window notices."""
        return min([self._window_end(), *(pull.ends_at or 0 for pull in self._status.open_pulls())])

    def _cut(self, now: int) -> None:
        pulls, date = self._status.open_pulls(), self._clock.date(self._cut_at)
        for kind, session in self._sessions.items():
            cut = session.cut(now)
            self._status.tallies[kind].add(cut)
            self._log_losses(cut.profile.losses)
            profile = relabelled(cut.profile._replace(time_ns=date), self._labeller.relabel)
            self._windows[kind].add(profile)
            for pull in pulls:
                if pull.kind == kind and pull.ends_at is not None:
                    pull.gathering.add(with_extent(profile, SPAN))
        self._cut_at = now
        for pull in pulls:
            if pull.ends_at is None:
                pull.ends_at = now + int(pull.seconds * 1e9)
            elif now >= pull.ends_at:
                pull.is_over.set()

    def _log_losses(self, losses: Losses) -> None:
        if any(losses) and time.monotonic() >= self._next_loss_log:
            self._next_loss_log = time.monotonic() + _LOSS_LOG_INTERVAL_S
            _log.warning("In the last window: %s", " ".join(losses.sentences()))

    def _end_window(self) -> float:
        """At the last cut. Returns its length in seconds."""
        for kind, gathering in self._windows.items():
            labels = self._labeller.window_labels
            self._outlets.submit(
                ProfileWindow(os.urandom(16).hex(), kind, labels, gathering.profile())
            )
            self._status.tallies[kind].windows += 1
        self._windows = {kind: ProfileSum() for kind in self._sessions}
        self._clock.follow_steps()
        start, self._window_start = self._window_start, self._cut_at
        return (self._cut_at - start) / 1e9

    def _keep_budgets(self, elapsed_s: float) -> None:
        before, self._cpu_time = self._cpu_time, time.process_time()
        self._cpu_budget.spend(self._cpu_time - before, elapsed_s)
        self._set_frequency(self._cpu_budget.hertz)
        if self._memory_budget.calls_for_shedding(resident := resident_bytes(), time.monotonic()):
            for session in self._sessions.values():
                session.drop_caches()
            self._status.sheddings += 1
            self._memory_budget.have_shed(resident, resident_bytes(), time.monotonic())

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
            self._outlets.check(settings)
            self._set_frequency(settings.frequency)
        except ProfilerError as error:
            self._status.failed_reloads += 1
            _log.error("The settings stay as they were: %s", error)
            return
        # The open window keeps the labels and the destinations under which it was taken.
        self._cut(time.monotonic_ns())
        self._end_window()
        self._adopt(settings._replace(fixed=old))
        self._outlets.update(settings)
        _log.info("Reloaded the settings.")
        if changed := old.differences(settings.fixed):
            _log.warning("These changes take a restart: %s.", ", ".join(changed))

    def _adopt(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._interval_ns = round(settings.interval_s * 1e9)
        self._labeller = Labeller(settings, self._pods)
        self._cpu_budget = CpuBudget(settings.cpu_budget, settings.frequency)
        self._memory_budget = MemoryBudget(settings.memory_budget)
        self._status.listen_token = settings.listen_token
        self._status.window_labels = self._labeller.window_labels


# MERGED: Windows are cut by the monotonic clock, at round times of the wall clock, which dates them.


_STEP_NS = 500_000_000

_log = logging.getLogger(__name__)


class WallClock:
    """NTP slews both clocks alike. Only a step moves one, so until then windows adjoin exactly."""

    def __init__(self) -> None:
        self._offset = _offset()

    def date(self, monotonic_ns: int) -> int:
        return monotonic_ns + self._offset

    def round_time(self, monotonic_ns: int, interval_ns: int) -> int:
        """The last moment so far whose date is a multiple of the interval."""
        return monotonic_ns - self.date(monotonic_ns) % interval_ns

    def follow_steps(self) -> None:
        offset = _offset()
        if abs(step := offset - self._offset) > _STEP_NS:
            self._offset = offset
            _log.warning(
                "The clock has stepped by %+.1f s; windows follow it from here.", step / 1e9
            )


def _offset() -> int:
    """We may be preempted between two readings, which only ever makes the offset smaller."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))
