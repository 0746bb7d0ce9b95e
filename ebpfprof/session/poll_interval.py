"""How long a recording sleeps between reads.

Each wake-up finds the caches cold, and costs as much as a hundred samples. A ring that fills up
ends the sleep.
"""

import time
from collections.abc import Callable

_FIRST_S = 0.01  # so that even a brief command's files are opened while it runs
AFTER_EXEC_S = 0.002  # by then, a new program has mapped its libraries
_USUAL_S = 0.2
_IDLE_S = 1.0
_IDLE_GROWTH = 1.15  # from the usual to the idle interval in about five seconds
# A runtime's names are read from its process, so samples that are read after it exits may lack
# them. While names are being read, the interval is kept at this share of the runtime's age.
_SHARE_AT_RISK = 0.005
_WARM_UP_S = 0.025  # but no shorter than this


class PollInterval:
    def __init__(self, may_idle: bool) -> None:
        self.sleep_s = _FIRST_S
        self._longest_s = _IDLE_S if may_idle else _USUAL_S
        self._warm_up_start = time.monotonic()

    def sleep(
        self,
        at_most_s: float,
        poll: Callable[[float], list[tuple[int, int]]],
        read_sideband: Callable[[], bool],
    ) -> set[int]:
        """Returns the ready descriptors.

        Samples can wait, but a newly mapped file may soon be gone. So a long sleep is interrupted
        to read the sideband, and ends if a process has changed.
        """
        left = min(at_most_s, self.sleep_s)
        while not (ready := poll(min(left, _USUAL_S))) and left > _USUAL_S and not read_sideband():
            left -= _USUAL_S
        return {fd for fd, _ in ready}

    def restart_warm_up(self) -> None:
        """A runtime was detected, or has freed code."""
        self._warm_up_start = time.monotonic()

    def after_read(self, is_idle: bool, has_read_memory: bool) -> None:
        """A target is idle while none of its processes changes."""
        if has_read_memory:
            longest = _SHARE_AT_RISK * (time.monotonic() - self._warm_up_start)
            self.sleep_s = min(2 * self.sleep_s, max(_WARM_UP_S, longest), _USUAL_S)
        elif not is_idle or self.sleep_s < _USUAL_S:
            self.sleep_s = min(2 * self.sleep_s, _USUAL_S)
        else:
            self.sleep_s = min(_IDLE_GROWTH * self.sleep_s, self._longest_s)
