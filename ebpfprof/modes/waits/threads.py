"""Samples of blocked threads, taken from outside. The threads notice nothing."""

import mmap
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from struct import pack
from typing import NamedTuple

from ebpfprof.capture.kernel_symbols import KallsymsCache
from ebpfprof.capture.records import SAMPLE_BYTES
from ebpfprof.capture.trigger import TriggerContext
from ebpfprof.events import NO_USER_STACK, SLEEPER, MemoryChunk, ProbeEvent, Sample
from ebpfprof.linux import bpf, procfs
from ebpfprof.modes.waits import records
from ebpfprof.runtimes.go.blocked_threads import find_go_thread

_BYTES_BELOW_SP = 128  # as in bpf/user_stack.h
_KERNEL_FRAME = re.compile(rb"\] (\S+)\+0x(\w+)/")


class ThreadSnapshot(NamedTuple):
    sample: Sample
    has_stack: bool  # or else it only says whose time it is
    is_runnable: bool
    kernel_frames: list[tuple[bytes, bytes]]  # names and offsets: /proc hides the addresses


class BlockedThreadSampler:
    def __init__(
        self, inspect: Callable[[int], bool], findings: mmap.mmap, context: TriggerContext
    ) -> None:
        self.stacks_read = 0
        self._inspect = inspect
        self._findings = findings
        self._decoder = context.ordered_events.decoder
        self._stack_limit = context.options.stack_limit

    def look_at(self, tid: int, with_stack: bool) -> ThreadSnapshot | None:
        """None if the thread is gone."""
        if not self._inspect(tid):
            return None
        record = self._findings[records.BLOCKED_THREAD.size :][:SAMPLE_BYTES]
        sample = self._decoder.decode(record, 0, SAMPLE_BYTES)
        is_runnable = procfs.is_runnable(tid)
        if not with_stack:
            sample.machine = NO_USER_STACK
            return ThreadSnapshot(sample, False, is_runnable, [])
        self.stacks_read += 1
        if sample.machine != NO_USER_STACK:
            self._copy_stack(sample, *records.BLOCKED_THREAD.unpack_from(self._findings))
        return ThreadSnapshot(sample, True, is_runnable, _kernel_frames(tid))

    def _copy_stack(self, sample: Sample, sp: int, thread_top: int) -> None:
        sample.runtime_data = [MemoryChunk(SLEEPER, pack("<Q", thread_top))]
        with suppress(OSError), open(f"/proc/{sample.thread.tid}/mem", "rb", buffering=0) as file:
            read = partial(_read_memory, file.fileno())
            stacks = [(sp, _native_top(sample, thread_top, sp))]
            if go := find_go_thread(read, sample, sp, thread_top):
                sample.goroutine = go.record()
                stacks = go.stacks(sp, partial(_native_top, sample, thread_top))
            room = self._stack_limit
            for low, high in stacks:
                start = max(low - _BYTES_BELOW_SP, 0) & ~7
                sample.windows.append(MemoryChunk(start, read(start, min(high - start, room))))
                if high - start > room:
                    sample.cut_at = start + room
                    break
                room -= len(sample.windows[-1].data)
        self._decoder.stack_bytes += sum(len(window.data) for window in sample.windows)


def add_kernel_stacks(
    looks: Iterable[ThreadSnapshot], starts_of: Callable[[set[bytes]], dict[bytes, list[int]]]
) -> None:
    looks = [look for look in looks if look.kernel_frames]
    if not looks:
        return
    starts = starts_of({name for look in looks for name, _ in look.kernel_frames})
    for look in looks:
        # Where functions share a name, the offset may lead out of the one that we take.
        addresses = [
            starts[name][0] + (int(offset, 16) if len(starts[name]) == 1 else 1)
            for name, offset in look.kernel_frames
            if name in starts
        ]
        if addresses:
            addresses[0] -= 1  # it too is a return address, but will be read as a PC
            look.sample.kernel_stack = pack(f"<{len(addresses)}Q", *addresses)


def _kernel_frames(tid: int) -> list[tuple[bytes, bytes]]:
    """There are none without CAP_SYS_ADMIN."""
    with suppress(OSError), open(f"/proc/{tid}/stack", "rb", buffering=0) as file:
        return _KERNEL_FRAME.findall(file.readall())
    return []


def _native_top(sample: Sample, thread_top: int, sp: int) -> int:
    return min((top for top in (sample.initial_sp, thread_top) if top >= sp), default=1 << 64)


def _read_memory(fd: int, address: int, size: int) -> bytes:
    """As far as it is mapped, and open to us."""
    with suppress(OSError, OverflowError):
        return os.pread(fd, max(size, 0), address)
    return b""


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

    def close(self, start: int, end: int, look: ThreadSnapshot | None) -> list[Sample | ProbeEvent]:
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
                events.append(self._note(records.EVENT_WAIT, blocked_as, sampled, wait))
        return [
            *events,
            self._note(records.EVENT_TOTALS, 0, self.opened, records.TOTALS.pack(*totals)),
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
    values = bpf.all_values(map_fd, 8, records.THREAD_TIMES.size, capacity)
    return [BpfThreadTimes(*fields) for fields in records.THREAD_TIMES.iter_unpack(values)]


_Place = tuple[int, int, int]


class ThreadStates:
    def __init__(
        self,
        read_timesheets: Callable[[], list[BpfThreadTimes]],
        sleepers: BlockedThreadSampler,
        kernel: KallsymsCache,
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
                    now, *thread, records.EVENT_THREAD_STATE, blocked_as, token, sheet.opened, data
                )
            )
        return events

    def _look_at(self, sheets: list[BpfThreadTimes], end: int) -> dict[_Place, ThreadSnapshot]:
        looks = {
            sheet.place(): look
            for sheet in sheets
            if (look := self._sleepers.look_at(sheet.tid, sheet.lacks_a_stack(end)))
        }
        add_kernel_stacks(looks.values(), self._kernel.starts_of)
        return looks
