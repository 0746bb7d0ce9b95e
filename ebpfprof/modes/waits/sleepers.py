"""Samples of blocked threads, taken from outside. The threads notice nothing."""

import mmap
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from struct import pack
from typing import NamedTuple

from ebpfprof.capture.records import SAMPLE_BYTES
from ebpfprof.capture.trigger import TriggerContext
from ebpfprof.events import (
    NO_USER_STACK,
    SECTION_GOROUTINE,
    SECTION_THREAD_POINTER,
    MemoryChunk,
    Sample,
    Section,
)
from ebpfprof.linux import procfs
from ebpfprof.modes.waits import records
from ebpfprof.runtimes.go.blocked_threads import find_go_thread

_BYTES_BELOW_SP = 128  # as in bpf/user_stack.h
_KERNEL_FRAME = re.compile(rb"\] (\S+)\+0x(\w+)/")


class Look(NamedTuple):
    sample: Sample
    has_stack: bool  # or else it only says whose time it is
    is_runnable: bool
    kernel_frames: list[tuple[bytes, bytes]]  # names and offsets: /proc hides the addresses


class Sleepers:
    def __init__(
        self, inspect: Callable[[int], bool], findings: mmap.mmap, context: TriggerContext
    ) -> None:
        self.stacks_read = 0
        self._inspect = inspect
        self._findings = findings
        self._decoder = context.ordered_events.decoder
        self._stack_limit = context.options.stack_limit

    def look_at(self, tid: int, with_stack: bool) -> Look | None:
        """None if the thread is gone."""
        if not self._inspect(tid):
            return None
        record = self._findings[records.SLEEPER.size :][:SAMPLE_BYTES]
        sample = self._decoder.decode(record, 0, SAMPLE_BYTES)
        is_runnable = procfs.is_runnable(tid)
        if not with_stack:
            sample.machine = NO_USER_STACK
            return Look(sample, False, is_runnable, [])
        self.stacks_read += 1
        if sample.machine != NO_USER_STACK:
            self._copy_stack(sample, *records.SLEEPER.unpack_from(self._findings))
        return Look(sample, True, is_runnable, _kernel_frames(tid))

    def _copy_stack(self, sample: Sample, sp: int, thread_top: int) -> None:
        sample.sections = [Section(SECTION_THREAD_POINTER, pack("<Q", thread_top))]
        with suppress(OSError), open(f"/proc/{sample.thread.tid}/mem", "rb", buffering=0) as file:
            read = partial(_read_memory, file.fileno())
            stacks = [(sp, _native_top(sample, thread_top, sp))]
            if go := find_go_thread(read, sample, sp, thread_top):
                sample.sections.append(Section(SECTION_GOROUTINE, go.record()))
                stacks = go.stacks(sp, partial(_native_top, sample, thread_top))
            room = self._stack_limit
            for low, high in stacks:
                start = max(low - _BYTES_BELOW_SP, 0) & ~7
                sample.stack.append(MemoryChunk(start, read(start, min(high - start, room))))
                if high - start > room:
                    sample.cut_at = start + room
                    break
                room -= len(sample.stack[-1].data)
        self._decoder.stack_bytes += sum(len(window.data) for window in sample.stack)


def add_kernel_stacks(
    looks: Iterable[Look], starts_of: Callable[[set[bytes]], dict[bytes, list[int]]]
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
