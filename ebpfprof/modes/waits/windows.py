"""Waits in windows. One that is open at a cut is credited in advance, as far as it has got."""

from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import ProbeEvent, Sample, Thread
from ebpfprof.modes.waits import records
from ebpfprof.modes.waits.mode import ThreadTimes, WaitsMode
from ebpfprof.modes.waits.records import RUNNABLE, STATE_NAMES
from ebpfprof.pipeline.counts import StackTrace


class _Advance(NamedTuple):
    since: int  # tells one wait from the next
    open_at: int
    blocked: int
    runnable: int


class WaitsInWindows(WaitsMode):
    """BPF's totals run on, and so do the timesheets': what one window misses, the next gets."""

    def __init__(self, options: CaptureOptions) -> None:
        super().__init__("off_cpu", RUNNABLE, options)
        # All three go by thread.
        self._advances: dict[int, _Advance] = {}
        self._last_wait_ended: dict[int, int] = {}
        self._heard_of: set[int] = set()  # in this window

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._heard_of.add(sample.thread.tid)
        sheet = self._sheets.get(sample.thread.tid)
        # A look from outside is read after all that the ring holds, which may be newer.
        if sheet is None or sheet.sampled_at <= sample.time:
            super().on_sample(sample, stack)

    def on_probe_event(self, note: ProbeEvent) -> None:
        if note.kind == records.EVENT_THREAD_STATE:
            if self._departed.get(note.tid) != note.token:
                self._settle_so_far(note)
            return
        if note.kind == records.EVENT_WAIT:
            self._last_wait_ended[note.tid] = note.time
            note.data = self._without_advance(note)
        super().on_probe_event(note)

    def cut(self, at: int) -> None:
        """The standings have done the crediting. Threads that had none have ended unnoticed."""
        for tid in self._sheets.keys() - self._heard_of:
            self._forget(tid)
        self._advances = {tid: a for tid, a in self._advances.items() if tid in self._sheets}
        self._heard_of.clear()
        self._last_wait_ended.clear()

    def open_stacks(self) -> list[StackTrace]:
        return [stack for sheet in self._sheets.values() for stack in sheet.open_stacks()]

    def _without_advance(self, note: ProbeEvent) -> bytes:
        blocked, runnable, stands_for = records.WAIT.unpack(note.data)
        advance = self._advances.pop(note.tid, None)
        if advance is None or note.time - blocked - runnable >= advance.open_at:
            return note.data
        return records.WAIT.pack(*_beyond(advance, blocked, runnable), stands_for)

    def _settle_so_far(self, note: ProbeEvent) -> None:
        self._heard_of.add(note.tid)
        sheet = self._sheets.get(note.tid)
        if sheet is None:
            owner = (Thread(note.pid, note.tid, "", ""), "", "")
            sheet = self._sheets[note.tid] = ThreadTimes(self.stack_counts, owner)
        times = records.TOTALS.unpack_from(note.data)
        spent, brief = [0, *times[RUNNABLE : len(STATE_NAMES)]], times[len(STATE_NAMES) :]
        since, blocked, runnable = records.OPEN_WAIT.unpack_from(note.data, records.TOTALS.size)
        spent[note.detail] += blocked
        spent[RUNNABLE] += runnable
        has_ended_since = self._last_wait_ended.get(note.tid, 0) > since
        if (blocked or runnable) and not has_ended_since:
            self._advance(sheet, note, _Advance(since, note.time, blocked, runnable))
        sheet.settle(spent, brief)

    def _advance(self, sheet: ThreadTimes, note: ProbeEvent, advance: _Advance) -> None:
        earlier, self._advances[note.tid] = self._advances.get(note.tid), advance
        blocked, runnable = advance.blocked, advance.runnable
        if earlier and earlier.since == advance.since:
            blocked, runnable = _beyond(earlier, blocked, runnable)
        if sheet.waiting_in and sheet.sampled_at == note.value:
            sheet.credit_wait(sheet.waiting_in, note.detail, blocked, runnable)


def _beyond(advance: _Advance, blocked: int, runnable: int) -> tuple[int, int]:
    """The sum is right even if the advance has put some of the time in the other state."""
    rest = max(blocked + runnable - advance.blocked - advance.runnable, 0)
    blocked = min(max(blocked - advance.blocked, 0), rest)
    return blocked, rest - blocked
