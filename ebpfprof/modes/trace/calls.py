"""A call, from its entry to its end, and the stack of calls that it is open on."""

# Compiled with mypyc.

from enum import StrEnum
from typing import Final, NamedTuple

from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.uprobes.planning.points import Copy, Traced

_SITE_BYTES: Final = 4


class Ending(StrEnum):
    RETURNED = "returned"
    UNWOUND = "unwound"  # it ends when it was last seen
    OPEN = "open"  # it ends with its thread, or with the recording
    PAUSED = "paused"  # it was open at a pause, and ends there unless it is seen again
    UNSEEN = "unseen"  # it ended where no probe was
    UNTIMED = "untimed"  # its function has only an entry probe
    INLINED = "inlined"  # its code is mixed with its caller's
    LOST = "lost"  # its end may be among the lost events


WITHOUT_TIME: Final = frozenset({Ending.UNSEEN, Ending.UNTIMED, Ending.INLINED, Ending.LOST})


class Track(NamedTuple):
    """Calls nest within one. Goroutines and coroutines have their own."""

    pid: int
    tid: int
    process_name: str
    thread_name: str
    fiber: int  # 0 for the thread's own


class Call:
    def __init__(self, copy: Copy, sp: i64, start: i64, stack: StackTrace) -> None:
        self.copy = copy
        self.function = copy.function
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
        self.spans_unwinding = False
        self.is_looping = False  # it has jumped back to its entry probe
        self.has_tail_called = False  # and will end with its callee
        self.return_address: i64 = 0  # known if it may be needed
        # Of a tail call, until a traced callee is entered. The time is the kernel's.
        self.left_at: i64 = 0
        self.callee_name = ""
        self.callee_address: i64 = 0
        self.callee_returns: list[int] | None = None  # all of them, if they may have probes

    def encloses(self, other: "Call") -> bool:
        """Whether it is still open at the entry of another. Its callers tell better than SP."""
        are_whole = self.stack.has_root and other.stack.has_root
        if not are_whole or self.function.is_go:  # its runtime switches stacks under the walk
            return other.sp < self.sp or (other.copy.is_inlined and other.sp == self.sp)
        ours, theirs = self.stack.sites, other.stack.sites
        is_deep = len(theirs) > len(ours) or (len(theirs) == len(ours) and other.copy.is_inlined)
        return is_deep and theirs.endswith(ours[_SITE_BYTES:])

    def ends_at(self, address: i64, is_in_callee: bool) -> bool:
        """After its tail call."""
        if is_in_callee:
            return self.callee_returns is not None and int(address) in self.callee_returns
        return self.return_address == address

    def has_jumped_to(self, copy: Copy, address: i64) -> bool:
        return address == self.callee_address or self.callee_name in copy.aliases


class Lane:
    """The open calls on one stack."""

    def __init__(self, key: int, track: Track) -> None:
        self.key = key
        self.track = track
        self.calls: list[Call] = []
        self.open_counts: dict[Traced, int] = {}
        self.last_seen: i64 = 0
        self.is_unwinding = False  # any of its calls may have been left since
