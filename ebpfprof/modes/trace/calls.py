"""Traced calls, and what is kept of them: sums, latencies, and on request a log of each call."""

# Compiled with mypyc.

from collections.abc import Iterator
from enum import StrEnum
from struct import Struct
from typing import Final, NamedTuple

from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackCounts, StackTrace
from ebpfprof.uprobes.planning.trace_tables import FunctionCopy, TracedFunction

MAX_LOGGED_CALLS: Final = 2_000_000

_SIGNIFICANT_BITS: Final = 8  # of a latency, so that a percentile is less than 1% low
_ROW: Final = Struct("=qqqIIIIB?")


class CallEnding(StrEnum):
    RETURNED = "returned"
    UNWOUND = "unwound"  # it ends when it was last seen
    OPEN = "open"  # it ends with its thread, or with the recording
    PAUSED = "paused"  # it was open at a pause, and ends there unless it is seen again
    UNSEEN = "unseen"  # it ended where no probe was
    UNTIMED = "untimed"  # its function has only an entry probe
    INLINED = "inlined"  # its code is mixed with its caller's
    LOST = "lost"  # its end may be among the lost events


WITHOUT_TIME: Final = frozenset(
    {CallEnding.UNSEEN, CallEnding.UNTIMED, CallEnding.INLINED, CallEnding.LOST}
)


class CallTrack(NamedTuple):
    """A row of the timeline, within which calls nest. Goroutines and coroutines have their own."""

    pid: int
    tid: int
    process_name: str
    thread_name: str
    fiber: int  # 0 for the thread's own


class TracedCall:
    """One call, from its entry to its end."""

    def __init__(self, copy: FunctionCopy, sp: i64, start: i64, stack: StackTrace) -> None:
        self.copy = copy
        self.function = copy.function
        self.sp = sp
        self.start = start
        self.stack = stack
        self.ordinal: i64 = 0  # among all calls, in order of entry
        self.depth: i64 = 0
        self.is_outermost = True  # of its function's calls; a recursion's time counts once
        self.inner_ns: i64 = 0
        self.arguments = ""
        self.result = ""
        self.spans_pause = False
        self.spans_unwinding = False
        self.is_looping = False  # it has jumped back to its entry probe
        self.has_tail_called = False  # and will end with its callee
        self.return_address: i64 = 0  # known if it may be needed
        # Set at a tail call, until a traced callee is entered. The time is the kernel's.
        self.tail_called_at: i64 = 0
        self.callee_name = ""
        self.callee_address: i64 = 0
        self.callee_returns: list[int] | None = None  # if they may have probes

    def encloses(self, other: "TracedCall") -> bool:
        """Whether this call is still open at another's entry. Stack traces are surer than SP."""
        are_whole = self.stack.has_root and other.stack.has_root
        if not are_whole or self.function.is_go:  # Go switches stacks within one stack trace
            return other.sp < self.sp or (other.copy.is_inlined and other.sp == self.sp)
        tree = self.stack.tree
        inside_our_caller = tree.distance(other.stack.node, tree.parent(self.stack.node))
        return inside_our_caller > (0 if other.copy.is_inlined else 1)

    def ends_at(self, address: i64, is_in_callee: bool) -> bool:
        """Whether a hit at `address` ends this call, which has made a tail call."""
        if is_in_callee:
            return self.callee_returns is not None and int(address) in self.callee_returns
        return self.return_address == address

    def has_jumped_to(self, copy: FunctionCopy, address: i64) -> bool:
        return address == self.callee_address or self.callee_name in copy.aliases


class OpenCalls:
    """The open calls on one stack."""

    def __init__(self, key: int, track: CallTrack) -> None:
        self.key = key
        self.track = track
        self.calls: list[TracedCall] = []
        self.open_counts: dict[TracedFunction, int] = {}
        self.last_seen: i64 = 0
        self.is_unwinding = False  # any of its calls may have ended since `last_seen`


_ENDINGS: Final = tuple(CallEnding)


class CallFilters(NamedTuple):
    """A call that is left out counts as its caller's own time."""

    depth: int = 1 << 30
    least_ns: int = 0


class FunctionTimes:
    """The sums and latencies of one function's calls."""

    def __init__(self) -> None:
        self.calls: i64 = 0
        self.total_ns: i64 = 0
        self.self_ns: i64 = 0
        self.longest_ns: i64 = 0
        self.tail_calls: i64 = 0
        self.endings: dict[CallEnding, int] = {}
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
        """Covers only the calls that were seen to return."""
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
    ending: CallEnding
    has_tail_called: bool


class CallLog:
    """Packed, since there may be millions."""

    def __init__(self) -> None:
        self.tracks: dict[CallTrack, bytearray] = {}
        self.left_out = 0
        self._texts: dict[str, int] = {}

    def add(self, call: TracedCall, track: CallTrack, duration: i64, ending: CallEnding) -> None:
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

    def calls(self) -> Iterator[tuple[CallTrack, Iterator[LoggedCall]]]:
        """Each track's calls, in order of entry."""
        texts = list(self._texts)
        for track in sorted(self.tracks, key=lambda track: (track.pid, track.fiber, track.tid)):
            yield track, _unpacked(self.tracks[track], texts)


def _unpacked(rows: bytearray, texts: list[str]) -> Iterator[LoggedCall]:
    order = sorted([row[0] << 32 | index for index, row in enumerate(_ROW.iter_unpack(rows))])
    for key in order:
        row = _ROW.unpack_from(rows, (key & 0xFFFFFFFF) * _ROW.size)
        ordinal, start, duration, function, depth, arguments, result, ending, has_tail_called = row
        details = (texts[arguments], texts[result], _ENDINGS[ending], has_tail_called)
        yield LoggedCall(ordinal, start, duration, function, depth, *details)


class CallResults:
    """Adds up the calls that have ended."""

    def __init__(
        self, stack_counts: StackCounts, filters: CallFilters, log: CallLog | None
    ) -> None:
        self.times: dict[TracedFunction, FunctionTimes] = {}
        self.log = log
        self._stack_counts = stack_counts
        self._depth: i64 = filters.depth
        self._least_ns: i64 = filters.least_ns

    def add(self, call: TracedCall, track: CallTrack, duration: i64, ending: CallEnding) -> bool:
        """False if the filters drop the call. An untimed call is kept, since it may be long."""
        if call.depth >= self._depth or (duration < self._least_ns and ending not in WITHOUT_TIME):
            return False
        function, own_ns = call.function, max(duration - call.inner_ns, 0)
        times = self.times.get(function)
        if times is None:
            times = self.times[function] = FunctionTimes()
        times.calls += 1
        times.self_ns += own_ns
        if call.is_outermost:
            times.total_ns += duration
        if call.has_tail_called:
            times.tail_calls += 1
        if ending is CallEnding.RETURNED:
            times.add_latency(duration)
        times.endings[ending] = times.endings.get(ending, 0) + 1

        key = function.inlined_key if call.copy.is_inlined else function.key
        count = self._stack_counts.count_of(call.stack, key)
        count.samples += 1
        count.weight += own_ns
        if self.log is not None:
            self.log.add(call, track, duration, ending)
        return True
