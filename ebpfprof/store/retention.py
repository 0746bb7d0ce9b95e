"""Decides which segments to delete."""

import logging
from typing import NamedTuple

from ebpfprof.store.layout import HOUR_NS, SECOND_NS, Segment

_MS_NS = 10**6
_MIN_SEGMENTS = 16  # segments are deleted whole, so each must be a small part of the store
_MAX_SEGMENT_BYTES = 64 << 20

_log = logging.getLogger(__name__)


class Retention(NamedTuple):
    max_age_s: float
    max_bytes: int

    def segment_ns(self) -> int:
        return int(min(HOUR_NS, self.max_age_s * SECOND_NS / _MIN_SEGMENTS))

    def segment_bytes(self) -> int:
        return min(_MAX_SEGMENT_BYTES, self.max_bytes // _MIN_SEGMENTS)


class RetentionClock:
    """The clock by which segments age.

    It follows the windows' times, but never goes backwards, and skips a jump that would expire most
    segments at once.
    """

    def __init__(self, newest: Segment | None) -> None:
        self._reading_ns = newest.clock_ms * _MS_NS if newest else 0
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
    """`sizes` is ordered oldest first. The newest segment always stays."""
    to_delete = []
    total = 0
    next_start_ms: dict[str, int] = {}
    for segment, size in reversed(sizes.items()):
        latest_end_ms = segment.clock_ms + HOUR_NS // _MS_NS
        end_ms = min(next_start_ms.get(segment.kind, latest_end_ms), latest_end_ms)
        total += size
        if next_start_ms and (
            total > retention.max_bytes or now_ms - end_ms > retention.max_age_s * 1000
        ):
            to_delete.append(segment)
        next_start_ms[segment.kind] = segment.clock_ms
    return to_delete[::-1]
