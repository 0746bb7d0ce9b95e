"""perf's sideband records: mappings, forks, execs and exits, and the BPF programs that load."""

# Compiled with mypyc.

import os
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from struct import Struct, pack
from time import monotonic_ns
from typing import Final

from ebpfprof.capture.bpf.pid_filter import CHILDREN, NEEDED, PidFilter
from ebpfprof.capture.kernel_symbols import KernelCode
from ebpfprof.events import Executed, Exited, Forked, ProcessEvent
from ebpfprof.linux.procfs import is_reaped, make_mapped
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

# Record types, PERF_RECORD_*.
_LOST: Final = 2
_COMM: Final = 3
_EXIT: Final = 4
_THROTTLE: Final = 5
_FORK: Final = 7
_MMAP2: Final = 10
_KSYMBOL: Final = 17

# Offsets in a record.
_MISC: Final = 4
_SIZE: Final = 6
_PID: Final = 8
_PARENT: Final = 12
_LOST_COUNT: Final = 16

_MISC_COMM_EXEC: Final = 1 << 13
_KSYMBOL_UNREGISTER: Final = 1

_TASK_RECORD: Final = Struct("<12xii")  # parent, tid
# A name follows each of these.
_MMAP2_RECORD: Final = Struct("<16xQQQIIQQ8x")  # start, size, offset, major, minor, ino, generation
_KSYMBOL_RECORD: Final = Struct("<8xQI2xH")  # start, size, flags

_MAX_HISTORY_BYTES: Final = 2 << 20
_NEVER: Final = 1 << 62

Gap = tuple[int, int]  # the times between which records may be missing


class SidebandDecoder:
    """The kernel reports on every process. Only the targets' records are decoded."""

    def __init__(
        self, targets: PidFilter, kernel_code: KernelCode | None, has_all_forks: bool = False
    ) -> None:
        """With `has_all_forks`, it also decodes the forks of children that are not followed."""
        self.lost = 0
        self.throttled = 0
        self.kernel_code = kernel_code
        self.skips_unsampled = False  # whether to leave out processes that end without a sample
        self.has_skipped_target = False  # in the last call of `decode`
        self._targets = targets
        self._parent_marks: int = -1 if has_all_forks else CHILDREN
        self._inside_exec: set[int] = set()  # pids that have not mapped their new program yet

    def decode(self, records: bytes, complete_until: i64 = 0) -> list[ProcessEvent]:
        """Returns the events in time order. No record before `complete_until` is still to come."""
        events: list[ProcessEvent] = []
        # BPF may mark a process meanwhile. A part of its records would then be taken for all.
        skipped = self._unsampled(records, complete_until) if self.skips_unsampled else set()
        self.has_skipped_target = bool(skipped)
        at: i64 = 0
        while at < len(records):
            size = i64(read_u16_le(records, at + _SIZE))
            if not _is_about_a_process(records, at):
                self._read_other(records[at : at + size])
            elif (pid := int(read_i32_le(records, at + _PID))) not in skipped or (
                # A child's own records, from another CPU, can come before that of its fork.
                self._parent_marks != CHILDREN and read_i32_le(records, at) == _FORK
            ):
                if not self._is_about_a_target(records, at):
                    skipped.add(pid)
                elif (event := _decode(records[at : at + size])) is not None:
                    events.append(event)
            at += size
        events.sort(key=itemgetter(0))
        return [each for each in events if not self._is_false_exit(each)]

    def _unsampled(self, records: bytes, complete_until: i64) -> set[int]:
        """The targets whose whole life is in the records, and that no sample will ever need."""
        parents: dict[int, int] = {}
        forked_at: dict[int, int] = {}
        exited_at: dict[int, int] = {}
        needed: list[int] = []
        at: i64 = 0
        while at < len(records):
            kind, size = read_i32_le(records, at), i64(read_u16_le(records, at + _SIZE))
            if kind in (_FORK, _EXIT):
                pid = int(read_i32_le(records, at + _PID))
                times = forked_at if kind == _FORK else exited_at
                if pid in times:  # it has threads, or the pid was reused
                    needed += [pid, parents.get(pid, 0), int(read_i32_le(records, at + _PARENT))]
                times[pid] = int(read_i64_le(records, at + size - 8))
                if kind == _FORK:
                    parents[pid] = int(read_i32_le(records, at + _PARENT))
            at += size
        found: set[int] = set()
        for pid, parent in parents.items():
            has_ended = parent != pid and forked_at[pid] < exited_at.get(pid, 0) < complete_until
            if has_ended and self._is_gone_unsampled(pid):
                found.add(pid)
            else:
                needed.append(parent)
        while needed:  # a child inherits its mappings from its ancestors
            if (pid := needed.pop()) in found:
                found.remove(pid)
                needed.append(parents[pid])
        return found

    def _is_gone_unsampled(self, pid: int) -> bool:
        """The exit path can still be sampled after the exit record, so the order matters."""
        return self._targets.of(pid) != 0 and is_reaped(pid) and not self._targets.of(pid) & NEEDED

    def _is_false_exit(self, event: ProcessEvent) -> bool:
        """An exec that gains privileges is also reported as an exit, before its first mapping."""
        if isinstance(event, Executed):
            self._inside_exec.add(event.pid)
        elif event.pid in self._inside_exec:
            self._inside_exec.remove(event.pid)
            return isinstance(event, Exited)
        return False

    def _is_about_a_target(self, records: bytes, at: i64) -> bool:
        if self._targets.of(read_i32_le(records, at + _PID)):
            return True
        # The record of a fork is written before BPF has marked the child.
        return (
            read_i32_le(records, at) == _FORK
            and self._targets.of(read_i32_le(records, at + _PARENT)) & self._parent_marks != 0
        )

    def _read_other(self, record: bytes) -> None:
        kind = read_i32_le(record, 0)
        if kind == _LOST:
            self.lost += read_i64_le(record, _LOST_COUNT)
        elif kind == _THROTTLE:
            self.throttled += 1
        elif kind == _KSYMBOL and self.kernel_code:
            start, size, flags = _KSYMBOL_RECORD.unpack_from(record)
            name, is_unloaded = (
                _name_after(_KSYMBOL_RECORD, record),
                flags & _KSYMBOL_UNREGISTER != 0,
            )
            self.kernel_code.add_bpf_program(start, size, name, _time_of(record), is_unloaded)


