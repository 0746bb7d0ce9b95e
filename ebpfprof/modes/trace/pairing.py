"""Pairs one process's entries with its exits."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import Executed, Forked, Mapped, ProcessEvent
from ebpfprof.modes.trace.calls import (
    WITHOUT_TIME,
    CallEnding,
    CallResults,
    CallTrack,
    OpenCalls,
    TracedCall,
)
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.uprobes.planning.trace_tables import TraceTables



class ReturnCoverage:
    def __init__(self, tables: TraceTables) -> None:
        self._tables = tables
        self._mappings: dict[int, dict[int, Mapped]] = {}  # by pid and start, the newest last
        self._offsets: dict[int, dict[int, int]] = {}  # in their files, by pid and address

    def follow(self, event: ProcessEvent, ends_run: bool) -> None:
        pid = event.pid
        if isinstance(event, Mapped) and event.inode:
            mappings = self._mappings.setdefault(pid, {})
            mappings.pop(event.start, None)
            mappings[event.start] = event
            self._offsets.pop(pid, None)
        elif ends_run:
            self._mappings.pop(pid, None)
            self._offsets.pop(pid, None)
            if isinstance(event, Forked):
                self._mappings[pid] = dict(self._mappings.get(event.parent, {}))
            elif not isinstance(event, Executed):  # probes outlast an exec
                self._tables.watches.pop(pid, None)

    def is_watched(self, pid: int, address: i64, since: i64, until: i64) -> bool:
        offsets = self._offsets.setdefault(pid, {})
        offset = offsets.get(address)
        if offset is None:
            offset = offsets[address] = self._offset_of(pid, address)
        for watch in self._tables.watches.get(pid, {}).get(offset, []):
            if watch.since <= since and until <= watch.until:
                return True
        return False

    def _offset_of(self, pid: int, address: int) -> int:
        for mapped in reversed(list(self._mappings.get(pid, {}).values())):
            if mapped.start <= address < mapped.end:
                return address - mapped.start + mapped.file_offset
        return -1



_MAX_STACK_BYTES: Final = 8 << 20


class CallPairing:
    """A lane is known by its goroutine, or by the SP of its stack's root."""

    def __init__(self, pid: int, results: CallResults, sites: ReturnCoverage, losses: i64) -> None:
        self.losses = losses
        self.now: i64 = 0  # by the kernel's clock, of the hit at hand
        self.return_addresses: set[int] = set()  # of the calls that have left by a tail call
        self._pid = pid
        self._sites = sites
        self._results = results
        self._lanes: dict[int, OpenCalls] = {}  # those with open calls
        self._latest: dict[int, OpenCalls] = {}  # by thread
        self._on_own_track: dict[int, OpenCalls] = {}  # by thread
        self._by_sp: dict[int, OpenCalls] = {}
        self._fibers: dict[int, CallTrack] = {}

    def lane_to_enter(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        lane = self._lanes.get(goroutine or stack.root_sp)
        if lane is None and not goroutine and not stack.has_root:
            lane = self._latest.get(tid)
            if lane is not None and not _may_lie_on(stack, lane):
                lane = None
        if lane is None:
            lane = self._new_lane(tid, goroutine, stack)
        self._latest[tid] = lane
        return lane

    def enter(self, lane: OpenCalls, call: TracedCall, address: i64) -> None:
        calls, copy = lane.calls, call.copy
        top = calls[-1] if calls and calls[-1].sp == call.sp and not copy.is_inlined else None
        if top and top.is_looping and top.copy is copy and not lane.is_unwinding:
            top.is_looping = False
            return
        if top and top.left_at and self._goes_on(lane, top, call, address):
            is_own_part = copy.is_part and top.function is call.function
            if not copy.doubt and (is_own_part or copy.is_counted):
                top.left_at = 0
            if is_own_part:
                top.copy, top.has_tail_called = copy, False
            elif copy.is_counted:
                self._push(lane, call)
            return
        while calls and not (self._is_watched(calls[-1]) and calls[-1].encloses(call)):
            self._close_the_left(lane)
        is_continued = copy.is_part and calls and calls[-1].function is call.function
        if copy.is_counted and not is_continued:
            self._push(lane, call)

    def open_at(self, tid: int, goroutine: int, sp: i64) -> OpenCalls | None:
        """The lane whose innermost call now is the one that was entered at `sp`."""
        lane = self._lanes.get(goroutine) if goroutine else self._by_sp.get(sp)
        if lane is None or not lane.calls:
            return None
        if lane.calls[-1].sp != sp and all(call.sp != sp for call in lane.calls):
            return None
        while lane.calls[-1].sp != sp:
            self._close_the_left(lane)
        self._latest[tid] = lane
        return lane

    def returning_to(
        self, tid: int, goroutine: int, sp: i64, address: i64, is_in_callee: bool
    ) -> OpenCalls | None:
        """The lane whose innermost call has come back from its tail callee, if this is that."""
        lane = self._lanes.get(goroutine) if goroutine else self._by_sp.get(sp)
        if lane is None or not any(
            call.sp == sp and call.left_at and call.ends_at(address, is_in_callee)
            for call in reversed(lane.calls)
        ):
            return None
        self.open_at(tid, goroutine, sp)
        if self._is_watched(lane.calls[-1]) and not lane.is_unwinding:
            return lane
        # Other code can lead here too, long after the call has ended.
        self.close_innermost(lane, lane.last_seen, CallEnding.UNSEEN)
        return None

    def close_innermost(self, lane: OpenCalls, end: i64, ending: CallEnding) -> None:
        """With those that reached it by tail calls."""
        calls = lane.calls
        sp = calls[-1].sp
        self._close(lane, end, ending)
        while calls and calls[-1].sp == sp:
            self._close(lane, end, ending)

    def begin_unwinding(self, tid: int, goroutine: int, time: i64) -> None:
        lane = self._lanes.get(goroutine) if goroutine else self._latest.get(tid)
        if lane is None:
            return
        self._close_the_unwatched(lane)
        if not lane.is_unwinding:
            lane.last_seen, lane.is_unwinding = time, True
        for call in lane.calls:
            call.spans_unwinding = True

    def resume(self, time: i64) -> None:
        """Any open call may have returned in the pause. As after an exception, later hits tell."""
        for lane in list(self._lanes.values()):
            while lane.calls and lane.calls[-1].left_at:
                self.close_innermost(lane, time, CallEnding.UNSEEN)
            if not lane.is_unwinding:
                lane.last_seen, lane.is_unwinding = time, True
            for call in lane.calls:
                call.spans_pause = True

    def end_thread(self, tid: int, time: i64, losses: i64) -> None:
        self._latest.pop(tid, None)
        if lane := self._on_own_track.pop(tid, None):
            self._end_lane(lane, time, losses)

    def end(self, time: i64, losses: i64) -> None:
        for lane in list(self._lanes.values()):
            self._end_lane(lane, time, losses)

    def give_up(self, losses: i64) -> None:
        """Events were lost. An exit that follows may belong to another call than it seems to."""
        self.end(0, losses)
        self.losses = losses

    def _new_lane(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        key, thread = goroutine or stack.root_sp or -tid, stack.owner[0]
        own = self._on_own_track.get(tid)
        if goroutine or (own is not None and own.calls) or key in self._fibers:
            if key not in self._fibers:
                self._fibers[key] = CallTrack(*thread, len(self._fibers) + 1)
            return OpenCalls(key, self._fibers[key])
        if own is None or own.key != key or own.track.thread_name != thread.name:
            own = self._on_own_track[tid] = OpenCalls(key, CallTrack(*thread, 0))
        return own

    def _push(self, lane: OpenCalls, call: TracedCall) -> None:
        function = call.function
        count = lane.open_counts.get(function, 0)
        lane.open_counts[function] = count + 1
        call.depth, call.is_outermost = len(lane.calls), count == 0
        lane.calls.append(call)
        lane.last_seen, lane.is_unwinding = call.start, False
        self._lanes[lane.key] = self._by_sp[call.sp] = lane
        if call.copy.is_inlined or call.copy.doubt:
            self._close(
                lane, call.start, CallEnding.INLINED if call.copy.is_inlined else CallEnding.UNTIMED
            )

    def _end_lane(self, lane: OpenCalls, time: i64, losses: i64) -> None:
        while lane.calls:
            if losses != self.losses:
                self._close(lane, lane.calls[-1].start, CallEnding.LOST)
            elif lane.calls[-1].left_at or lane.is_unwinding:
                self._close_the_left(lane)
            else:
                self._close(lane, max(time, lane.last_seen), CallEnding.OPEN)

    def _goes_on(self, lane: OpenCalls, top: TracedCall, call: TracedCall, address: i64) -> bool:
        """Whether a call at the same SP is a tail callee, rather than the caller's next one."""
        if top.has_jumped_to(call.copy, address):
            return True
        return self._is_watched(top) and not lane.is_unwinding

    def _is_watched(self, call: TracedCall) -> bool:
        """Whether we would have seen it return by now."""
        pid, since, returns = self._pid, call.left_at, call.callee_returns
        if since == 0 or self._sites.is_watched(pid, call.return_address, since, self.now):
            return True
        for address in returns or []:
            if not self._sites.is_watched(pid, address, since, self.now):
                return False
        return returns is not None

    def _close_the_unwatched(self, lane: OpenCalls) -> None:
        while lane.calls and not self._is_watched(lane.calls[-1]):
            self.close_innermost(lane, lane.last_seen, CallEnding.UNSEEN)

    def _close_the_left(self, lane: OpenCalls) -> None:
        call = lane.calls[-1]
        is_unwound = call.spans_unwinding and (lane.is_unwinding or not call.left_at)
        self.close_innermost(
            lane, lane.last_seen, CallEnding.UNWOUND if is_unwound else CallEnding.UNSEEN
        )

    def _close(self, lane: OpenCalls, end: i64, ending: CallEnding) -> None:
        calls = lane.calls
        call = calls.pop()
        lane.open_counts[call.function] -= 1
        if (not calls or calls[-1].sp != call.sp) and self._by_sp.get(call.sp) is lane:
            del self._by_sp[call.sp]
        if not calls:
            self._lanes.pop(lane.key, None)
        if call.spans_pause and ending is not CallEnding.LOST:
            ending, call.result = CallEnding.PAUSED, ""  # a return may be that of a later call
        is_timed = ending not in WITHOUT_TIME
        duration = max(end - call.start, 0) if is_timed else 0
        if self._results.add(call, lane.track, duration, ending) and calls:
            calls[-1].inner_ns += duration if is_timed else call.inner_ns


def _may_lie_on(stack: StackTrace, lane: OpenCalls) -> bool:
    """Of a walk that ended early, or was never made."""
    if not lane.calls or lane.calls[0].sp < 0:  # a goroutine's calls go by their depths
        return False
    return not stack.sites or 0 <= lane.calls[0].sp - stack.root_sp < _MAX_STACK_BYTES




