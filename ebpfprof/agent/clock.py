"""Windows are cut by the monotonic clock, at round times of the wall clock, which dates them."""

import logging
import time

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
