"""Perf's records of mappings, forks, execs and exits, from one ring per CPU."""

import mmap
import os
from struct import Struct
from typing import Final

from ebpfprof.capture import marks, perf
from ebpfprof.capture.procfs import make_mapped
from ebpfprof.capture.ring import order_reads, wrapped_slice
from ebpfprof.events import Executed, Exited, Forked, ProcessEvent
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

_DUMMY_EVENT: Final = 9
_RING_BYTES: Final = 512 << 10  # what perf_event_mlock_kb grants by default
_MIN_RING_BYTES: Final = 64 << 10
_HEAD_WORD: Final = 128  # of struct perf_event_mmap_page
_TAIL_WORD: Final = 129

_LOST: Final = 2
_COMM: Final = 3
_EXIT: Final = 4
_THROTTLE: Final = 5
_FORK: Final = 7
_MMAP2: Final = 10
_COMM_IS_EXEC: Final = 1 << 13

_TASK_RECORD: Final = Struct("<12xii")  # parent, tid
_MMAP2_RECORD: Final = Struct("<16xQQQ8xQ16x")  # start, size, offset, inode; then the path


class _CpuRing:
    def __init__(self, cpu: int, size: int) -> None:
        flag = perf.Flag
        wanted = flag.MMAP | flag.MMAP2 | flag.COMM | flag.COMM_EXEC | flag.TASK | flag.WATERMARK
        self.fd = perf.open_event(perf.SOFTWARE, _DUMMY_EVENT, cpu, wanted, wakeup_bytes=size // 4)
        try:
            self._memory = mmap.mmap(self.fd, mmap.PAGESIZE + size)
        except OSError:
            os.close(self.fd)
            raise
        self._size = size
        self._words = memoryview(self._memory).cast("Q")

    def take(self) -> bytes:
        head, tail = self._words[_HEAD_WORD], self._words[_TAIL_WORD]
        if head == tail:
            return b""
        order_reads()
        records = wrapped_slice(self._memory, mmap.PAGESIZE, self._size, tail, head - tail)
        self._words[_TAIL_WORD] = head
        return records

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        os.close(self.fd)


def _open_ring(cpu: int) -> _CpuRing:
    try:
        return _CpuRing(cpu, _RING_BYTES)
    except PermissionError:  # another profiler may have used up the locked memory
        return _CpuRing(cpu, _MIN_RING_BYTES)


class SideBand:
    """The kernel reports on every process. All but the targets' records are skipped unread."""

    def __init__(self, targets: marks.Marks) -> None:
        self.lost = 0
        self.throttled = 0
        self._has_gap = False
        self._targets = targets
        self._rings: list[_CpuRing] = []

    def listen_on(self, cpu: int) -> int:
        """Returns a descriptor that polls as readable when the ring is filling up."""
        self._rings.append(_open_ring(cpu))
        return self._rings[-1].fd

    def read(self) -> list[ProcessEvent]:
        """In no particular order."""
        events: list[ProcessEvent] = []
        for ring in self._rings:
            self._decode_all(ring.take(), events)
        return events

    def take_gap(self) -> bool:
        """Whether records were lost since the last call."""
        had_gap, self._has_gap = self._has_gap, False
        return had_gap

    def close(self) -> None:
        while self._rings:
            self._rings.pop().close()

    def _decode_all(self, records: bytes, events: list[ProcessEvent]) -> None:
        position: i64 = 0
        while position < len(records):
            kind, size = read_i32_le(records, position), i64(read_u16_le(records, position + 6))
            if kind == _LOST:
                self.lost += read_i64_le(records, position + 16)
                self._has_gap = True
            elif kind == _THROTTLE:
                self.throttled += 1
            elif kind in (_MMAP2, _COMM, _FORK, _EXIT) and self._concerns_target(records, position):
                event = _decode(records[position : position + size])
                if event is not None:
                    events.append(event)
            position += size

    def _concerns_target(self, records: bytes, position: i64) -> bool:
        if self._targets.of(read_i32_le(records, position + 8)):
            return True
        # The record of a fork is written before BPF has marked the child.
        return (
            read_i32_le(records, position) == _FORK
            and self._targets.of(read_i32_le(records, position + 12)) & marks.CHILDREN != 0
        )


def _decode(record: bytes) -> ProcessEvent | None:
    kind, pid = read_i32_le(record, 0), int(read_i32_le(record, 8))
    time = int(read_i64_le(record, len(record) - 8))
    if kind == _MMAP2:
        start, size, offset, inode = _MMAP2_RECORD.unpack_from(record)
        path = record[_MMAP2_RECORD.size :].partition(b"\0")[0]
        return make_mapped(time, pid, start, start + size, offset, inode, path)
    if kind == _COMM:
        return Executed(time, pid) if read_u16_le(record, 4) & _COMM_IS_EXEC else None
    parent, tid = _TASK_RECORD.unpack_from(record)
    return Forked(time, pid, tid, parent) if kind == _FORK else Exited(time, pid, tid)
