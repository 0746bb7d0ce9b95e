"""Keeps the agent's own CPU time and memory within what it was given."""

import logging
import mmap

_BURST_S = 30  # new programs cost more for a moment; this long a share can be saved up for that
_SPARE = 2.5  # the rate doubles only if that would still leave room
_MAX_PAUSE_S = 600

_log = logging.getLogger(__name__)


class CpuBudget:
    """Each sample weighs the time since the last, so a lower rate loses detail but no weight."""

    def __init__(self, cores: float, wanted_hertz: int) -> None:
        self.hertz = self._wanted_hertz = wanted_hertz
        self._cores = cores
        self._saved_s = cores * _BURST_S
        self._has_given_up = False

    def spend(self, cpu_s: float, elapsed_s: float) -> None:
        full, allowed = self._cores * _BURST_S, self._cores * elapsed_s
        self._saved_s = min(max(self._saved_s + allowed - cpu_s, 0), full)
        if not self._saved_s:
            self._slow_down(cpu_s / elapsed_s)
        elif self._saved_s == full and cpu_s * _SPARE < allowed and self.hertz < self._wanted_hertz:
            self.hertz, self._has_given_up = min(2 * self.hertz, self._wanted_hertz), False
            _log.info("Within the CPU budget again: sampling at %d Hz.", self.hertz)

    def _slow_down(self, cores: float) -> None:
        over = f"Using {cores:.2%} of a core, over the budget of {self._cores:.2%}"
        if self.hertz > 1:
            self.hertz = max(int(self.hertz * min(max(self._cores / cores, 0.25), 0.75)), 1)
            _log.warning("%s: sampling at %d Hz. Weights stay right.", over, self.hertz)
        elif not self._has_given_up:
            self._has_given_up = True
            _log.warning("%s, even at 1 Hz: raise --cpu-budget or --interval.", over)


class MemoryBudget:
    """Caches cost CPU time to fill again, so shedding that does not help grows rarer."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pause_s = 0.0
        self._paused_until = 0.0

    def calls_for_shedding(self, resident: int, now: float) -> bool:
        return resident > self._limit and now >= self._paused_until

    def have_shed(self, before: int, after: int, now: float) -> None:
        is_within = after <= self._limit
        self._pause_s = 0 if is_within else min(max(2 * self._pause_s, _BURST_S), _MAX_PAUSE_S)
        self._paused_until = now + self._pause_s
        _log.warning(
            "Using %d MiB, over the budget of %d: shed the caches, which leaves %d%s.",
            *(size >> 20 for size in (before, self._limit, after)),
            "" if is_within else "; raise --memory-budget",
        )


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