class SidebandGaps:
    """The spans of time in which records were lost, so any process may have mapped anything."""

    def __init__(self) -> None:
        self.next_start: i64 = _NEVER  # of the first gap that the samples have not passed
        self.passed_end: i64 = 0  # of the last gap that they have passed
        self.latest_end: i64 = 0  # of all gaps so far
        self._ahead: deque[Gap] = deque()

    def add(self, start: int, end: int) -> None:
        """Gaps are added in the order of their ends."""
        while self._ahead and start <= self._ahead[-1][1]:
            start = min(start, self._ahead.pop()[0])
        self._ahead.append((start, end))
        self.next_start, self.latest_end = self._ahead[0][0], end

    def advance_to(self, time: i64) -> bool:
        """Passes the gaps that end by a sample's time. Returns whether that lies in a gap."""
        if time < self.next_start:
            return False
        while self._ahead and self._ahead[0][1] <= time:
            self.passed_end = self._ahead.popleft()[1]
        self.next_start = self._ahead[0][0] if self._ahead else _NEVER
        return time >= self.next_start


class SidebandHistory:
    """The latest records of all processes, undecoded. They serve those that become targets."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0

    def add(self, records: bytes) -> None:
        self._chunks.append(records)
        self._size += len(records)

    def trim(self) -> None:
        """Call it only between batches: the samples of a batch may need all of its records."""
        while self._size > _MAX_HISTORY_BYTES:
            self._size -= len(self._chunks.popleft())

    def events_of(self, pid: int) -> list[ProcessEvent]:
        """Returns the events in time order."""
        events: list[ProcessEvent] = []
        packed_pid = pack("<i", pid)
        for records in self._chunks:
            at: i64 = 0 if packed_pid in records else len(records)
            while at < len(records):
                size = i64(read_u16_le(records, at + _SIZE))
                if _is_about_a_process(records, at) and int(read_i32_le(records, at + _PID)) == pid:
                    event = _decode(records[at : at + size])
                    if event is not None:
                        events.append(event)
                at += size
        return sorted(events, key=itemgetter(0))


class SidebandQueue:
    """The process events that have been read, and not yet passed on."""

    def __init__(
        self,
        take_records: Callable[[], tuple[bytes, list[Gap]]],
        decoder: SidebandDecoder,
        keeps_history: bool,
    ) -> None:
        self.decoder = decoder
        self.incoming: list[ProcessEvent] = []  # for the next batch, in any order
        self.pending: deque[ProcessEvent] = deque()  # of the current batch, in time order
        self.gaps = SidebandGaps()
        self.history = SidebandHistory()
        self.has_activity = False  # set by each event and gap, and cleared by the caller
        self._take_records = take_records
        self._keeps_history = keeps_history

    def read(self) -> None:
        """Adds what is in the rings to `incoming`."""
        now = monotonic_ns()
        records, gaps = self._take_records()
        self.incoming += self.decoder.decode(records, 0 if gaps else now)
        if self.decoder.kernel_code:
            self.decoder.kernel_code.update(has_lost_records=bool(gaps))
        self.has_activity |= bool(gaps or self.incoming) or self.decoder.has_skipped_target
        for start, end in gaps:
            self.gaps.add(start, end)
        if self._keeps_history and records:
            self.history.add(records)

    def merge_incoming(self) -> None:
        if self.incoming:
            self.pending = deque(sorted([*self.pending, *self.incoming], key=itemgetter(0)))
            self.incoming.clear()

    def upcoming(self, pid: int) -> list[ProcessEvent]:
        """All events of a process up to now that have not been passed on."""
        self.read()
        return [event for event in (*self.pending, *self.incoming) if event.pid == pid]


def _is_about_a_process(records: bytes, at: i64) -> bool:
    kind = read_i32_le(records, at)
    return kind in (_MMAP2, _COMM, _FORK, _EXIT)


def _decode(record: bytes) -> ProcessEvent | None:
    kind, pid, time = read_i32_le(record, 0), int(read_i32_le(record, _PID)), _time_of(record)
    if kind == _MMAP2:
        start, size, offset, major, minor, inode, generation = _MMAP2_RECORD.unpack_from(record)
        span, file = (start, start + size, offset), (os.makedev(major, minor), inode, generation)
        return make_mapped(time, pid, span, file, _name_after(_MMAP2_RECORD, record))
    if kind == _COMM:
        return Executed(time, pid) if read_u16_le(record, _MISC) & _MISC_COMM_EXEC else None
    parent, tid = _TASK_RECORD.unpack_from(record)
    return Forked(time, pid, tid, parent) if kind == _FORK else Exited(time, pid, tid)


def _time_of(record: bytes) -> int:
    return int(read_i64_le(record, len(record) - 8))


def _name_after(fields: Struct, record: bytes) -> bytes:
    return record[fields.size :].partition(b"\0")[0]
