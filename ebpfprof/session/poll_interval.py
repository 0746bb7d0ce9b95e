"""How long a recording sleeps between reads.

Each waking finds the caches cold, and costs as much as a hundred samples. A ring that fills up
ends the sleep.
"""

import time
from collections.abc import Callable

_FIRST_S = 0.01  # so that even a brief command is met while its files are there
# What a runtime keeps in memory is lost with its process, so the last samples may lack names.
# We hurry only as much as it takes to keep those a small share of that runtime's.
_LEARNING_S = 0.025
_SHARE_AT_RISK = 0.005
_USUAL_S = 0.2
_LONGEST_S = 1.0
_CALMING = 1.15  # from the usual to the longest in about five seconds


class PollInterval:
    def __init__(self, may_doze: bool) -> None:
        self.sleep_s = _FIRST_S
        self._longest_s = _LONGEST_S if may_doze else _USUAL_S
        self._settled_since = time.monotonic()

    def sleep(
        self,
        at_most_s: float,
        poll: Callable[[float], list[tuple[int, int]]],
        look_for_news: Callable[[], bool],
    ) -> set[int]:
        """Returns the descriptors that have ended it. Samples can wait, but a new mapping's file
        may soon be gone, so a long sleep is broken to look for news.
        """
        left = min(at_most_s, self.sleep_s)
        while not (ready := poll(min(left, _USUAL_S))) and left > _USUAL_S and not look_for_news():
            left -= _USUAL_S
        return {fd for fd, _ in ready}

    def unsettle(self) -> None:
        self._settled_since = time.monotonic()

    def after_read(self, is_calm: bool, is_learning: bool) -> None:
        """Calm is a target whose processes have not changed. Learning is from their memory."""
        if is_learning:
            bearable = _SHARE_AT_RISK * (time.monotonic() - self._settled_since)
            self.sleep_s = min(2 * self.sleep_s, max(_LEARNING_S, bearable), _USUAL_S)
        elif not is_calm or self.sleep_s < _USUAL_S:
            self.sleep_s = min(2 * self.sleep_s, _USUAL_S)
        else:
            self.sleep_s = min(_CALMING * self.sleep_s, self._longest_s)
