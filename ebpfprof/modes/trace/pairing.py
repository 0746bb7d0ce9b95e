"""Pairs one process's entries with its exits."""

from typing import Final

from ebpfprof.aggregate.book import Stack
from ebpfprof.modes.trace.calls import Call, Ending, Lane, Track
from ebpfprof.modes.trace.results import Results
from ebpfprof.native import i64
from ebpfprof.unwind.outcome import Outcome

_MAX_STACK_BYTES: Final = 8 << 20


class Pairing:
    """A lane is known by its goroutine, or by the SP of its stack's root."""

    def __init__(self, results: Results, losses: i64) -> None:
        self.losses = losses
        self._results = results
        self._lanes: dict[int, Lane] = {}  # those with open calls
        self._latest: dict[int, Lane] = {}  # by thread
        self._on_own_track: dict[int, Lane] = {}  # by thread
        self._by_sp: dict[int, Lane] = {}
        self._fibers: dict[int, Track] = {}

    def lane_to_enter(self, tid: int, goroutine: int, stack: Stack) -> Lane:
        lane = self._lanes.get(goroutine or stack.root_sp)
        if lane is None and not goroutine and stack.outcome is not Outcome.COMPLETE:
            lane = self._latest.get(tid)
            if lane is not None and not _may_lie_on(stack, lane):
                lane = None
        if lane is None:
            lane = self._new_lane(tid, goroutine, stack)
        self._latest[tid] = lane
        return lane

    def enter(self, lane: Lane, call: Call, address: i64) -> None:
        calls, function = lane.calls, call.function
        if calls and calls[-1].sp == call.sp:
            top = calls[-1]
            if top.is_looping and top.function is function:
                top.is_looping = False
                return
            if top.goes_on_in(function, address):
                top.left_at, top.has_tail_called = 0, True
                self._push(lane, call)
                return
        while calls and (calls[-1].left_at or not calls[-1].encloses(call.sp, call.stack)):
            self._close_the_left(lane)
        self._push(lane, call)

    def open_at(self, tid: int, goroutine: int, sp: i64) -> Lane | None:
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

    def close_innermost(self, lane: Lane, end: i64, ending: Ending) -> None:
        """With those that reached it by tail calls."""
        calls = lane.calls
        sp = calls[-1].sp
        self._close(lane, end, ending)
        while calls and calls[-1].sp == sp:
            self._close(lane, end, ending)

    def begin_unwinding(self, tid: int, goroutine: int, time: i64) -> None:
        lane = self._lanes.get(goroutine) if goroutine else self._latest.get(tid)
        if lane is not None and not lane.is_unwinding:
            lane.last_seen, lane.is_unwinding = time, True

    def resume(self, time: i64) -> None:
        """Any open call may have returned in the pause. As after an exception, later hits tell."""
        for lane in self._lanes.values():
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

    def _new_lane(self, tid: int, goroutine: int, stack: Stack) -> Lane:
        key, thread = goroutine or stack.root_sp or -tid, stack.owner[0]
        own = self._on_own_track.get(tid)
        if goroutine or (own is not None and own.calls) or key in self._fibers:
            if key not in self._fibers:
                self._fibers[key] = Track(*thread, len(self._fibers) + 1)
            return Lane(key, self._fibers[key])
        if own is None or own.key != key or own.track.thread_name != thread.name:
            own = self._on_own_track[tid] = Lane(key, Track(*thread, 0))
        return own

    def _push(self, lane: Lane, call: Call) -> None:
        function = call.function
        count = lane.open_counts.get(function, 0)
        lane.open_counts[function] = count + 1
        call.depth, call.is_outermost = len(lane.calls), count == 0
        lane.calls.append(call)
        lane.last_seen, lane.is_unwinding = call.start, False
        self._lanes[lane.key] = self._by_sp[call.sp] = lane
        if function.doubt:
            self._close(lane, call.start, Ending.UNTIMED)

    def _end_lane(self, lane: Lane, time: i64, losses: i64) -> None:
        while lane.calls:
            if losses != self.losses:
                self._close(lane, lane.calls[-1].start, Ending.LOST)
            elif lane.calls[-1].left_at or lane.is_unwinding:
                self._close_the_left(lane)
            else:
                self._close(lane, max(time, lane.last_seen), Ending.OPEN)

    def _close_the_left(self, lane: Lane) -> None:
        if left_at := lane.calls[-1].left_at:
            self.close_innermost(lane, left_at, Ending.TAIL_CALL)
        else:
            self._close(lane, lane.last_seen, Ending.UNWOUND)

    def _close(self, lane: Lane, end: i64, ending: Ending) -> None:
        calls = lane.calls
        call = calls.pop()
        lane.open_counts[call.function] -= 1
        if (not calls or calls[-1].sp != call.sp) and self._by_sp.get(call.sp) is lane:
            del self._by_sp[call.sp]
        if not calls:
            self._lanes.pop(lane.key, None)
        if call.spans_pause and ending is not Ending.LOST:
            ending, call.result = Ending.PAUSED, ""  # a return may be that of a later call
        duration = max(end - call.start, 0)
        if self._results.add(call, lane.track, duration, ending) and calls:
            calls[-1].inner_ns += duration


def _may_lie_on(stack: Stack, lane: Lane) -> bool:
    """Of a walk that ended early, or was never made."""
    if not lane.calls or lane.calls[0].sp < 0:  # a goroutine's calls go by their depths
        return False
    return not stack.sites or 0 <= lane.calls[0].sp - stack.root_sp < _MAX_STACK_BYTES
