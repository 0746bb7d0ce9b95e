"""The mode `trace`: turns the hits of probes into calls."""

# Compiled with mypyc.

from typing import TYPE_CHECKING, Final

from ebpfprof.arch.scanning.x86 import is_taken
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
from ebpfprof.pipeline.counts import Count, StackTrace
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.process.table import ProcessLifetimes
from ebpfprof.profile.model import Function, Labels, Line, Location, PackedStack, ValueType
from ebpfprof.profile.model import Sample as ProfileSample
from ebpfprof.uprobes.planning.calls import CallPlanner
from ebpfprof.uprobes.planning.sites import ExitKind, FunctionExit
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

if TYPE_CHECKING:
    from ebpfprof.capture.trigger import Trigger, TriggerContext

_MAX_GOROUTINE_STACK: Final = 1 << 30
_NEVER: Final = 1 << 62
_TIME: Final = ValueType("time", "nanoseconds")


class TraceClock:
    """A clock that stops during pauses. It is read in event order, which is nearly time order."""

    def __init__(self, tables: TraceTables) -> None:
        self.resumed_at: i64 = 0  # on this clock
        self._pauses = tables.pauses
        self._resumptions = tables.resumptions
        self._passed: i64 = 0
        self._skipped: i64 = 0

    def advance(self, time: i64) -> bool:
        """Skips the next pause if it has ended by `time`, and returns whether it has."""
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


