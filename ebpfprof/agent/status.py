"""What the agent's loop tells the threads that answer HTTP, and what they ask of it."""

import os
import threading
import time
from collections import Counter

from ebpfprof.agent.gathering import Gathering
from ebpfprof.session.continuous import Cut

MAX_PULLS = 8

_STALLED_AFTER_S = 30


class Tallies:
    """Of one kind of window, since the start."""

    def __init__(self) -> None:
        self.windows = 0
        self.outcomes: Counter[str] = Counter()  # replaced whole, for other threads read it
        self.lost_samples = self.lost_events = self.lost_records = self.throttled = 0

    def add(self, cut: Cut) -> None:
        self.outcomes = self.outcomes + Counter(cut.outcomes)
        self.lost_samples += cut.counts.lost
        self.lost_events += cut.counts.lost_events
        self.lost_records += cut.counts.lost_records
        self.throttled += cut.counts.throttled


class Pull:
    """A request for the next few seconds."""

    def __init__(self, kind: str, seconds: float) -> None:
        self.kind = kind
        self.seconds = seconds
        self.ends_at: int | None = None  # monotonic; None until it has begun
        self.gathering = Gathering()
        self.is_over = threading.Event()


class Status:
    def __init__(self, kinds: list[str]) -> None:
        self.tallies = {kind: Tallies() for kind in kinds}
        self.hertz = 0
        self.sheddings = 0
        self.failed_reloads = 0
        self.listen_token = ""
        self.window_labels: dict[str, str] = {}
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._trouble = "it has not started"
        self._beat_at = time.monotonic()
        self._pulls: list[Pull] = []
        self._lock = threading.RLock()

    def beat(self, trouble: str = "") -> None:
        self._beat_at, self._trouble = time.monotonic(), trouble

    def trouble(self) -> str:
        """Why sampling has stopped, if it has."""
        silence = time.monotonic() - self._beat_at
        return (
            f"nothing was read for {silence:.0f} s" if silence > _STALLED_AFTER_S else self._trouble
        )

    def request(self, pull: Pull) -> bool:
        with self._lock:
            if len(self.open_pulls()) == MAX_PULLS:
                return False
            self._pulls.append(pull)
        os.eventfd_write(self.wakeup, 1)
        return True

    def open_pulls(self) -> list[Pull]:
        with self._lock:
            self._pulls = [each for each in self._pulls if not each.is_over.is_set()]
            return self._pulls.copy()
