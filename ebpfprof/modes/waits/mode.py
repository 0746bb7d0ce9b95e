"""The modes `offcpu` and `wall`: a stack weighs the time that threads have spent in it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import (
    Diagnostics,
    Executed,
    Exited,
    Forked,
    ProbeEvent,
    ProcessEvent,
    Sample,
    Thread,
)
from ebpfprof.modes.waits import records
from ebpfprof.modes.waits.records import IO, RUNNABLE, RUNNING, SLEEPING, STATE_NAMES
from ebpfprof.pipeline.counts import Count, StackCounts, StackOwner, StackTrace
from ebpfprof.pipeline.kernel_locations import UNNAMED_KERNEL
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.profile import model
from ebpfprof.profile.model import KERNEL_PATH
from ebpfprof.unwind.outcome import Outcome

if TYPE_CHECKING:
    from ebpfprof.capture.trigger import Trigger, TriggerContext

# Estimates are scaled up to BPF's totals by at most this. A larger difference means that samples
# were missed, and the rest is counted without a stack.
_MAX_SCALE: Final = 2
_MAX_WEIGHT: Final = 1 << 62  # a damaged capture may add up to anything

_MAX_EXITED: Final = 1024
_MAX_OVERDUE: Final = 16384  # about as many totals as BPF keeps while the ring is full
_LONGEST_NS: Final = 1 << 56  # over two years; a damaged capture may hold any time
_SWITCHES: Final = ("__schedule", "schedule_tail")  # a new thread starts in the second
_BPF_PROGRAM: Final = re.compile(r"_*bpf_prog")  # compiled, or interpreted
_SOMEWHERE_IN_KERNEL: Final = model.Location(UNNAMED_KERNEL, None, 0)


class _StackEstimate:
    def __init__(self, stack: StackTrace) -> None:
        self.stack = stack
        self.samples = 0
        self.estimate = 0


class ThreadTimes:
    """Assigns one thread's time to stacks. Samples give the proportions, and BPF the totals."""

    def __init__(self, stack_counts: StackCounts, owner: StackOwner) -> None:
        self.owner = owner  # as last seen
        self.waiting_in: StackTrace | None = None
        self.sampled_at = 0
        self._stack_counts = stack_counts
        self._counted = [0] * len(STATE_NAMES)
        self._brief_applied: Sequence[int] = [0] * len(STATE_NAMES)
        self._estimates: list[dict[object, _StackEstimate]] = [{} for _ in STATE_NAMES]

    def count(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Counts time that was measured in this stack."""
        if time or samples:
            count = self._stack_counts.count_of(stack, STATE_NAMES[state])
            count.samples += samples
            count.weight = min(int(count.weight) + time, _MAX_WEIGHT)
            self._counted[state] += time

    def count_wait(self, stack: StackTrace, state: int, blocked: int, runnable: int) -> None:
        """A wait counts as one sample, though it may have time in two states."""
        self.count(stack, state, blocked, int(blocked > 0))
        self.count(stack, RUNNABLE, runnable, int(blocked == 0))

    def estimate(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Records a sample's estimated weight, which `apply_totals` later scales."""
        if time:
            key = stack.key()
            if (share := self._estimates[state].get(key)) is None:
                share = self._estimates[state][key] = _StackEstimate(stack)
            share.samples += samples
            share.estimate += time

    def apply_totals(self, spent: Sequence[int], brief: Sequence[int]) -> list[int]:
        """Makes each state add up to `spent`. Returns the time in each that has no stack."""
        no_stack = StackTrace(self.owner, Outcome.NOT_CAPTURED)
        unassigned = []
        for state, total in enumerate(spent):
            open_time = max(total - self._counted[state], 0)
            brief_time = min(max(brief[state] - self._brief_applied[state], 0), open_time)
            self._distribute(state, open_time if state == RUNNING else brief_time)
            unassigned.append(max(total - self._counted[state], 0))
            self.count(no_stack, state, unassigned[-1], 0)
        self._brief_applied = brief
        return unassigned

    def apply_estimates(self) -> list[int]:
        """For a thread whose totals were lost. Returns the estimated time in each state."""
        for state in range(len(STATE_NAMES)):
            self._distribute(state, self._estimated(state))
        return self._counted

    def open_stacks(self) -> list[StackTrace]:
        shared = [share.stack for estimates in self._estimates for share in estimates.values()]
        return [*shared, self.waiting_in] if self.waiting_in else shared

    def _estimated(self, state: int) -> int:
        return sum(share.estimate for share in self._estimates[state].values())

    def _distribute(self, state: int, time: int) -> None:
        estimated = self._estimated(state)
        time = min(time, _MAX_SCALE * estimated)
        for share in self._estimates[state].values():
            part = time * share.estimate // estimated
            self.count(share.stack, state, part, share.samples)
            time, estimated = time - part, estimated - share.estimate
        self._estimates[state].clear()


class WaitsMode(Mode):
    """Counts the thread states from `first_state` on. records.py describes the probe events."""

    def __init__(self, sample_type: str, first_state: int, options: CaptureOptions) -> None:
        measure = model.ValueType(sample_type, "nanoseconds")
        super().__init__(SampleTypes((measure,), 0, measure, options.interval_ns))
        self._first_state = first_state
        self._threads: dict[int, ThreadTimes] = {}
        # Threads that exited recently, each with the token of its totals once they have arrived.
        self._exited: dict[int, int] = {}
        # Threads that exited earlier and whose totals have not arrived, as after a full ring.
        self._overdue: dict[int, None] = {}
        self._time = 0
        self._time_without_stack = 0

    def make_trigger(self, context: "TriggerContext") -> "Trigger":
        from ebpfprof.modes.waits.trigger import WaitsTrigger  # noqa: PLC0415 - replays need none

        return WaitsTrigger(context)

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        thread = self._threads.get(sample.thread.tid)
        if thread is None:
            thread = self._threads[sample.thread.tid] = ThreadTimes(self.stack_counts, stack.owner)
        thread.owner = stack.owner
        if not sample.weight:
            thread.waiting_in, thread.sampled_at = stack, sample.time
        elif self._first_state == RUNNING:
            thread.estimate(stack, RUNNING, sample.weight, 1)

    def on_probe_event(self, event: ProbeEvent) -> None:
        if event.kind == records.EVENT_WAIT and len(event.data) == records.WAIT.size:
            self._on_wait(event)
        elif event.kind == records.EVENT_TOTALS and len(event.data) == records.TOTALS.size:
            self._on_totals(event)

    def on_process_event(self, event: ProcessEvent) -> None:
        """A thread's totals may come before or after its exit, or be lost."""
        if isinstance(event, Exited):
            self._mark_exited(event.tid, self._exited.get(event.tid, 0))
        elif isinstance(event, Forked):
            if event.tid in self._exited or event.tid in self._overdue:  # the id is being reused
                self._forget(event.tid)
        elif isinstance(event, Executed):  # another thread may have taken over the leader's id
            self._exited.pop(event.pid, None)

    def flush(self, start: int, end: int) -> Diagnostics:
        for tid in list(self._threads):
            self._forget(tid)
        figures = {
            "thread_seconds": self._time / 1e9,
            "not_captured_seconds": self._time_without_stack / 1e9,
        }
        return Diagnostics((), figures)

    def profile_sample(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        frames = stack.unpacked()
        if state != STATE_NAMES[RUNNING]:
            frames = _without_bpf_frames(frames)
        return model.Sample(
            frames or [_SOMEWHERE_IN_KERNEL], (count.weight,), (*labels, ("state", state))
        )

    def _on_wait(self, event: ProbeEvent) -> None:
        thread = self._threads.get(event.tid)
        if thread is None or thread.waiting_in is None or thread.sampled_at != event.token:
            return
        stack, thread.waiting_in = thread.waiting_in, None
        blocked, runnable, sample_weight = records.WAIT.unpack(event.data)
        length, state = blocked + runnable, IO if event.detail == IO else SLEEPING
        if not 0 < length < _LONGEST_NS or sample_weight >= _LONGEST_NS:
            return
        if sample_weight:
            counted = int(blocked > 0)  # one sample, though it may have time in two states
            part = sample_weight * blocked // length
            thread.estimate(stack, state, part, counted)
            thread.estimate(stack, RUNNABLE, sample_weight - part, 1 - counted)
        else:
            thread.count_wait(stack, state, blocked, runnable)

    def _on_totals(self, event: ProbeEvent) -> None:
        """A thread that exits just as the recording ends may be reported twice."""
        times = records.TOTALS.unpack(event.data)
        if self._exited.get(event.tid) == event.token or max(times) >= _LONGEST_NS:
            return
        spent, brief = list(times[: len(STATE_NAMES)]), times[len(STATE_NAMES) :]
        spent[: self._first_state] = [0] * self._first_state
        thread = self._threads.pop(event.tid, None) or self._unnamed_thread(event)
        self._time += sum(spent)
        self._time_without_stack += sum(thread.apply_totals(spent, brief))
        self._overdue.pop(event.tid, None)
        self._mark_exited(event.tid, event.token)

    def _unnamed_thread(self, event: ProbeEvent) -> ThreadTimes:
        return ThreadTimes(self.stack_counts, StackOwner(Thread(event.pid, event.tid, "", "")))

    def _mark_exited(self, tid: int, token: int) -> None:
        self._exited[tid] = token
        if len(self._exited) > _MAX_EXITED:
            oldest = next(iter(self._exited))
            del self._exited[oldest]
            if oldest in self._threads:
                self._overdue[oldest] = None
        if len(self._overdue) > _MAX_OVERDUE:
            self._forget(next(iter(self._overdue)))

    def _forget(self, tid: int) -> None:
        self._exited.pop(tid, None)
        self._overdue.pop(tid, None)
        thread = self._threads.pop(tid, None)
        if thread is not None:
            self._time += sum(thread.apply_estimates())


class OffCpuMode(WaitsMode):
    def __init__(self, options: CaptureOptions) -> None:
        super().__init__("off_cpu", RUNNABLE, options)


class WallMode(WaitsMode):
    def __init__(self, options: CaptureOptions) -> None:
        super().__init__("wall", RUNNING, options)


def _without_bpf_frames(stack: list[model.Location]) -> list[model.Location]:
    """Drops the frames of BPF and its tracepoint. On some kernels the walk ends within them."""
    names = [at.function.name for at in stack if at.mapping and at.mapping.path == KERNEL_PATH]
    for depth, name in enumerate(names):
        if name in _SWITCHES:
            return stack[depth:]
    return stack[len(names) :] if any(map(_BPF_PROGRAM.match, names)) else stack


class _OpenWait(NamedTuple):
    """The part of a wait that was counted at the end of a window."""

    since: int  # identifies the wait
    open_at: int
    blocked: int
    runnable: int


class WindowedOffCpuMode(OffCpuMode):
    """Counts a wait that is open at the end of a window up to there, and the rest later.

    Totals are cumulative, so time that one window misses is counted in the next.
    """

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__(options)
        # All three are keyed by thread id.
        self._open_waits: dict[int, _OpenWait] = {}
        self._last_wait_ended: dict[int, int] = {}
        self._seen: set[int] = set()  # in this window

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._seen.add(sample.thread.tid)
        thread = self._threads.get(sample.thread.tid)
        # A snapshot arrives after the ring's samples, which may be newer.
        if thread is None or thread.sampled_at <= sample.time:
            super().on_sample(sample, stack)

    def on_probe_event(self, event: ProbeEvent) -> None:
        if event.kind == records.EVENT_THREAD_STATE:
            if self._exited.get(event.tid) != event.token:
                self._on_thread_state(event)
            return
        if event.kind == records.EVENT_WAIT:
            self._last_wait_ended[event.tid] = event.time
            event.data = self._without_counted_part(event)
        super().on_probe_event(event)

    def flush(self, start: int, end: int) -> Diagnostics:
        """The thread states have already counted the time. A thread without one has exited."""
        for tid in self._threads.keys() - self._seen:
            self._forget(tid)
        self._open_waits = {tid: a for tid, a in self._open_waits.items() if tid in self._threads}
        self._seen.clear()
        self._last_wait_ended.clear()
        return Diagnostics()

    def open_stacks(self) -> list[StackTrace]:
        return [stack for thread in self._threads.values() for stack in thread.open_stacks()]

    def _without_counted_part(self, event: ProbeEvent) -> bytes:
        blocked, runnable, sample_weight = records.WAIT.unpack(event.data)
        open_wait = self._open_waits.pop(event.tid, None)
        if open_wait is None or event.time - blocked - runnable >= open_wait.open_at:
            return event.data
        return records.WAIT.pack(*_remainder(open_wait, blocked, runnable), sample_weight)

    def _on_thread_state(self, event: ProbeEvent) -> None:
        self._seen.add(event.tid)
        thread = self._threads.get(event.tid) or self._unnamed_thread(event)
        self._threads[event.tid] = thread
        times = records.TOTALS.unpack_from(event.data)
        spent, brief = [0, *times[RUNNABLE : len(STATE_NAMES)]], times[len(STATE_NAMES) :]
        since, blocked, runnable = records.OPEN_WAIT.unpack_from(event.data, records.TOTALS.size)
        spent[event.detail] += blocked
        spent[RUNNABLE] += runnable
        has_ended_since = self._last_wait_ended.get(event.tid, 0) > since
        if (blocked or runnable) and not has_ended_since:
            self._count_open_wait(thread, event, _OpenWait(since, event.time, blocked, runnable))
        thread.apply_totals(spent, brief)

    def _count_open_wait(
        self, thread: ThreadTimes, event: ProbeEvent, open_wait: _OpenWait
    ) -> None:
        earlier, self._open_waits[event.tid] = self._open_waits.get(event.tid), open_wait
        blocked, runnable = open_wait.blocked, open_wait.runnable
        if earlier and earlier.since == open_wait.since:
            blocked, runnable = _remainder(earlier, blocked, runnable)
        if thread.waiting_in and thread.sampled_at == event.value:
            thread.count_wait(thread.waiting_in, event.detail, blocked, runnable)


def _remainder(open_wait: _OpenWait, blocked: int, runnable: int) -> tuple[int, int]:
    """What is not counted yet. The sum is exact even if the earlier split by state was not."""
    rest = max(blocked + runnable - open_wait.blocked - open_wait.runnable, 0)
    blocked = min(max(blocked - open_wait.blocked, 0), rest)
    return blocked, rest - blocked
