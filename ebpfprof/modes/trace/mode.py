"""Turns the hits of probes into calls."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import Diagnostics, Exited, ProbeEvent, ProcessEvent, Sample
from ebpfprof.modes.stacks import LatestStacks
from ebpfprof.modes.trace.calls import (
    CallEnding,
    CallFilters,
    CallLog,
    CallResults,
    OpenCalls,
    TracedCall,
)
from ebpfprof.modes.trace.pairing import CallPairing, ReturnCoverage
from ebpfprof.modes.trace.values import HitValues
from ebpfprof.native import i64, read_i64_le
from ebpfprof.pipeline.counts import Count, StackCounts, StackTrace
from ebpfprof.pipeline.mode import Units
from ebpfprof.process.table import ProcessLifetimes
from ebpfprof.profile.model import Function, Labels, Line, Location, PackedStack, ValueType
from ebpfprof.profile.model import Sample as Entry
from ebpfprof.uprobes.planning.sites import Exit, ExitKind, is_taken
from ebpfprof.uprobes.planning.trace_tables import (
    PC,
    RETURN_ADDRESS,
    FunctionCopy,
    ProbePoint,
    TracedFunction,
    TraceTables,
    ValueSlot,
)
from ebpfprof.uprobes.specs import EVENT_HIT_WITH_STACK, EVENT_STRING


class TraceClock:
    """It is asked in the order of the events, which is nearly that of their times."""

    def __init__(self, tables: TraceTables) -> None:
        self.resumed_at: i64 = 0  # on this clock
        self._pauses = tables.pauses
        self._resumptions = tables.resumptions
        self._passed: i64 = 0
        self._skipped: i64 = 0

    def pass_pause(self, time: i64) -> bool:
        """Whether one more has ended by then."""
        passed = self._passed
        if passed == len(self._resumptions) or time < self._resumptions[passed]:
            return False
        self.resumed_at = self._pauses[passed] - self._skipped
        self._skipped += self._resumptions[passed] - self._pauses[passed]
        self._passed += 1
        return True

    def read(self, time: i64) -> i64:
        if self._passed < len(self._pauses):
            time = min(time, self._pauses[self._passed])
        return max(time - self._skipped, self.resumed_at)


_MAX_GOROUTINE_STACK: Final = 1 << 30
_NEVER: Final = 1 << 62
_TIME: Final = ValueType("time", "nanoseconds")


class TraceMode:
    def __init__(self, tables: TraceTables, filters: CallFilters, log: CallLog | None) -> None:
        self.stack_counts = StackCounts()
        self.units = Units((ValueType("calls", "count"), _TIME), 1, _TIME, 1)
        self.results = CallResults(self.stack_counts, filters, log)
        self._tables = tables
        self._points = tables.points
        self._stacks = LatestStacks()
        self._lives = ProcessLifetimes()
        self._pairings: dict[int, CallPairing] = {}
        self._strings: dict[int, dict[int, bytes]] = {}  # by thread, for its next hit
        self._leaves: dict[tuple[str, Location | None], Location] = {}
        self._clock = TraceClock(tables)
        self._return_sites = ReturnCoverage(tables)
        self._entered: i64 = 0

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._stacks.put(sample.thread.tid, stack)

    def on_probe_event(self, note: ProbeEvent) -> None:
        if note.kind == EVENT_STRING:
            self._strings.setdefault(note.tid, {})[note.detail] = note.data
            return
        kernel_time, note.time = note.time, self._time_of(note.time)
        point, pairing = self._points[note.detail], self._pairing_of(note)
        pairing.now = kernel_time
        sp, goroutine = note.value, i64(0)
        if point.goroutine_value:
            depth = _word(note, point.goroutine_value + 1) - sp
            if 0 < depth < _MAX_GOROUTINE_STACK:  # assembly may keep something else there
                sp, goroutine = -depth, _word(note, point.goroutine_value)
        copy, exit_ = point.copy, point.exit
        if copy is not None and point.is_entry:
            self._enter(pairing, point, copy, note, goroutine, sp)
        elif copy is None and exit_ is not None:
            lane = pairing.returning_to(note.tid, goroutine, sp, _word(note, PC), True)
            if lane is not None:
                self._return(pairing, lane, point, note)
        elif pairing.return_addresses and _word(note, PC) in pairing.return_addresses:
            callee_sp = sp - (exit_.sp_offset if exit_ else 0) - point.call_bytes
            lane = pairing.returning_to(note.tid, goroutine, callee_sp, _word(note, PC), False)
            if lane is not None:
                self._return(pairing, lane, point, note)
        for inlined in point.inlined:
            self._enter(pairing, point, inlined, note, goroutine, sp)
        if point.is_unwinder:
            pairing.begin_unwinding(note.tid, goroutine, note.time)
        if copy is not None and exit_ is not None and _is_taken(exit_, point, copy, note):
            # The call at that SP may be long gone, and this exit another's.
            lane = pairing.open_at(note.tid, goroutine, sp)
            if lane is not None and lane.calls[-1].copy is copy and not lane.calls[-1].left_at:
                self._leave(pairing, lane, point, exit_, note)
        if self._strings:
            self._strings.pop(note.tid, None)

    def on_process_event(self, event: ProcessEvent) -> None:
        ends_run, pairing = self._lives.ends_a_run(event), self._pairings.get(event.pid)
        time = self._time_of(event.time)
        self._return_sites.follow(event, ends_run)
        if isinstance(event, Exited):
            self._stacks.forget(event.tid)
            if pairing is not None:
                pairing.end_thread(event.tid, time, self._tables.losses_of(event.pid))
        if ends_run and pairing is not None:
            self._pairings.pop(event.pid).end(time, self._tables.losses_of(event.pid))

    def finish(self, start: int, end: int) -> Diagnostics:
        self._time_of(_NEVER)  # `end` is without the pauses already
        while self._pairings:
            pid, pairing = self._pairings.popitem()
            pairing.end(end, self._tables.losses_of(pid))
        return Diagnostics()

    def entry(self, stack: PackedStack, state: str, count: Count, labels: Labels) -> Entry:
        frames = stack.unpacked()
        found = frames[0] if frames[0].address else None  # else it only says that there is no stack
        leaf = self._leaves.get((state, found))
        if leaf is None:
            function = self._tables.traced[abs(int(state))]
            is_inlined = state == function.inlined_key
            leaf = (
                _inlined_leaf(function, found) if found and is_inlined else _leaf(function, found)
            )
            self._leaves[state, found] = leaf
        return Entry([leaf, *frames[found is not None :]], (count.samples, count.weight), labels)

    def _time_of(self, time: i64) -> i64:
        while self._clock.pass_pause(time):
            for pairing in self._pairings.values():
                pairing.resume(self._clock.resumed_at)
        return self._clock.read(time)

    def _pairing_of(self, note: ProbeEvent) -> CallPairing:
        pairing = self._pairings.get(note.pid)
        if pairing is None:
            pairing = CallPairing(note.pid, self.results, self._return_sites, note.token)
            self._pairings[note.pid] = pairing
        elif pairing.losses != note.token:
            pairing.give_up(note.token)
            self._strings.pop(note.tid, None)
        return pairing

    def _enter(
        self,
        pairing: CallPairing,
        point: ProbePoint,
        copy: FunctionCopy,
        note: ProbeEvent,
        goroutine: i64,
        sp: i64,
    ) -> None:
        stack = self._stacks.of(note, note.kind == EVENT_HIT_WITH_STACK)
        call = TracedCall(copy, sp, note.time, stack)
        call.ordinal = self._entered
        self._entered += 1
        if copy.has_tail_calls:
            call.return_address = _word(note, RETURN_ADDRESS)
        if types := copy.function.argument_types:
            hit = HitValues(point, note.data, self._strings.get(note.tid, {}))
            call.arguments = hit.text(copy.function, types, copy.arguments)
        address = _word(note, PC) - point.address + copy.start
        pairing.enter(pairing.lane_to_enter(note.tid, goroutine, stack), call, address)

    def _leave(
        self,
        pairing: CallPairing,
        lane: OpenCalls,
        point: ProbePoint,
        exit_: Exit,
        note: ProbeEvent,
    ) -> None:
        call = lane.calls[-1]
        lane.last_seen, lane.is_unwinding = note.time, False
        if exit_.kind is ExitKind.RETURN:
            self._return(pairing, lane, point, note)
        elif exit_.kind is ExitKind.LOOP:
            call.is_looping = True
        else:
            call.has_tail_called = True
            call.left_at, call.callee_name = pairing.now, exit_.target_name
            if exit_.operand:
                call.callee_address = _word(note, point.exit_value)
            else:
                call.callee_address = _word(note, PC) - point.address + exit_.target
            call.callee_returns = None
            if point.callee_returns:
                bias = int(_word(note, PC)) - point.address
                call.callee_returns = [bias + address for address in point.callee_returns]
            if call.return_address:
                pairing.return_addresses.add(call.return_address)

    def _return(
        self, pairing: CallPairing, lane: OpenCalls, point: ProbePoint, note: ProbeEvent
    ) -> None:
        sp = lane.calls[-1].sp
        for call in reversed(lane.calls):
            if call.sp != sp:
                break
            if name := call.function.result_type:
                hit = HitValues(point, note.data, self._strings.get(note.tid, {}))
                is_known = point.result_value and point.is_go == call.function.is_go
                slots = [ValueSlot(point.result_value)] if is_known and call.copy.has_result else []
                call.result = hit.text(call.function, (name,), slots)
        lane.last_seen = note.time
        pairing.close_innermost(lane, note.time, CallEnding.RETURNED)


def _word(note: ProbeEvent, position: i64) -> i64:
    return read_i64_le(note.data, 8 * position)


def _is_taken(exit_: Exit, point: ProbePoint, copy: FunctionCopy, note: ProbeEvent) -> bool:
    if exit_.condition >= 0:
        return is_taken(exit_.condition, _word(note, point.exit_value))
    if exit_.operand:
        target = _word(note, point.exit_value) - _word(note, PC) + point.address
        return target == copy.start or not any(start <= target < end for start, end in copy.parts)
    return True


def _inlined_leaf(function: TracedFunction, found: Location) -> Location:
    """The first instruction may also be one of the caller's, or of a function inlined further."""
    names = [line.function.name for line in found.inlined]
    if function.name in names:
        inlined = found.inlined[names.index(function.name) :]
    else:
        inlined = (Line(Function(function.name, ""), 0), *found.inlined)
    return Location(found.function, found.mapping, found.address, found.line, inlined)


def _leaf(function: TracedFunction, found: Location | None) -> Location:
    """By the name that was asked for, whatever has been inlined at its first instruction."""
    if found is None:
        return Location(Function(function.name, ""), None, 0)
    named = found.function
    if named.name != function.name:
        named = named._replace(name=function.name, system_name="")
    return Location(named, found.mapping, found.address, found.line)


Trace = TraceMode  # FORWARD  # noqa  # fmt: skip
