"""Each stack weighs the time for which threads have waited in it."""

import re
from collections.abc import Sequence
from typing import Final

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
from ebpfprof.pipeline.counts import Count, StackCounts, StackParts, StackTrace, ThreadIdentity
from ebpfprof.pipeline.kernel_locations import UNNAMED_KERNEL
from ebpfprof.pipeline.mode import Mode, Units
from ebpfprof.profile import model
from ebpfprof.profile.model import KERNEL_PATH
from ebpfprof.unwind.outcome import Outcome

# Samples that fall further short of the truth have missed something. They are not to stand for it.
_MAX_STRETCH: Final = 2
_MAX_WEIGHT: Final = 1 << 62  # a damaged capture may add up to anything


class _Share:
    def __init__(self, stack: StackTrace) -> None:
        self.stack = stack
        self.samples = 0
        self.estimate = 0


class ThreadTimes:
    """Samples give the proportions, and BPF's sums give the totals."""

    def __init__(self, stack_counts: StackCounts, owner: ThreadIdentity) -> None:
        self.owner = owner  # as last seen
        self.waiting_in: StackTrace | None = None
        self.sampled_at = 0
        self._stack_counts = stack_counts
        self._credited = [0] * len(STATE_NAMES)
        self._brief_settled: Sequence[int] = [0] * len(STATE_NAMES)
        self._shares: list[dict[tuple[ThreadIdentity, StackParts], _Share]] = [
            {} for _ in STATE_NAMES
        ]

    def credit(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Time that is known to have been spent in this stack."""
        if time or samples:
            count = self._stack_counts.count_of(stack, STATE_NAMES[state])
            count.samples += samples
            count.weight = min(int(count.weight) + time, _MAX_WEIGHT)
            self._credited[state] += time

    def credit_wait(self, stack: StackTrace, state: int, blocked: int, runnable: int) -> None:
        """It is one sample, though it may serve two states."""
        self.credit(stack, state, blocked, int(blocked > 0))
        self.credit(stack, RUNNABLE, runnable, int(blocked == 0))

    def estimate(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Time for which a sample stands."""
        if time:
            key = (stack.owner, (stack.kernel, stack.sites, stack.outcome, ""))
            share = self._shares[state].get(key)
            if share is None:
                share = self._shares[state][key] = _Share(stack)
            share.samples += samples
            share.estimate += time

    def settle(self, spent: Sequence[int], brief: Sequence[int]) -> list[int]:
        """Makes each state add up to `spent`. Returns the time in each that has no stack."""
        nowhere = StackTrace(self.owner, b"", b"", Outcome.NOT_CAPTURED, 0)
        rests = []
        for state, total in enumerate(spent):
            open_time = max(total - self._credited[state], 0)
            brief_time = min(max(brief[state] - self._brief_settled[state], 0), open_time)
            self._share_out(state, open_time if state == RUNNING else brief_time)
            rests.append(max(total - self._credited[state], 0))
            self.credit(nowhere, state, rests[-1], 0)
        self._brief_settled = brief
        return rests

    def settle_by_estimates(self) -> list[int]:
        """The totals never came. Returns what stands in for them."""
        for state in range(len(STATE_NAMES)):
            self._share_out(state, self._estimated(state))
        return self._credited

    def open_stacks(self) -> list[StackTrace]:
        shared = [share.stack for shares in self._shares for share in shares.values()]
        return [*shared, self.waiting_in] if self.waiting_in else shared

    def _estimated(self, state: int) -> int:
        return sum(share.estimate for share in self._shares[state].values())

    def _share_out(self, state: int, time: int) -> None:
        estimated = self._estimated(state)
        time = min(time, _MAX_STRETCH * estimated)
        for share in self._shares[state].values():
            part = time * share.estimate // estimated
            self.credit(share.stack, state, part, share.samples)
            time, estimated = time - part, estimated - share.estimate
        self._shares[state].clear()


_MAX_DEPARTED: Final = 1024
_MAX_OVERDUE: Final = 16384  # about as many as BPF keeps while the ring is full
_LONGEST_NS: Final = 1 << 56  # over two years; a damaged capture may hold any time
_SWITCHES: Final = ("__schedule", "schedule_tail")  # a newborn starts in the second
_OUR_PROGRAM: Final = re.compile(r"_*bpf_prog")  # compiled, or interpreted
_SOMEWHERE_IN_KERNEL: Final = model.Location(UNNAMED_KERNEL, None, 0)


class WaitsMode:
    """Counts the states from `first_state` on. The notes are those of modes/waits/records.py."""

    def __init__(self, sample_type: str, first_state: int, options: CaptureOptions) -> None:
        measure = model.ValueType(sample_type, "nanoseconds")
        self.stack_counts = StackCounts()
        self.units = Units((measure,), 0, measure, options.interval_ns)
        self._first_state = first_state
        self._sheets: dict[int, ThreadTimes] = {}
        # Threads that have ended lately, with the tokens of their totals once those have come.
        self._departed: dict[int, int] = {}
        # Those that ended longer ago and whose totals have not come, as after a full ring.
        self._overdue: dict[int, None] = {}
        self._time = 0
        self._time_without_stack = 0

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        sheet = self._sheets.get(sample.thread.tid)
        if sheet is None:
            sheet = self._sheets[sample.thread.tid] = ThreadTimes(self.stack_counts, stack.owner)
        sheet.owner = stack.owner
        if not sample.weight:
            sheet.waiting_in, sheet.sampled_at = stack, sample.time
        elif self._first_state == RUNNING:
            sheet.estimate(stack, RUNNING, sample.weight, 1)

    def on_probe_event(self, note: ProbeEvent) -> None:
        if note.kind == records.EVENT_WAIT and len(note.data) == records.WAIT.size:
            self._end_wait(note)
        elif note.kind == records.EVENT_TOTALS and len(note.data) == records.TOTALS.size:
            self._settle(note)

    def on_process_event(self, event: ProcessEvent) -> None:
        """A thread's totals may come before or after its exit, or be lost."""
        if isinstance(event, Exited):
            self._see_off(event.tid, self._departed.get(event.tid, 0))
        elif isinstance(event, Forked) and (
            event.tid in self._departed or event.tid in self._overdue
        ):
            self._forget(event.tid)
        elif isinstance(event, Executed):  # another thread may have taken over the leader's id
            self._departed.pop(event.pid, None)

    def finish(self, start: int, end: int) -> Diagnostics:
        for tid in list(self._sheets):
            self._forget(tid)
        figures = {
            "thread_seconds": self._time / 1e9,
            "not_captured_seconds": self._time_without_stack / 1e9,
        }
        return Diagnostics((), figures)

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        frames = stack.unpacked()
        if state != STATE_NAMES[RUNNING]:
            frames = _without_our_frames(frames)
        return model.Sample(
            frames or [_SOMEWHERE_IN_KERNEL], (count.weight,), (*labels, ("state", state))
        )

    def _end_wait(self, note: ProbeEvent) -> None:
        sheet = self._sheets.get(note.tid)
        if sheet is None or sheet.waiting_in is None or sheet.sampled_at != note.token:
            return
        stack, sheet.waiting_in = sheet.waiting_in, None
        blocked, runnable, stands_for = records.WAIT.unpack(note.data)
        length, state = blocked + runnable, IO if note.detail == IO else SLEEPING
        if not 0 < length < _LONGEST_NS or stands_for >= _LONGEST_NS:
            return
        if stands_for:
            counted = int(blocked > 0)  # one sample, though it may serve two states
            part = stands_for * blocked // length
            sheet.estimate(stack, state, part, counted)
            sheet.estimate(stack, RUNNABLE, stands_for - part, 1 - counted)
        else:
            sheet.credit_wait(stack, state, blocked, runnable)

    def _settle(self, note: ProbeEvent) -> None:
        """A thread that exits just as the recording ends may be told of twice."""
        times = records.TOTALS.unpack(note.data)
        if self._departed.get(note.tid) == note.token or max(times) >= _LONGEST_NS:
            return
        spent, brief = list(times[: len(STATE_NAMES)]), times[len(STATE_NAMES) :]
        spent[: self._first_state] = [0] * self._first_state
        sheet = self._sheets.pop(note.tid, None)
        if sheet is None:
            sheet = ThreadTimes(self.stack_counts, (Thread(note.pid, note.tid, "", ""), "", ""))
        self._time += sum(spent)
        self._time_without_stack += sum(sheet.settle(spent, brief))
        self._overdue.pop(note.tid, None)
        self._see_off(note.tid, note.token)

    def _see_off(self, tid: int, token: int) -> None:
        self._departed[tid] = token
        if len(self._departed) > _MAX_DEPARTED:
            oldest = next(iter(self._departed))
            del self._departed[oldest]
            if oldest in self._sheets:
                self._overdue[oldest] = None
        if len(self._overdue) > _MAX_OVERDUE:
            self._forget(next(iter(self._overdue)))

    def _forget(self, tid: int) -> None:
        self._departed.pop(tid, None)
        self._overdue.pop(tid, None)
        sheet = self._sheets.pop(tid, None)
        if sheet is not None:
            self._time += sum(sheet.settle_by_estimates())


def _without_our_frames(stack: list[model.Location]) -> list[model.Location]:
    """All that lies above the switch is our own doing. Some kernels' walks get no further."""
    names = [at.function.name for at in stack if at.mapping and at.mapping.path == KERNEL_PATH]
    for depth, name in enumerate(names):
        if name in _SWITCHES:
            return stack[depth:]
    return stack[len(names) :] if any(map(_OUR_PROGRAM.match, names)) else stack


def make(options: CaptureOptions) -> Mode:
    return WaitsMode("off_cpu", RUNNABLE, options)