class TraceMode(Mode):
    def __init__(self, planner: CallPlanner, filters: CallFilters, log: CallLog | None) -> None:
        super().__init__(SampleTypes((ValueType("calls", "count"), _TIME), 1, _TIME, 1))
        tables = planner.tables
        self._planner = planner
        self.results = CallResults(self.stack_counts, filters, log)
        self._tables = tables
        self._points = tables.points
        self._stacks = LatestStacks()
        self._lifetimes = ProcessLifetimes()
        self._pairings: dict[int, CallPairing] = {}
        self._strings: dict[int, dict[int, bytes]] = {}  # by thread, for its next hit
        self._leaves: dict[tuple[str, Location | None], Location] = {}
        self._clock = TraceClock(tables)
        self._coverage = ReturnCoverage(tables)
        self._entered: i64 = 0

    def make_trigger(self, context: "TriggerContext") -> "Trigger":
        from ebpfprof.modes.trace.trigger import TraceTrigger  # noqa: PLC0415 - only a live trace needs it

        return TraceTrigger(context, self._planner)

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._stacks.put(sample.thread.tid, stack)

    def on_probe_event(self, event: ProbeEvent) -> None:
        if event.kind == EVENT_STRING:
            self._strings.setdefault(event.tid, {})[event.detail] = event.data
            return
        kernel_time, event.time = event.time, self._time_of(event.time)
        point, pairing = self._points[event.detail], self._pairing_of(event)
        pairing.now = kernel_time
        sp, goroutine = event.value, i64(0)
        if point.goroutine_value:
            depth = _word(event, point.goroutine_value + 1) - sp
            if 0 < depth < _MAX_GOROUTINE_STACK:  # assembly may keep something else there
                sp, goroutine = -depth, _word(event, point.goroutine_value)
        copy, exit_ = point.copy, point.exit
        if copy is not None and point.is_entry:
            self._enter(pairing, copy, event, goroutine, sp)
        elif copy is None and exit_ is not None:
            frames = pairing.returning_to(event.tid, goroutine, sp, _word(event, PC), True)
            if frames is not None:
                self._return(pairing, frames, point, event)
        elif pairing.return_addresses and _word(event, PC) in pairing.return_addresses:
            callee_sp = sp - (exit_.sp_offset if exit_ else 0) - point.call_bytes
            frames = pairing.returning_to(event.tid, goroutine, callee_sp, _word(event, PC), False)
            if frames is not None:
                self._return(pairing, frames, point, event)
        for inlined in point.inlined:
            self._enter(pairing, inlined, event, goroutine, sp)
        if point.is_unwinder:
            pairing.begin_unwinding(event.tid, goroutine, event.time)
        if copy is not None and exit_ is not None and _is_taken(exit_, point, copy, event):
            # The call at that SP may have ended long ago, and this exit may belong to another.
            frames = pairing.open_at(event.tid, goroutine, sp)
            if frames is not None:
                call = frames.calls[-1]
                if call.copy is copy and not call.tail_called_at:
                    self._leave(pairing, frames, exit_, event)
        if self._strings:
            self._strings.pop(event.tid, None)

    def on_process_event(self, event: ProcessEvent) -> None:
        ends_run, pairing = self._lifetimes.ends_a_run(event), self._pairings.get(event.pid)
        time = self._time_of(event.time)
        self._coverage.on_process_event(event, ends_run)
        if isinstance(event, Exited):
            self._stacks.forget(event.tid)
            if pairing is not None:
                pairing.end_thread(event.tid, time, self._tables.losses_of(event.pid))
        if ends_run and pairing is not None:
            self._pairings.pop(event.pid).end(time, self._tables.losses_of(event.pid))

    def flush(self, start: int, end: int) -> Diagnostics:
        self._time_of(_NEVER)  # `end` already excludes the pauses
        while self._pairings:
            pid, pairing = self._pairings.popitem()
            pairing.end(end, self._tables.losses_of(pid))
        return Diagnostics()

    def profile_sample(
        self, stack: PackedStack, state: str, count: Count, labels: Labels
    ) -> ProfileSample:
        frames = stack.unpacked()
        # A frame without an address only marks a missing stack.
        found = frames[0] if frames[0].address else None
        leaf = self._leaves.get((state, found))
        if leaf is None:
            function = self._tables.traced[abs(int(state))]
            if found and state == function.inlined_key:
                leaf = _inlined_leaf(function, found)
            else:
                leaf = _leaf(function, found)
            self._leaves[state, found] = leaf
        callers = frames[1:] if found else frames
        return ProfileSample([leaf, *callers], (count.samples, count.weight), labels)

    def _time_of(self, time: i64) -> i64:
        while self._clock.advance(time):
            for pairing in self._pairings.values():
                pairing.resume(self._clock.resumed_at)
        return self._clock.read(time)

    def _pairing_of(self, event: ProbeEvent) -> CallPairing:
        pairing = self._pairings.get(event.pid)
        if pairing is None:
            pairing = CallPairing(event.pid, self.results, self._coverage, event.token)
            self._pairings[event.pid] = pairing
        elif pairing.losses != event.token:
            pairing.on_loss(event.token)
            self._strings.pop(event.tid, None)
        return pairing

    def _enter(
        self, pairing: CallPairing, copy: FunctionCopy, event: ProbeEvent, goroutine: i64, sp: i64
    ) -> None:
        point = self._points[event.detail]
        stack = self._stacks.of(event, event.kind == EVENT_HIT_WITH_STACK)
        call = TracedCall(copy, sp, event.time, stack)
        call.ordinal = self._entered
        self._entered += 1
        if copy.has_tail_calls:
            call.return_address = _word(event, RETURN_ADDRESS)
        if types := copy.function.argument_types:
            hit = HitValues(point, event.data, self._strings.get(event.tid, {}))
            call.arguments = hit.text(copy.function, types, copy.arguments)
        address = _word(event, PC) - point.address + copy.start
        pairing.enter(pairing.open_calls_for(event.tid, goroutine, stack), call, address)

    def _leave(
        self, pairing: CallPairing, frames: OpenCalls, exit_: FunctionExit, event: ProbeEvent
    ) -> None:
        call, point = frames.calls[-1], self._points[event.detail]
        frames.last_seen, frames.is_unwinding = event.time, False
        if exit_.kind is ExitKind.RETURN:
            self._return(pairing, frames, point, event)
        elif exit_.kind is ExitKind.LOOP:
            call.is_looping = True
        else:
            call.has_tail_called = True
            call.tail_called_at, call.callee_name = pairing.now, exit_.target_name
            if exit_.operand:
                call.callee_address = _word(event, point.exit_value)
            else:
                call.callee_address = _word(event, PC) - point.address + exit_.target
            call.callee_returns = None
            if point.callee_returns:
                bias = int(_word(event, PC)) - point.address
                call.callee_returns = [bias + address for address in point.callee_returns]
            if call.return_address:
                pairing.return_addresses.add(call.return_address)

    def _return(
        self, pairing: CallPairing, frames: OpenCalls, point: ProbePoint, event: ProbeEvent
    ) -> None:
        sp = frames.calls[-1].sp
        for call in reversed(frames.calls):
            if call.sp != sp:
                break
            if name := call.function.result_type:
                hit = HitValues(point, event.data, self._strings.get(event.tid, {}))
                is_known = point.result_value and point.is_go == call.function.is_go
                slots = [ValueSlot(point.result_value)] if is_known and call.copy.has_result else []
                call.result = hit.text(call.function, (name,), slots)
        frames.last_seen = event.time
        pairing.close_innermost(frames, event.time, CallEnding.RETURNED)


def _word(event: ProbeEvent, position: i64) -> i64:
    return read_i64_le(event.data, 8 * position)


def _is_taken(
    exit_: FunctionExit, point: ProbePoint, copy: FunctionCopy, event: ProbeEvent
) -> bool:
    if exit_.condition >= 0:
        return is_taken(exit_.condition, _word(event, point.exit_value))
    if exit_.operand:
        target = _word(event, point.exit_value) - _word(event, PC) + point.address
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
    """The leaf has the traced function's name, even if other code is inlined at its entry."""
    if found is None:
        return Location(Function(function.name, ""), None, 0)
    named = found.function
    if named.name != function.name:
        named = named._replace(name=function.name, system_name="")
    return Location(named, found.mapping, found.address, found.line)
