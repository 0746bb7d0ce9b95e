"""A call, from its entry to its end, and the stack of calls that it is open on."""

from enum import StrEnum
from typing import Final, NamedTuple

from ebpfprof.aggregate.book import Stack
from ebpfprof.native import i64
from ebpfprof.probing.points import Traced
from ebpfprof.unwind.outcome import Outcome

_SITE_BYTES: Final = 4


class Ending(StrEnum):
    RETURNED = "returned"
    TAIL_CALL = "tail-call"  # it ends at the jump, since we cannot see the callee return
    UNWOUND = "unwound"  # it ends when it was last seen
    OPEN = "open"  # it ends with its thread, or with the recording
    UNTIMED = "untimed"  # its function has only an entry probe
    LOST = "lost"  # its end may be among the lost events
    PAUSED = "paused"  # it was open at a pause, and ends there unless it is seen again


class Track(NamedTuple):
    """Calls nest within one. Goroutines and coroutines have their own."""

    pid: int
    tid: int
    process_name: str
    thread_name: str
    fiber: int  # 0 for the thread's own


class Call:
    def __init__(self, function: Traced, sp: i64, start: i64, stack: Stack) -> None:
        self.function = function
        self.sp = sp
        self.start = start
        self.stack = stack
        self.ordinal: i64 = 0  # among all calls, by their entries
        self.depth: i64 = 0
        self.is_outermost = True  # of its function's calls; a recursion's time counts once
        self.inner_ns: i64 = 0
        self.arguments = ""
        self.result = ""
        self.spans_pause = False
        self.is_looping = False  # it has jumped back to its entry probe
        self.has_tail_called = False  # and will end with its callee
        # Of a tail call whose end we shall see only if it leads to a traced function.
        self.left_at: i64 = 0
        self.callee_name = ""
        self.callee_address: i64 = 0

    def encloses(self, sp: i64, stack: Stack) -> bool:
        """Whether it is still open at the entry of another. Its callers tell better than SP."""
        are_whole = self.stack.outcome is Outcome.COMPLETE and stack.outcome is Outcome.COMPLETE
        if not are_whole or self.function.is_go:  # its runtime switches stacks under the walk
            return sp < self.sp
        ours = self.stack.sites
        return len(stack.sites) > len(ours) and stack.sites.endswith(ours[_SITE_BYTES:])

    def goes_on_in(self, function: Traced, address: i64) -> bool:
        if not self.left_at:
            return self.has_tail_called
        is_callee = address == self.callee_address or self.callee_name in function.aliases
        return is_callee and not function.doubt


class Lane:
    """The open calls on one stack."""

    def __init__(self, key: int, track: Track) -> None:
        self.key = key
        self.track = track
        self.calls: list[Call] = []
        self.open_counts: dict[Traced, int] = {}
        self.last_seen: i64 = 0
        self.is_unwinding = False  # any of its calls may have been left since
