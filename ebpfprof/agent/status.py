"""The state that the agent's loop shares with the threads that serve HTTP."""

import os
import threading
import time
from collections import Counter
from operator import add

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Labels, Location, Mapping, Profile, Sample
from ebpfprof.session.continuous import WindowResult

MAX_PULLS = 8

_STALLED_AFTER_S = 30


class ProfileSum:
    """Adds up consecutive cuts, into a window or into the reply to a pull."""

    def __init__(self) -> None:
        self._whole: Profile | None = None
        self._mappings: dict[Mapping, None] = {}
        self._samples: dict[tuple[tuple[Location, ...], Labels], Sample] = {}

    def add(self, cut: Profile) -> None:
        whole = self._whole or cut._replace(duration_ns=0, samples=[], losses=Losses())
        self._whole = whole._replace(
            duration_ns=whole.duration_ns + cut.duration_ns, losses=whole.losses.plus(cut.losses)
        )
        self._mappings |= dict.fromkeys(cut.mappings)
        for sample in cut.samples:
            key = (tuple(sample.stack), sample.labels)
            if known := self._samples.get(key):
                sample = Sample(known.stack, tuple(map(add, known.values, sample.values)), key[1])  # noqa: PLW2901
            self._samples[key] = sample

    def profile(self) -> Profile:
        """Needs at least one cut. Leaves out the mappings that no sample uses."""
        assert self._whole is not None
        samples = list(self._samples.values())
        used = {location.mapping for location in set().union(*(key[0] for key in self._samples))}
        mappings = [mapping for mapping in self._mappings if mapping in used]
        return self._whole._replace(mappings=mappings, samples=samples)


class ModeCounters:
    """The totals of one kind of window since the agent started."""

    def __init__(self) -> None:
        self.windows = 0
        self.outcomes: Counter[str] = Counter()  # replaced, never changed: other threads read it
        self.lost = dict.fromkeys(("samples", "events", "records", "throttles"), 0)

    def add(self, cut: WindowResult) -> None:
        self.outcomes = self.outcomes + Counter(cut.outcomes)
        self.lost["samples"] += cut.counts.lost
        self.lost["events"] += cut.counts.lost_events
        self.lost["records"] += cut.counts.lost_records
        self.lost["throttles"] += cut.counts.throttled


class Pull:
    """An HTTP request for a profile of the next few seconds."""

    def __init__(self, kind: str, seconds: float) -> None:
        self.kind = kind
        self.seconds = seconds
        self.ends_at: int | None = None  # monotonic; None until it has begun
        self.total = ProfileSum()
        self.is_done = threading.Event()


class AgentStatus:
    def __init__(self, kinds: list[str]) -> None:
        self.counters = {kind: ModeCounters() for kind in kinds}
        self.hertz = 0
        self.cache_drops = 0
        self.failed_reloads = 0
        self.listen_token = ""
        self.window_labels: dict[str, str] = {}
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._problem = "the agent has not started"
        self._heartbeat_at = time.monotonic()
        self._pulls: list[Pull] = []
        self._lock = threading.RLock()

    def heartbeat(self, problem: str = "") -> None:
        self._heartbeat_at, self._problem = time.monotonic(), problem

    def problem(self) -> str:
        """Returns why sampling has stopped, or an empty string."""
        silence = time.monotonic() - self._heartbeat_at
        return (
            f"nothing was read for {silence:.0f} s" if silence > _STALLED_AFTER_S else self._problem
        )

    def add_pull(self, pull: Pull) -> bool:
        """Returns False if too many are running."""
        with self._lock:
            if len(self.open_pulls()) == MAX_PULLS:
                return False
            self._pulls.append(pull)
        os.eventfd_write(self.wakeup, 1)
        return True

    def open_pulls(self) -> list[Pull]:
        with self._lock:
            self._pulls = [each for each in self._pulls if not each.is_done.is_set()]
            return self._pulls.copy()
