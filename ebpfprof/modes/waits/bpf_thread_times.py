"""Closes the timesheets that are open when the recording ends, as BPF does at an exit."""

import time
from struct import pack
from typing import NamedTuple

from ebpfprof.events import ProbeEvent, Sample
from ebpfprof.linux import bpf
from ebpfprof.modes.waits import records
from ebpfprof.modes.waits.sleepers import Look


class BpfThreadTimes(NamedTuple):
    """`struct timesheet` of bpf/waits.h."""

    pid: int
    tid: int
    opened: int
    totals: bytes
    since: int
    woken: int
    sampled: int
    state: int

    def place(self) -> tuple[int, int, int]:
        """It stays the same for as long as the thread stays off the CPU."""
        return self.tid, self.since, self.state

    def closed_key(self) -> bytes:
        """Its key in the map, if its state is CLOSED."""
        return pack("=Q", self.tid << 32 | self.opened & 0xFFFF_FFFF | 1)

    def lacks_a_stack(self, end: int) -> bool:
        return self.state != records.RUNNING and self.since < end and not self.sampled

    def close(self, start: int, end: int, look: Look | None) -> list[Sample | ProbeEvent]:
        """Without a look the thread is gone, and nothing is known of its last moments."""
        totals = list(records.TOTALS.unpack(self.totals))
        since = min(max(self.since, start), end)
        events: list[Sample | ProbeEvent] = [look.sample] if look and not self.sampled else []
        if look and self.state == records.RUNNING:
            totals[records.RUNNING] += end - since
        elif look and since < end:
            blocked, runnable = self.open_wait(start, end, look.is_runnable)
            blocked_as = max(self.state, records.SLEEPING)
            totals[blocked_as] += blocked
            totals[records.RUNNABLE] += runnable
            if self.sampled or look.has_stack:
                wait = records.WAIT.pack(blocked, runnable, 0)
                sampled = self.sampled or look.sample.time
                events.append(self._note(records.NOTE_WAIT, blocked_as, sampled, wait))
        return [
            *events,
            self._note(records.NOTE_TOTALS, 0, self.opened, records.TOTALS.pack(*totals)),
        ]

    def open_wait(self, start: int, end: int, is_runnable: bool) -> tuple[int, int]:
        """For how long a thread that is off the CPU has been blocked, and then runnable."""
        since = min(max(self.since, start), end)
        if self.state == records.RUNNABLE or (is_runnable and not self.woken):
            return 0, end - since
        ready = min(max(self.woken or end, since), end)
        return ready - since, end - ready

    def _note(self, kind: int, detail: int, token: int, data: bytes) -> ProbeEvent:
        return ProbeEvent(time.monotonic_ns(), self.pid, self.tid, kind, detail, 0, token, data)


def read_timesheets(map_fd: int, capacity: int) -> list[BpfThreadTimes]:
    values = bpf.all_values(map_fd, 8, records.TIMESHEET.size, capacity)
    return [BpfThreadTimes(*fields) for fields in records.TIMESHEET.iter_unpack(values)]
