"""Tells where each thread stands at the end of a window, while BPF goes on counting."""

import time
from collections.abc import Callable

from ebpfprof.capture.kernel.index import KernelIndex
from ebpfprof.events import ProbeEvent, Sample
from ebpfprof.modes.waits import records
from ebpfprof.modes.waits.bpf_thread_times import BpfThreadTimes
from ebpfprof.modes.waits.sleepers import Look, Sleepers, add_kernel_stacks

_Place = tuple[int, int, int]


class ThreadStates:
    def __init__(
        self,
        read_timesheets: Callable[[], list[BpfThreadTimes]],
        sleepers: Sleepers,
        kernel: KernelIndex,
    ) -> None:
        self._read_timesheets = read_timesheets
        self._sleepers = sleepers
        self._kernel = kernel
        # A thread that stays where it is gets one look: its sample's time, and if it is runnable.
        self._seen: dict[_Place, tuple[int, bool]] = {}

    def at(self, start: int, end: int) -> list[Sample | ProbeEvent]:
        """A second reading shows which threads have stirred during the first, or under a look."""
        before = {sheet.place(): sheet for sheet in self._read_timesheets()}
        looks = self._look_at([s for place, s in before.items() if place not in self._seen], end)
        self._seen = {place: self._seen[place] for place in self._seen.keys() & before.keys()}
        now = time.monotonic_ns()
        events: list[Sample | ProbeEvent] = []
        for sheet in self._read_timesheets():
            place = sheet.place()
            is_still = place in before and before[place].totals == sheet.totals
            if is_still and (look := looks.get(place)):
                events += [] if sheet.sampled else [look.sample]
                if look.has_stack or sheet.sampled:
                    self._seen[place] = (sheet.sampled or look.sample.time, look.is_runnable)
            token, open_wait = 0, (0, 0)
            if is_still and place in self._seen:
                token, is_runnable = self._seen[place]
                open_wait = sheet.open_wait(start, end, is_runnable)
            data = sheet.totals + records.OPEN_WAIT.pack(sheet.since, *open_wait)
            thread, blocked_as = (sheet.pid, sheet.tid), max(sheet.state, records.SLEEPING)
            events.append(
                ProbeEvent(
                    now, *thread, records.NOTE_STANDING, blocked_as, token, sheet.opened, data
                )
            )
        return events

    def _look_at(self, sheets: list[BpfThreadTimes], end: int) -> dict[_Place, Look]:
        looks = {
            sheet.place(): look
            for sheet in sheets
            if (look := self._sleepers.look_at(sheet.tid, sheet.lacks_a_stack(end)))
        }
        add_kernel_stacks(looks.values(), self._kernel.starts_of)
        return looks
