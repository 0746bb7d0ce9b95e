"""Keeps the agent's own CPU time and memory within their budgets."""

import logging
import mmap

_BURST_S = 30  # new programs cost more at first, so this much unused budget carries over
_HEADROOM = 2.5  # the rate doubles only if this multiple of the cost fits the budget
_MAX_PAUSE_S = 600

_log = logging.getLogger(__name__)


class CpuBudget:
    """Chooses the sampling rate. Weights stay right, since each sample carries its own period."""

    def __init__(self, cores: float, wanted_hertz: int) -> None:
        self.hertz = self._wanted_hertz = wanted_hertz
        self._cores = cores
        self._saved_s = cores * _BURST_S
        self._has_warned = False

    def spend(self, cpu_s: float, elapsed_s: float) -> None:
        full, allowed = self._cores * _BURST_S, self._cores * elapsed_s
        self._saved_s = min(max(self._saved_s + allowed - cpu_s, 0), full)
        if not self._saved_s:
            self._slow_down(cpu_s / elapsed_s)
        elif (
            self._saved_s == full
            and cpu_s * _HEADROOM < allowed
            and self.hertz < self._wanted_hertz
        ):
            self.hertz, self._has_warned = min(2 * self.hertz, self._wanted_hertz), False
            _log.info("Within the CPU budget again: sampling at %d Hz.", self.hertz)

    def _slow_down(self, cores: float) -> None:
        over = f"Using {cores:.2%} of a core, over the budget of {self._cores:.2%}"
        if self.hertz > 1:
            self.hertz = max(int(self.hertz * min(max(self._cores / cores, 0.25), 0.75)), 1)
            _log.warning("%s: sampling at %d Hz. Weights stay right.", over, self.hertz)
        elif not self._has_warned:
            self._has_warned = True
            _log.warning("%s, even at 1 Hz: raise --cpu-budget or --interval.", over)


class MemoryBudget:
    """Decides when to drop caches. Refilling them costs CPU, so it backs off if that fails."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pause_s = 0.0
        self._paused_until = 0.0

    def should_drop_caches(self, resident: int, now: float) -> bool:
        return resident > self._limit and now >= self._paused_until

    def dropped_caches(self, before: int, after: int, now: float) -> None:
        is_within = after <= self._limit
        self._pause_s = 0 if is_within else min(max(2 * self._pause_s, _BURST_S), _MAX_PAUSE_S)
        self._paused_until = now + self._pause_s
        _log.warning(
            "Using %d MiB, over the budget of %d: dropped the caches, which leaves %d%s.",
            *(size >> 20 for size in (before, self._limit, after)),
            "" if is_within else "; raise --memory-budget",
        )


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
