"""Decodes perf's records of mappings, forks, execs and exits, and of what the kernel loads."""

# Compiled with mypyc.

import os
from operator import itemgetter
from struct import Struct
from typing import Final

from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.kernel_symbols import KernelCode
from ebpfprof.events import Executed, Exited, Forked, ProcessEvent
from ebpfprof.linux.procfs import make_mapped
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

_LOST: Final = 2
_COMM: Final = 3
_EXIT: Final = 4
_THROTTLE: Final = 5
_FORK: Final = 7
_MMAP2: Final = 10
_KSYMBOL: Final = 17
_COMM_IS_EXEC: Final = 1 << 13
_KSYMBOL_IS_GONE: Final = 1

_TASK_RECORD: Final = Struct("<12xii")  # parent, tid
# Each of these is followed by a name.
_MMAP2_RECORD: Final = Struct(
    "<16xQQQIIQQ8x"
)  # start, size, offset, major, minor, inode, generation
_KSYMBOL_RECORD: Final = Struct("<8xQI2xH")  # start, size, flags


class SidebandDecoder:
    """The kernel reports on every process. All but the targets' records are skipped unread."""

    def __init__(
        self,
        targets: pid_filter.PidFilter,
        kernel_code: KernelCode | None,
        has_all_forks: bool = False,
    ) -> None:
        """With `has_all_forks`, it also tells of targets' children that are not followed."""
        self._fork_marks: int = -1 if has_all_forks else pid_filter.CHILDREN
        self.lost = 0
        self.throttled = 0
        self._targets = targets
        self._kernel_code = kernel_code
        self._inside_exec: set[int] = set()  # pids that have yet to map their new program

    def decode(self, records: bytes) -> list[ProcessEvent]:
        """In time order."""
        events: list[ProcessEvent] = []
        # BPF may mark a process meanwhile, and some of its records would pass for all.
        skipped: set[int] = set()
        position: i64 = 0
        while position < len(records):
            kind, size = read_i32_le(records, position), i64(read_u16_le(records, position + 6))
            if kind not in (_MMAP2, _COMM, _FORK, _EXIT):
                self._note(records[position : position + size])
            elif (pid := int(read_i32_le(records, position + 8))) not in skipped:
                if not self._concerns_target(records, position):
                    skipped.add(pid)
                elif (event := _decode(records[position : position + size])) is not None:
                    events.append(event)
            position += size
        events.sort(key=itemgetter(0))
        return [each for each in events if not self._is_false_exit(each)]

    def _is_false_exit(self, event: ProcessEvent) -> bool:
        """An exec that gains privileges is reported as an exit too, before its first mapping."""
        if isinstance(event, Executed):
            self._inside_exec.add(event.pid)
        elif event.pid in self._inside_exec:
            self._inside_exec.remove(event.pid)
            return isinstance(event, Exited)
        return False

    def _note(self, record: bytes) -> None:
        kind = read_i32_le(record, 0)
        if kind == _LOST:
            self.lost += read_i64_le(record, 16)
        elif kind == _THROTTLE:
            self.throttled += 1
        elif kind == _KSYMBOL and self._kernel_code:
            start, size, flags = _KSYMBOL_RECORD.unpack_from(record)
            name, time = _name_behind(_KSYMBOL_RECORD, record), read_i64_le(record, len(record) - 8)
            self._kernel_code.add(start, size, name, time, flags & _KSYMBOL_IS_GONE != 0)

    def _concerns_target(self, records: bytes, position: i64) -> bool:
        if self._targets.of(read_i32_le(records, position + 8)):
            return True
        # The record of a fork is written before BPF has marked the child.
        return (
            read_i32_le(records, position) == _FORK
            and self._targets.of(read_i32_le(records, position + 12)) & self._fork_marks != 0
        )


def events_of(records: bytes, pid: int) -> list[ProcessEvent]:
    """Of one process, be it a target or not."""
    events: list[ProcessEvent] = []
    position: i64 = 0
    while position < len(records):
        kind, size = read_i32_le(records, position), i64(read_u16_le(records, position + 6))
        if kind in (_MMAP2, _COMM, _FORK, _EXIT) and int(read_i32_le(records, position + 8)) == pid:
            event = _decode(records[position : position + size])
            if event is not None:
                events.append(event)
        position += size
    return events


def time_at(records: bytes, offset: i64) -> int:
    """That of the last record that ends by this offset, or 0."""
    end: i64 = 0
    while end < len(records) and end + i64(read_u16_le(records, end + 6)) <= offset:
        end += i64(read_u16_le(records, end + 6))
    return int(read_i64_le(records, end - 8)) if end else 0


def _decode(record: bytes) -> ProcessEvent | None:
    kind, pid = read_i32_le(record, 0), int(read_i32_le(record, 8))
    time = int(read_i64_le(record, len(record) - 8))
    if kind == _MMAP2:
        start, size, offset, major, minor, inode, generation = _MMAP2_RECORD.unpack_from(record)
        span, file = (start, start + size, offset), (os.makedev(major, minor), inode, generation)
        return make_mapped(time, pid, span, file, _name_behind(_MMAP2_RECORD, record))
    if kind == _COMM:
        return Executed(time, pid) if read_u16_le(record, 4) & _COMM_IS_EXEC else None
    parent, tid = _TASK_RECORD.unpack_from(record)
    return Forked(time, pid, tid, parent) if kind == _FORK else Exited(time, pid, tid)


def _name_behind(fields: Struct, record: bytes) -> bytes:
    return record[fields.size :].partition(b"\0")[0]

SideBand = SidebandDecoder  # FORWARD  # noqa  # fmt: skip
