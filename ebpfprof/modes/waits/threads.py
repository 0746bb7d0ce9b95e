"""Reads from outside what BPF cannot report: the stacks and open waits of blocked threads."""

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
from ebpfprof.events import (
    NO_USER_STACK,
    SECTION_THREAD_POINTER,
    MemoryChunk,
    ProbeEvent,
    Sample,
    Section,
)
from ebpfprof.linux import procfs
from ebpfprof.modes.waits import records
from ebpfprof.runtimes.registry import blocked_thread_stacks

_BYTES_BELOW_SP = 128  # as in bpf/user_stack.h
_ROOT_BYTES = 16 << 10  # a thread's outermost frames and its thread-local variables
_KERNEL_FRAME = re.compile(rb"\] (\S+)\+0x(\w+)/")

_WaitKey = tuple[int, int, int]


class ThreadSnapshot(NamedTuple):
    sample: Sample
    has_stack: bool  # otherwise the sample only identifies the thread
    is_runnable: bool
    kernel_frames: list[tuple[bytes, bytes]]  # names and offsets: /proc hides the addresses


class BlockedThreadSampler:
    """Samples a blocked thread through BPF and /proc, without waking or stopping it."""

    def __init__(
        self, inspect: Callable[[int], bool], output: mmap.mmap, context: TriggerContext
    ) -> None:
        self.stacks_read = 0
        self._inspect = inspect
        self._output = output
        self._decoder = context.ordered_events.decoder
        self._stack_limit = context.options.stack_limit

    def snapshot(self, tid: int, with_stack: bool) -> ThreadSnapshot | None:
        """None if the thread is gone."""
        if not self._inspect(tid):
            return None
        record = self._output[records.BLOCKED_THREAD.size :][:SAMPLE_BYTES]
        sample = self._decoder.decode(record, 0, SAMPLE_BYTES)
        is_runnable = procfs.is_runnable(tid)
        if not with_stack:
            sample.machine = NO_USER_STACK
            return ThreadSnapshot(sample, False, is_runnable, [])
        self.stacks_read += 1
        if sample.machine != NO_USER_STACK:
            self._copy_stack(sample, *records.BLOCKED_THREAD.unpack_from(self._output))
        return ThreadSnapshot(sample, True, is_runnable, _kernel_frames(tid))

    def _copy_stack(self, sample: Sample, sp: int, thread_pointer: int) -> None:
        sample.sections = [Section(SECTION_THREAD_POINTER, pack("<Q", thread_pointer))]
        with suppress(OSError), open(f"/proc/{sample.thread.tid}/mem", "rb", buffering=0) as file:
            read = partial(_read_memory, file.fileno())
            native_top = partial(_native_top, sample, thread_pointer)
            room = self._stack_limit
            for low, high in blocked_thread_stacks(read, sample, sp, thread_pointer, native_top):
                start = max(low - _BYTES_BELOW_SP, 0) & ~7
                sample.stack.append(MemoryChunk(start, read(start, min(high - start, room))))
                if high - start > room:
                    sample.cut_at = start + room
                    # A frame pointer may lead past a large frame, as in each thread of Ruby 3.1.
                    root = high - _ROOT_BYTES & ~7
                    if high == thread_pointer and root > sample.cut_at:
                        sample.stack.append(MemoryChunk(root, read(root, _ROOT_BYTES)))
                    break
                room -= sample.stack[-1].size
        self._decoder.stack_bytes += sum(chunk.size for chunk in sample.stack)


def add_kernel_stacks(
    taken: Iterable[ThreadSnapshot | None],
    starts_of: Callable[[set[bytes]], dict[bytes, list[int]]],
) -> None:
    snapshots = [snapshot for snapshot in taken if snapshot and snapshot.kernel_frames]
    if not snapshots:
        return
    starts = starts_of({name for snapshot in snapshots for name, _ in snapshot.kernel_frames})
    for snapshot in snapshots:
        # If several functions have this name, the offset may lie outside the first.
        addresses = [
            starts[name][0] + (int(offset, 16) if len(starts[name]) == 1 else 1)
            for name, offset in snapshot.kernel_frames
            if name in starts
        ]
        if addresses:
            addresses[0] -= 1  # this is a return address too, but will be read as a PC
            snapshot.sample.kernel_stack = pack(f"<{len(addresses)}Q", *addresses)


def _kernel_frames(tid: int) -> list[tuple[bytes, bytes]]:
    """Empty without CAP_SYS_ADMIN."""
    with suppress(OSError), open(f"/proc/{tid}/stack", "rb", buffering=0) as file:
        return _KERNEL_FRAME.findall(file.readall())
    return []


def _native_top(sample: Sample, thread_pointer: int, sp: int) -> int:
    return min((top for top in (sample.initial_sp, thread_pointer) if top >= sp), default=1 << 64)


