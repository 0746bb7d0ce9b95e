"""Pairs the entries of calls with their exits, in one process."""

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
from ebpfprof.profile.stack_tree import EMPTY
from ebpfprof.uprobes.planning.trace_tables import TraceTables

_MAX_STACK_BYTES: Final = 8 << 20


class ReturnCoverage:
    """Knows when each return address had a probe. During that time no return to it was missed."""

    def __init__(self, tables: TraceTables) -> None:
        self._tables = tables
        self._mappings: dict[int, dict[int, Mapped]] = {}  # by pid and start, the newest last
        self._offsets: dict[int, dict[int, int]] = {}  # in their files, by pid and address

    def on_process_event(self, event: ProcessEvent, ends_run: bool) -> None:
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
                self._tables.probed_intervals.pop(pid, None)

    def was_probed(self, pid: int, address: i64, since: i64, until: i64) -> bool:
        offsets = self._offsets.setdefault(pid, {})
        offset = offsets.get(address)
        if offset is None:
            offset = offsets[address] = self._offset_of(pid, address)
        for interval in self._tables.probed_intervals.get(pid, {}).get(offset, []):
            if interval.since <= since and until <= interval.until:
                return True
        return False

    def _offset_of(self, pid: int, address: int) -> int:
        for mapped in reversed(list(self._mappings.get(pid, {}).values())):
            if mapped.start <= address < mapped.end:
                return address - mapped.start + mapped.file_offset
        return -1


