"""What is kept of calls that have ended: sums, latencies, and on request each by itself."""

# Compiled with mypyc.

from collections.abc import Iterator
from struct import Struct
from typing import Final, NamedTuple

from ebpfprof.modes.trace.calls import WITHOUT_TIME, Call, Ending, Track
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackCounts
from ebpfprof.uprobes.planning.points import Traced

MAX_LOGGED_CALLS: Final = 2_000_000

_SIGNIFICANT_BITS: Final = 8  # of a latency, so that a percentile is less than 1% low
_ENDINGS: Final = tuple(Ending)
_ROW: Final = Struct("=qqqIIIIB?")


class Filters(NamedTuple):
    """A call that is left out counts as its caller's own time."""

    depth: int = 1 << 30
    least_ns: int = 0


class Times:
    """Of one function."""

    def __init__(self) -> None:
        self.calls: i64 = 0
        self.total_ns: i64 = 0
        self.self_ns: i64 = 0
        self.longest_ns: i64 = 0
        self.tail_calls: i64 = 0
        self.endings: dict[Ending, int] = {}
        self._latencies: dict[int, int] = {}

    @property
    def timed_calls(self) -> int:
        return sum([count for ending, count in self.endings.items() if ending not in WITHOUT_TIME])

    def add_latency(self, duration: i64) -> None:
        shift = max(int(duration).bit_length() - _SIGNIFICANT_BITS, 0)
        rounded = int(duration) >> shift << shift
        self._latencies[rounded] = self._latencies.get(rounded, 0) + 1
        self.longest_ns = max(self.longest_ns, duration)

    def percentile(self, percent: int) -> int | None:
        """Of the calls that were seen to return."""
        rank = -(-sum(self._latencies.values()) * percent // 100)
        for latency in sorted(self._latencies):
            rank -= self._latencies[latency]
            if rank <= 0:
                return self.longest_ns if percent == 100 else latency
        return None


class LoggedCall(NamedTuple):
    ordinal: int
    start: int
    duration: int
    function: int  # its number
    depth: int
    arguments: str
    result: str
    ending: Ending
    has_tail_called: bool


class CallLog:
    """Packed, since there may be millions."""

    def __init__(self) -> None:
        self.tracks: dict[Track, bytearray] = {}
        self.left_out = 0
        self._texts: dict[str, int] = {}

    def add(self, call: Call, track: Track, duration: i64, ending: Ending) -> None:
        if call.ordinal >= MAX_LOGGED_CALLS:
            self.left_out += 1
            return
        texts = self._texts
        self.tracks.setdefault(track, bytearray()).extend(
            _ROW.pack(
                call.ordinal,
                call.start,
                duration,
                call.function.number,
                call.depth,
                texts.setdefault(call.arguments, len(texts)),
                texts.setdefault(call.result, len(texts)),
                _ENDINGS.index(ending),
                call.has_tail_called,
            )
        )

    def calls(self) -> Iterator[tuple[Track, Iterator[LoggedCall]]]:
        """Each track's, in the order of their entries."""
        texts = list(self._texts)
        for track in sorted(self.tracks, key=lambda track: (track.pid, track.fiber, track.tid)):
            yield track, _unpacked(self.tracks[track], texts)


def _unpacked(rows: bytearray, texts: list[str]) -> Iterator[LoggedCall]:
    order = sorted([row[0] << 32 | index for index, row in enumerate(_ROW.iter_unpack(rows))])
    for key in order:
        row = _ROW.unpack_from(rows, (key & 0xFFFFFFFF) * _ROW.size)
        ordinal, start, duration, function, depth, arguments, result, ending, has_tail_called = row
        said = (texts[arguments], texts[result], _ENDINGS[ending], has_tail_called)
        yield LoggedCall(ordinal, start, duration, function, depth, *said)


class Results:
    def __init__(self, stack_counts: StackCounts, filters: Filters, log: CallLog | None) -> None:
        self.times: dict[Traced, Times] = {}
        self.log = log
        self._stack_counts = stack_counts
        self._depth: i64 = filters.depth
        self._least_ns: i64 = filters.least_ns

    def add(self, call: Call, track: Track, duration: i64, ending: Ending) -> bool:
        """False if the filters leave it out. One that has no time may have been long."""
        if call.depth >= self._depth or (duration < self._least_ns and ending not in WITHOUT_TIME):
            return False
        function, own_ns = call.function, max(duration - call.inner_ns, 0)
        times = self.times.get(function)
        if times is None:
            times = self.times[function] = Times()
        times.calls += 1
        times.self_ns += own_ns
        if call.is_outermost:
            times.total_ns += duration
        if call.has_tail_called:
            times.tail_calls += 1
        if ending is Ending.RETURNED:
            times.add_latency(duration)
        times.endings[ending] = times.endings.get(ending, 0) + 1

        key = function.inlined_key if call.copy.is_inlined else function.key
        count = self._stack_counts.count_of(call.stack, key)
        count.samples += 1
        count.weight += own_ns
        if self.log is not None:
            self.log.add(call, track, duration, ending)
        return True