def _read_memory(fd: int, address: int, size: int) -> bytes:
    """Reads as much as is mapped and permitted."""
    with suppress(OSError, OverflowError):
        return os.pread(fd, max(size, 0), address)
    return b""


class BpfThreadTimes(NamedTuple):
    """`struct thread_times` of bpf/waits.h."""

    pid: int
    tid: int
    opened: int  # when BPF began to follow it
    totals: bytes
    since: int
    woken: int
    sampled: int
    state: int

    def wait_key(self) -> tuple[int, int, int]:
        """Stays the same for as long as the thread stays off the CPU."""
        return self.tid, self.since, self.state

    def closed_key(self) -> bytes:
        """Its key in the map, if its state is CLOSED."""
        return pack("=Q", self.tid << 32 | self.opened & 0xFFFF_FFFF | 1)

    def lacks_stack(self, end: int) -> bool:
        return self.state != records.RUNNING and self.since < end and not self.sampled

    def close(
        self, start: int, end: int, snapshot: ThreadSnapshot | None
    ) -> list[Sample | ProbeEvent]:
        """Makes the events that BPF sends when a thread exits.

        Without a snapshot the thread is gone, and its time since the last switch is unknown.
        """
        totals = list(records.TOTALS.unpack(self.totals))
        since = min(max(self.since, start), end)
        events: list[Sample | ProbeEvent] = []
        if snapshot and not self.sampled:
            events.append(snapshot.sample)
        if snapshot and self.state == records.RUNNING:
            totals[records.RUNNING] += end - since
        elif snapshot and since < end:
            blocked, runnable = self.open_wait(start, end, snapshot.is_runnable)
            blocked_as = max(self.state, records.SLEEPING)
            totals[blocked_as] += blocked
            totals[records.RUNNABLE] += runnable
            if self.sampled or snapshot.has_stack:
                wait = records.WAIT.pack(blocked, runnable, 0)
                sampled = self.sampled or snapshot.sample.time
                events.append(self._event(records.EVENT_WAIT, blocked_as, sampled, wait))
        data = records.TOTALS.pack(*totals)
        return [*events, self._event(records.EVENT_TOTALS, 0, self.opened, data)]

    def open_wait(self, start: int, end: int, is_runnable: bool) -> tuple[int, int]:
        """For how long a thread that is off the CPU has been blocked, and then runnable."""
        since = min(max(self.since, start), end)
        if self.state == records.RUNNABLE or (is_runnable and not self.woken):
            return 0, end - since
        ready = min(max(self.woken or end, since), end)
        return ready - since, end - ready

    def _event(self, kind: int, detail: int, token: int, data: bytes) -> ProbeEvent:
        return ProbeEvent(time.monotonic_ns(), self.pid, self.tid, kind, detail, 0, token, data)


class ThreadStates:
    """Reports each thread's totals and open wait at the end of a window, while BPF runs on."""

    def __init__(
        self,
        read_thread_times: Callable[[], list[BpfThreadTimes]],
        sampler: BlockedThreadSampler,
        kernel: KallsymsCache,
    ) -> None:
        self._read_thread_times = read_thread_times
        self._sampler = sampler
        self._kernel = kernel
        # One snapshot is taken per wait. This keeps its time, and whether the thread was runnable.
        self._seen: dict[_WaitKey, tuple[int, bool]] = {}

    def at(self, start: int, end: int) -> list[Sample | ProbeEvent]:
        """Reads the map twice, to detect the threads that ran while their stacks were copied."""
        before = {thread.wait_key(): thread for thread in self._read_thread_times()}
        self._seen = {key: seen for key, seen in self._seen.items() if key in before}
        snapshots = {
            key: self._sampler.snapshot(thread.tid, thread.lacks_stack(end))
            for key, thread in before.items()
            if key not in self._seen
        }
        add_kernel_stacks(snapshots.values(), self._kernel.starts_of)
        now, kind = time.monotonic_ns(), records.EVENT_THREAD_STATE
        events: list[Sample | ProbeEvent] = []
        for thread in self._read_thread_times():
            key = thread.wait_key()
            is_unchanged = key in before and before[key].totals == thread.totals
            if is_unchanged and (snapshot := snapshots.get(key)):
                events += [] if thread.sampled else [snapshot.sample]
                if snapshot.has_stack or thread.sampled:
                    self._seen[key] = (thread.sampled or snapshot.sample.time, snapshot.is_runnable)
            sampled, open_wait = 0, (0, 0)
            if is_unchanged and key in self._seen:
                sampled, is_runnable = self._seen[key]
                open_wait = thread.open_wait(start, end, is_runnable)
            data = thread.totals + records.OPEN_WAIT.pack(thread.since, *open_wait)
            ids, state = (thread.pid, thread.tid), max(thread.state, records.SLEEPING)
            events.append(ProbeEvent(now, *ids, kind, state, sampled, thread.opened, data))
        return events
