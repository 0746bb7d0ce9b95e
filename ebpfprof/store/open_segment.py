"""The segment to which the windows of one kind are being added."""

from ebpfprof.store import batches
from ebpfprof.store.atomic import GrowingFile
from ebpfprof.store.batches import Batch, Times
from ebpfprof.store.dictionary import Dictionary
from ebpfprof.store.layout import HOUR_NS, Segment
from ebpfprof.store.retention import Retention
from ebpfprof.store.window import ProfileWindow

_MAX_DICTIONARY_BYTES = 12 << 20


class OpenSegment:
    """It repeats all that its dictionary has defined before, and so stands alone."""

    def __init__(self, segment: Segment, folder: str, dictionary: Dictionary) -> None:
        self.segment = segment
        self.file = GrowingFile(segment.path(folder))
        self._dictionary = dictionary
        self._defined_bytes = 0
        self._times: Times | None = None

    def append(self, window: ProfileWindow) -> None:
        profile = window.profile
        start_ns, duration_ns = profile.time_ns, profile.duration_ns
        times = Times(
            start_ns, start_ns, start_ns + duration_ns, duration_ns, profile.period, profile.losses
        )
        rows = self._dictionary.rows_of(window)
        definitions = bytes(self._dictionary.definitions[self._defined_bytes :])
        self.file.append(batches.pack(Batch(times, definitions, rows), self._times))
        self._defined_bytes += len(definitions)
        self._times = times.joined(self._times)

    def takes(self, window: ProfileWindow, retention: Retention) -> bool:
        if self._times is None:
            return False
        start_ns, first_ns = window.profile.time_ns, self._times.first_start_ns
        return (
            self._times.last_start_ns <= start_ns < first_ns + retention.segment_ns()
            and start_ns // HOUR_NS == first_ns // HOUR_NS
            and self.dictionary_for(window, retention) is not None
            and self.file.is_intact()
        )

    def dictionary_for(self, window: ProfileWindow, retention: Retention) -> Dictionary | None:
        """Its own, while that is of use: a query is fastest over segments that share one."""
        is_of_use = (
            self._dictionary.suits(window.profile)
            and self._dictionary.memory_bytes() < _MAX_DICTIONARY_BYTES
            and self.file.size < retention.segment_bytes()
        )
        return self._dictionary if is_of_use else None
