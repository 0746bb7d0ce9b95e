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
from ebpfprof.uprobes.planning.trace_tables import TraceTables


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


_MAX_STACK_BYTES: Final = 8 << 20


class CallPairing:
    """`OpenCalls` are keyed by their goroutine, or by the SP of their stack's root frame."""

    def __init__(self, pid: int, results: CallResults, sites: ReturnCoverage, losses: i64) -> None:
        self.losses = losses
        self.now: i64 = 0  # the time of the current hit, on the kernel's clock
        self.return_addresses: set[int] = set()  # of the calls that have left by a tail call
        self._pid = pid
        self._coverage = sites
        self._results = results
        self._by_key: dict[int, OpenCalls] = {}  # those with open calls
        self._latest: dict[int, OpenCalls] = {}  # by thread
        self._on_own_track: dict[int, OpenCalls] = {}  # by thread
        self._by_sp: dict[int, OpenCalls] = {}
        self._fibers: dict[int, CallTrack] = {}

    def open_calls_for(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        opened = self._by_key.get(goroutine or stack.root_sp)
        if opened is None and not goroutine and not stack.has_root:
            opened = self._latest.get(tid)
            if opened is not None and not _may_belong_to(stack, opened):
                opened = None
        if opened is None:
            opened = self._new_open_calls(tid, goroutine, stack)
        self._latest[tid] = opened
        return opened

    def enter(self, opened: OpenCalls, call: TracedCall, address: i64) -> None:
        calls, copy = opened.calls, call.copy
        top = calls[-1] if calls and calls[-1].sp == call.sp and not copy.is_inlined else None
        if top and top.is_looping and top.copy is copy and not opened.is_unwinding:
            top.is_looping = False
            return
        if top and top.left_at and self._is_tail_callee(opened, top, call, address):
            is_own_part = copy.is_part and top.function is call.function
            if not copy.entry_only and (is_own_part or copy.is_counted):
                top.left_at = 0
            if is_own_part:
                top.copy, top.has_tail_called = copy, False
            elif copy.is_counted:
                self._push(opened, call)
            return
        while calls and not (self._is_return_probed(calls[-1]) and calls[-1].encloses(call)):
            self._close_missed_end(opened)
        is_continued = copy.is_part and calls and calls[-1].function is call.function
        if copy.is_counted and not is_continued:
            self._push(opened, call)

    def open_at(self, tid: int, goroutine: int, sp: i64) -> OpenCalls | None:
        """Closes any calls inside the one that was entered at `sp`, and returns its stack."""
        opened = self._by_key.get(goroutine) if goroutine else self._by_sp.get(sp)
        if opened is None or not opened.calls:
            return None
        if opened.calls[-1].sp != sp and all(call.sp != sp for call in opened.calls):
            return None
        while opened.calls[-1].sp != sp:
            self._close_missed_end(opened)
        self._latest[tid] = opened
        return opened

    def returning_to(
        self, tid: int, goroutine: int, sp: i64, address: i64, is_in_callee: bool
    ) -> OpenCalls | None:
        """If this hit ends a call's tail callee, returns the stack that the call is on."""
        opened = self._by_key.get(goroutine) if goroutine else self._by_sp.get(sp)
        if opened is None or not any(
            call.sp == sp and call.left_at and call.ends_at(address, is_in_callee)
            for call in reversed(opened.calls)
        ):
            return None
        self.open_at(tid, goroutine, sp)
        if self._is_return_probed(opened.calls[-1]) and not opened.is_unwinding:
            return opened
        # Other code can lead here too, long after the call has ended.
        self.close_innermost(opened, opened.last_seen, CallEnding.UNSEEN)
        return None

    def close_innermost(self, opened: OpenCalls, end: i64, ending: CallEnding) -> None:
        """Also closes the calls that reached it by tail calls."""
        calls = opened.calls
        sp = calls[-1].sp
        self._close(opened, end, ending)
        while calls and calls[-1].sp == sp:
            self._close(opened, end, ending)

    def begin_unwinding(self, tid: int, goroutine: int, time: i64) -> None:
        opened = self._by_key.get(goroutine) if goroutine else self._latest.get(tid)
        if opened is None:
            return
        self._close_unprobed(opened)
        if not opened.is_unwinding:
            opened.last_seen, opened.is_unwinding = time, True
        for call in opened.calls:
            call.spans_unwinding = True

    def resume(self, time: i64) -> None:
        """Any open call may have returned in the pause. Later hits show which, as after a throw."""
        for opened in list(self._by_key.values()):
            while opened.calls and opened.calls[-1].left_at:
                self.close_innermost(opened, time, CallEnding.UNSEEN)
            if not opened.is_unwinding:
                opened.last_seen, opened.is_unwinding = time, True
            for call in opened.calls:
                call.spans_pause = True

    def end_thread(self, tid: int, time: i64, losses: i64) -> None:
        self._latest.pop(tid, None)
        if opened := self._on_own_track.pop(tid, None):
            self._end_open_calls(opened, time, losses)

    def end(self, time: i64, losses: i64) -> None:
        for opened in list(self._by_key.values()):
            self._end_open_calls(opened, time, losses)

    def on_loss(self, losses: i64) -> None:
        """Ends all open calls, since the next exit may belong to a call whose entry was lost."""
        self.end(0, losses)
        self.losses = losses

    def _new_open_calls(self, tid: int, goroutine: int, stack: StackTrace) -> OpenCalls:
        key, thread = goroutine or stack.root_sp or -tid, stack.owner[0]
        own = self._on_own_track.get(tid)
        if goroutine or (own is not None and own.calls) or key in self._fibers:
            if key not in self._fibers:
                self._fibers[key] = CallTrack(*thread, len(self._fibers) + 1)
            return OpenCalls(key, self._fibers[key])
        if own is None or own.key != key or own.track.thread_name != thread.name:
            own = self._on_own_track[tid] = OpenCalls(key, CallTrack(*thread, 0))
        return own

    def _push(self, opened: OpenCalls, call: TracedCall) -> None:
        function = call.function
        count = opened.open_counts.get(function, 0)
        opened.open_counts[function] = count + 1
        call.depth, call.is_outermost = len(opened.calls), count == 0
        opened.calls.append(call)
        opened.last_seen, opened.is_unwinding = call.start, False
        self._by_key[opened.key] = self._by_sp[call.sp] = opened
        if call.copy.is_inlined or call.copy.entry_only:
            self._close(
                opened,
                call.start,
                CallEnding.INLINED if call.copy.is_inlined else CallEnding.UNTIMED,
            )

    def _end_open_calls(self, opened: OpenCalls, time: i64, losses: i64) -> None:
        while opened.calls:
            if losses != self.losses:
                self._close(opened, opened.calls[-1].start, CallEnding.LOST)
            elif opened.calls[-1].left_at or opened.is_unwinding:
                self._close_missed_end(opened)
            else:
                self._close(opened, max(time, opened.last_seen), CallEnding.OPEN)

    def _is_tail_callee(
        self, opened: OpenCalls, top: TracedCall, call: TracedCall, address: i64
    ) -> bool:
        """Whether a call at the same SP is a tail callee, rather than the caller's next one."""
        if top.has_jumped_to(call.copy, address):
            return True
        return self._is_return_probed(top) and not opened.is_unwinding

    def _is_return_probed(self, call: TracedCall) -> bool:
        """Whether a probe would have seen the call return by now."""
        pid, since, returns = self._pid, call.left_at, call.callee_returns
        if since == 0 or self._coverage.was_probed(pid, call.return_address, since, self.now):
            return True
        for address in returns or []:
            if not self._coverage.was_probed(pid, address, since, self.now):
                return False
        return returns is not None

    def _close_unprobed(self, opened: OpenCalls) -> None:
        while opened.calls and not self._is_return_probed(opened.calls[-1]):
            self.close_innermost(opened, opened.last_seen, CallEnding.UNSEEN)

    def _close_missed_end(self, opened: OpenCalls) -> None:
        call = opened.calls[-1]
        is_unwound = call.spans_unwinding and (opened.is_unwinding or not call.left_at)
        self.close_innermost(
            opened, opened.last_seen, CallEnding.UNWOUND if is_unwound else CallEnding.UNSEEN
        )

    def _close(self, opened: OpenCalls, end: i64, ending: CallEnding) -> None:
        calls = opened.calls
        call = calls.pop()
        opened.open_counts[call.function] -= 1
        if (not calls or calls[-1].sp != call.sp) and self._by_sp.get(call.sp) is opened:
            del self._by_sp[call.sp]
        if not calls:
            self._by_key.pop(opened.key, None)
        if call.spans_pause and ending is not CallEnding.LOST:
            ending, call.result = CallEnding.PAUSED, ""  # a return may be that of a later call
        is_timed = ending not in WITHOUT_TIME
        duration = max(end - call.start, 0) if is_timed else 0
        if self._results.add(call, opened.track, duration, ending) and calls:
            calls[-1].inner_ns += duration if is_timed else call.inner_ns


def _may_belong_to(stack: StackTrace, opened: OpenCalls) -> bool:
    """For a stack trace that is truncated or missing."""
    # a goroutine's calls have a negative depth for their SP
    if not opened.calls or opened.calls[0].sp < 0:
        return False
    return not stack.sites or 0 <= opened.calls[0].sp - stack.root_sp < _MAX_STACK_BYTES
