"""Readers for BPF and perf ring buffers. They use shared memory, and make no system call.

libbpf's reader would call back through ctypes for each record, and a host with bcc may lack it.
"""

# Compiled with mypyc.

import mmap
import struct
import threading
from collections.abc import Iterator
from typing import Final

from ebpfprof.linux.mapped_bytes import MappedBytes
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

_HEADER_BYTES: Final = 8  # of a BPF record
_SPAN_BYTES: Final = 64 << 10  # how much is checked, and then given back, at once
# Positions are the kernel's unsigned longs, which wrap within days on a 32-bit kernel.
_POSITION_MASK: Final[i64] = (1 << min(8 * struct.calcsize("L"), 63)) - 1

_MAX_PERF_RECORD_BYTES: Final = 8 << 10
_DATA_HEAD: Final = 128  # 64-bit words of struct perf_event_mmap_page
_DATA_TAIL: Final = 129


class BpfRing:
    """Reads a BPF ring buffer in batches, in place.

    The kernel offers the data pages twice in a row, to hide the wrap. They are mapped only once
    here, which halves what the ring adds to our resident memory. A record that wraps is copied.
    """

    def __init__(self, fd: int, size: i64) -> None:
        self.fd = fd
        self._size = size
        self._consumer_page = mmap.mmap(fd, mmap.PAGESIZE)
        self._producer_page = mmap.mmap(
            fd, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=mmap.PAGESIZE
        )
        self._consumer = memoryview(self._consumer_page).cast("L")
        self._producer = memoryview(self._producer_page).cast("L")
        self._mapped = MappedBytes(fd, 2 * mmap.PAGESIZE, size)
        self._ring: bytes = self._mapped.data
        self._ring_start: i64 = self._mapped.start
        self._position: i64 = 0  # of the next record
        self._checked_end: i64 = 0  # the records before it are complete
        self._batch_end: i64 = 0
        # The current record is data[start:end]. It is valid until the next `advance`.
        self.data = b""
        self.start: i64 = 0
        self.end: i64 = 0

    def begin_batch(self) -> None:
        """The batch consists of the records that have been reserved so far."""
        self._batch_end = _read_position(self._producer, 0)
        _memory_barrier()

    def advance(self) -> bool:
        """Moves to the next record. False at the batch's end, or at one that is being written."""
        if self._position == self._checked_end and not self._check_more():
            return False
        length, offset = self._length_at(self._position), self._position + _HEADER_BYTES
        if (offset & self._size - 1) + length <= self._size:
            self.data, self.start = self._ring, self._ring_start + (offset & self._size - 1)
        else:
            self.data = _copy_out(self._ring, self._ring_start, self._size, offset, length)
            self.start = 0
        self.end = self.start + length
        self._position = _after(self._position, length)
        return True

    def has_ended_batch(self) -> bool:
        return self._position == self._batch_end

    def records(self) -> Iterator[bytes]:
        """Begins a batch, and yields a copy of each record."""
        self.begin_batch()
        while self.advance():
            yield self.data[self.start : self.end]

    def close(self) -> None:
        self._consumer.release()
        self._producer.release()
        self._consumer_page.close()
        self._producer_page.close()
        self._mapped.close()

    def _check_more(self) -> bool:
        """Gives back the records that were read, and finds the next that are complete."""
        _memory_barrier()
        end = self._consumer[0] = self._position
        size: i64 = 0
        # The sign bit marks a busy record. Our programs never discard one.
        while end != self._batch_end and size < _SPAN_BYTES:
            if (length := self._length_at(end)) < 0:
                break
            end, size = _after(end, length), size + _HEADER_BYTES + length
        _memory_barrier()  # only now is their content sure to be visible
        self._checked_end = end
        return size > 0

    def _length_at(self, position: i64) -> i64:
        return i64(read_i32_le(self._ring, self._ring_start + (position & self._size - 1)))


def _after(position: i64, length: i64) -> i64:
    return position + (_HEADER_BYTES + length + 7 & ~7) & _POSITION_MASK


class PerfRing:
    """Reads the mapped ring buffer of a perf event. Each record must end with its time."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._words = memoryview(memory).cast("Q")
        self._size: int = len(memory) - mmap.PAGESIZE
        # If the last `take_records` found it nearly full: the time from which it may have dropped.
        self.full_since: int | None = None

    def take_records(self) -> bytes:
        head, tail = _read_position(self._words, _DATA_HEAD), self._words[_DATA_TAIL]
        self.full_since = None
        if head == tail:
            return b""
        _memory_barrier()
        length = (head - tail) % self._size  # on a 32-bit kernel the head wraps at 4 GiB
        records = _copy_out(self._memory, mmap.PAGESIZE, self._size, tail, length)
        _memory_barrier()  # before the kernel may overwrite them
        self._words[_DATA_TAIL] = head
        _memory_barrier()
        # The head is read again, since we may have been preempted while the ring filled.
        written = (_read_position(self._words, _DATA_HEAD) - tail) % (1 << 32)
        if written > self._size - _MAX_PERF_RECORD_BYTES:
            self.full_since = _time_of_last_record(records, self._size - _MAX_PERF_RECORD_BYTES)
        return records

    def close(self) -> None:
        self._words.release()
        self._memory.close()


def _time_of_last_record(records: bytes, limit: i64) -> int:
    """Of the perf records that end by the offset `limit`. 0 if there is none."""
    end: i64 = 0
    while end < len(records) and end + i64(read_u16_le(records, end + 6)) <= limit:
        end += i64(read_u16_le(records, end + 6))
    return int(read_i64_le(records, end - 8)) if end else 0


def _memory_barrier() -> None:
    """Python has no fence, but releasing a lock and taking it again acts as one."""
    lock = threading.Lock()
    with lock:
        pass
    lock.acquire()


def _read_position(words: memoryview, index: int) -> int:
    """Reads until two values agree: Python uses memcpy, which may copy a byte at a time."""
    while (position := words[index]) != words[index]:
        pass
    return position


def _copy_out(memory: bytes | mmap.mmap, base: i64, size: i64, position: i64, length: i64) -> bytes:
    """Copies from a ring that starts at `base` and has `size` bytes, a power of two."""
    start = position & size - 1
    if start + length <= size:
        return memory[base + start : base + start + length]
    return memory[base + start : base + size] + memory[base : base + start + length - size]
