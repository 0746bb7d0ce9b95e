"""The options of top. The parser imports this module, so it must stay light."""

from typing import NamedTuple

from ebpfprof.session.request import RecordingRequest

FUNCTION_ORDERS = ("self", "total", "name", "file")
DEFAULT_RECENT_S = 5


class TopOptions(NamedTuple):
    request: RecordingRequest
    interval_s: float
    recent_s: float | None  # None: the default on a screen, and one interval in plain tables
    order: str
    filter_words: str
    is_cumulative: bool
    is_plain: bool
    max_functions: int  # in a plain table; 0 for all
    is_verbose: bool

    def recent_intervals(self, has_screen: bool) -> int:
        recent_s = self.recent_s or (DEFAULT_RECENT_S if has_screen else self.interval_s)
        return max(round(recent_s / self.interval_s), 1)
