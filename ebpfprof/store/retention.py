"""Which segments have to go."""

import logging
from typing import NamedTuple

from ebpfprof.store.layout import HOUR_NS, SECOND_NS, Segment

_MS_NS = 10**6
_LEAST_SEGMENTS = 16  # they go whole, so none may be much of the store
_MAX_SEGMENT_BYTES = 64 << 20

_log = logging.getLogger(__name__)


class Retention(NamedTuple):
    max_age_s: float
    max_bytes: int

    def segment_ns(self) -> int:
        return int(min(HOUR_NS, self.max_age_s * SECOND_NS / _LEAST_SEGMENTS))

    def segment_bytes(self) -> int:
        return min(_MAX_SEGMENT_BYTES, self.max_bytes // _LEAST_SEGMENTS)


class RetentionClock:
    """The clock by which segments age. It follows the windows' times, but never backwards,
    and not through a leap that would expire most of them at once.
    """

    def __init__(self, newest: Segment | None) -> None:
        self._reading_ns = newest.odometer_ms * _MS_NS if newest else 0
        self._time_ns = newest.start_s * SECOND_NS if newest else None

    @property
    def reading_ms(self) -> int:
        return self._reading_ns // _MS_NS

    def advance(self, time_ns: int, duration_ns: int, retention: Retention) -> None:
        step_ns = 0 if self._time_ns is None else time_ns - self._time_ns
        if step_ns > max(retention.max_age_s * SECOND_NS / 2, 2 * duration_ns):
            _log.warning(
                "the clock is %.0f s past the store's last window, which is over half the "
                "retention; in case it is wrong, the old windows age from here on",
                step_ns / SECOND_NS,
            )
            step_ns = retention.segment_ns()
        elif step_ns < -duration_ns:
            _log.warning(
                "the clock has gone back by %.0f s; the store keeps the windows of both passes",
                -step_ns / SECOND_NS,
            )
        self._time_ns = time_ns
        self._reading_ns += max(step_ns, _MS_NS)  # so that no two segments get one name


def expired(sizes: dict[Segment, int], now_ms: int, retention: Retention) -> list[Segment]:
    """`sizes` is in the order of writing. The newest segment always stays."""
    doomed = []
    total = 0
    next_begun_ms: dict[str, int] = {}
    for segment, size in reversed(sizes.items()):
        latest_end_ms = segment.odometer_ms + HOUR_NS // _MS_NS
        end_ms = min(next_begun_ms.get(segment.kind, latest_end_ms), latest_end_ms)
        total += size
        if next_begun_ms and (
            total > retention.max_bytes or now_ms - end_ms > retention.max_age_s * 1000
        ):
            doomed.append(segment)
        next_begun_ms[segment.kind] = segment.odometer_ms
    return doomed[::-1]