class CallPairing:
    """`OpenCalls` are keyed by their goroutine, or by the SP of their stack's root frame."""

    def __init__(
        self, pid: int, results: CallResults, coverage: ReturnCoverage, losses: i64
    ) -> None:
        self.losses = losses
        self.now: i64 = 0  # the time of the current hit, on the kernel's clock
        self.return_addresses: set[int] = set()  # of the calls that have left by a tail call
        self._pid = pid
        self._coverage = coverage
        self._results = results
        self._by_key: dict[int, OpenCalls] = {}  # those with open calls
        self._latest: dict[int, OpenCalls] = {}  # by thread
        self._on_own_track: dict[int, OpenCalls] = {}  # by thread
        self._by_sp: dict[int, OpenCalls] = {}
        self._fibers: dict[int, CallTrack] = {}

    def open_calls_for(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        frames = self._by_key.get(goroutine or stack.last_sp)
        if frames is None and not goroutine and not stack.has_root:
            frames = self._latest.get(tid)
            if frames is not None and not _may_belong_to(stack, frames):
                frames = None
        if frames is None:
            frames = self._new_open_calls(tid, goroutine, stack)
        self._latest[tid] = frames
        return frames

    def enter(self, frames: OpenCalls, call: TracedCall, address: i64) -> None:
        calls, copy = frames.calls, call.copy
        top = calls[-1] if calls and calls[-1].sp == call.sp and not copy.is_inlined else None
        if top and top.is_looping and top.copy is copy and not frames.is_unwinding:
            top.is_looping = False
            return
        if top and top.tail_called_at and self._is_tail_callee(frames, top, call, address):
            is_own_part = copy.is_part and top.function is call.function
            if not copy.entry_only and (is_own_part or copy.is_counted):
                top.tail_called_at = 0
            if is_own_part:
                top.copy, top.has_tail_called = copy, False
            elif copy.is_counted:
                self._push(frames, call)
            return
        while calls and not (self._is_return_probed(calls[-1]) and calls[-1].encloses(call)):
            self._close_missed_end(frames)
        is_continued = copy.is_part and calls and calls[-1].function is call.function
        if copy.is_counted and not is_continued:
            self._push(frames, call)

    def open_at(self, tid: int, goroutine: int, sp: i64) -> OpenCalls | None:
        """Closes any calls inside the one that was entered at `sp`, and returns its stack."""
        frames = self._by_key.get(goroutine) if goroutine else self._by_sp.get(sp)
        if frames is None or not frames.calls:
            return None
        if frames.calls[-1].sp != sp and all(call.sp != sp for call in frames.calls):
            return None
        while frames.calls[-1].sp != sp:
            self._close_missed_end(frames)
        self._latest[tid] = frames
        return frames

    def returning_to(
        self, tid: int, goroutine: int, sp: i64, address: i64, is_in_callee: bool
    ) -> OpenCalls | None:
        """If this hit ends a call's tail callee, returns the stack that the call is on."""
        frames = self._by_key.get(goroutine) if goroutine else self._by_sp.get(sp)
        if frames is None or not any(
            call.sp == sp and call.tail_called_at and call.ends_at(address, is_in_callee)
            for call in reversed(frames.calls)
        ):
            return None
        self.open_at(tid, goroutine, sp)
        if self._is_return_probed(frames.calls[-1]) and not frames.is_unwinding:
            return frames
        # Other code can lead here too, long after the call has ended.
        self.close_innermost(frames, frames.last_seen, CallEnding.UNSEEN)
        return None

    def close_innermost(self, frames: OpenCalls, end: i64, ending: CallEnding) -> None:
        """Also closes the calls that reached it by tail calls."""
        calls = frames.calls
        sp = calls[-1].sp
        self._close(frames, end, ending)
        while calls and calls[-1].sp == sp:
            self._close(frames, end, ending)

    def begin_unwinding(self, tid: int, goroutine: int, time: i64) -> None:
        frames = self._by_key.get(goroutine) if goroutine else self._latest.get(tid)
        if frames is None:
            return
        while frames.calls and not self._is_return_probed(frames.calls[-1]):
            self.close_innermost(frames, frames.last_seen, CallEnding.UNSEEN)
        if not frames.is_unwinding:
            frames.last_seen, frames.is_unwinding = time, True
        for call in frames.calls:
            call.spans_unwinding = True

    def resume(self, time: i64) -> None:
        """Any open call may have returned in the pause. Later hits show which, as after a throw."""
        for frames in list(self._by_key.values()):
            while frames.calls and frames.calls[-1].tail_called_at:
                self.close_innermost(frames, time, CallEnding.UNSEEN)
            if not frames.is_unwinding:
                frames.last_seen, frames.is_unwinding = time, True
            for call in frames.calls:
                call.spans_pause = True

    def end_thread(self, tid: int, time: i64, losses: i64) -> None:
        self._latest.pop(tid, None)
        if frames := self._on_own_track.pop(tid, None):
            self._end_open_calls(frames, time, losses)

    def end(self, time: i64, losses: i64) -> None:
        for frames in list(self._by_key.values()):
            self._end_open_calls(frames, time, losses)

    def on_loss(self, losses: i64) -> None:
        """Ends all open calls, since the next exit may belong to a call whose entry was lost."""
        self.end(0, losses)
        self.losses = losses

    def _new_open_calls(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        key, thread = goroutine or stack.last_sp or -tid, stack.owner.thread
        own = self._on_own_track.get(tid)
        if goroutine or (own is not None and own.calls) or key in self._fibers:
            if key not in self._fibers:
                self._fibers[key] = CallTrack(*thread, len(self._fibers) + 1)
            return OpenCalls(key, self._fibers[key])
        if own is None or own.key != key or own.track.thread_name != thread.name:
            own = self._on_own_track[tid] = OpenCalls(key, CallTrack(*thread, 0))
        return own

    def _push(self, frames: OpenCalls, call: TracedCall) -> None:
        function = call.function
        count = frames.open_counts.get(function, 0)
        frames.open_counts[function] = count + 1
        call.depth, call.is_outermost = len(frames.calls), count == 0
        frames.calls.append(call)
        frames.last_seen, frames.is_unwinding = call.start, False
        self._by_key[frames.key] = self._by_sp[call.sp] = frames
        if call.copy.is_inlined or call.copy.entry_only:
            ending = CallEnding.INLINED if call.copy.is_inlined else CallEnding.UNTIMED
            self._close(frames, call.start, ending)

    def _end_open_calls(self, frames: OpenCalls, time: i64, losses: i64) -> None:
        while frames.calls:
            if losses != self.losses:
                self._close(frames, frames.calls[-1].start, CallEnding.LOST)
            elif frames.calls[-1].tail_called_at or frames.is_unwinding:
                self._close_missed_end(frames)
            else:
                self._close(frames, max(time, frames.last_seen), CallEnding.OPEN)

    def _is_tail_callee(
        self, frames: OpenCalls, top: TracedCall, call: TracedCall, address: i64
    ) -> bool:
        """Whether a call at the same SP is a tail callee, rather than the caller's next one."""
        if top.has_jumped_to(call.copy, address):
            return True
        return self._is_return_probed(top) and not frames.is_unwinding

    def _is_return_probed(self, call: TracedCall) -> bool:
        """Whether a probe would have seen the call return by now."""
        pid, since, returns = self._pid, call.tail_called_at, call.callee_returns
        if since == 0 or self._coverage.was_probed(pid, call.return_address, since, self.now):
            return True
        for address in returns or []:
            if not self._coverage.was_probed(pid, address, since, self.now):
                return False
        return returns is not None

    def _close_missed_end(self, frames: OpenCalls) -> None:
        call = frames.calls[-1]
        is_unwound = call.spans_unwinding and (frames.is_unwinding or not call.tail_called_at)
        ending = CallEnding.UNWOUND if is_unwound else CallEnding.UNSEEN
        self.close_innermost(frames, frames.last_seen, ending)

    def _close(self, frames: OpenCalls, end: i64, ending: CallEnding) -> None:
        calls = frames.calls
        call = calls.pop()
        frames.open_counts[call.function] -= 1
        if (not calls or calls[-1].sp != call.sp) and self._by_sp.get(call.sp) is frames:
            del self._by_sp[call.sp]
        if not calls:
            self._by_key.pop(frames.key, None)
        if call.spans_pause and ending is not CallEnding.LOST:
            ending, call.result = CallEnding.PAUSED, ""  # a return may be that of a later call
        is_timed = ending not in WITHOUT_TIME
        duration = max(end - call.start, 0) if is_timed else 0
        if self._results.add(call, frames.track, duration, ending) and calls:
            calls[-1].inner_ns += duration if is_timed else call.inner_ns


def _may_belong_to(stack: StackTrace, frames: OpenCalls) -> bool:
    """For a stack trace that is truncated or missing."""
    # A goroutine's calls have their negated depth in place of SP.
    if not frames.calls or frames.calls[0].sp < 0:
        return False
    return stack.node == EMPTY or 0 <= frames.calls[0].sp - stack.last_sp < _MAX_STACK_BYTES
