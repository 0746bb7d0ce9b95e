"""Reads a BPF ring buffer through shared memory, with no system call."""

import mmap
import struct
import threading
from typing import Final

from ebpfprof.native import i64

_HEADER_BYTES: Final = 8
_BUSY: Final = 1 << 31
# Positions are the kernel's unsigned longs, which wrap within days on a 32-bit one.
_POSITION_MASK: Final = (1 << min(8 * struct.calcsize("L"), 63)) - 1


def order_reads() -> None:
    """Keeps later reads behind earlier ones on CPUs that reorder them.

    Python has no fence, but releasing a lock and then taking it amounts to one.
    """
    lock = threading.Lock()
    with lock:
        pass
    lock.acquire()


def read_position(words: memoryview, index: int) -> int:
    """Python copies the word with memcpy, which on some CPUs may go a byte at a time."""
    while (position := words[index]) != words[index]:
        pass
    return position


def wrapped_slice(memory: mmap.mmap, base: i64, size: i64, position: i64, length: i64) -> bytes:
    """From a ring of `size` bytes, a power of two, that starts at `base`."""
    start = position & size - 1
    if start + length <= size:
        return memory[base + start : base + start + length]
    return memory[base + start : base + size] + memory[base : base + start + length - size]


class Ring:
    """The kernel offers the data twice in a row, to hide the wrap. Mapping it once halves
    what the ring adds to our resident memory.
    """

    def __init__(self, fd: int, size: i64) -> None:
        self.fd = fd
        self._size = size
        self._data_start: i64 = mmap.PAGESIZE
        self._ours = mmap.mmap(fd, mmap.PAGESIZE)
        self._kernels = mmap.mmap(
            fd, mmap.PAGESIZE + size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE
        )
        self._consumer = memoryview(self._ours).cast("L")
        self._producer = memoryview(self._kernels).cast("L")
        self._headers = memoryview(self._kernels).cast("I")
        self._position: i64 = 0
        self._end: i64 = 0

    def begin_batch(self) -> bool:
        """The batch is what has been written by now.

        Returns False if it stops short, at a record that another CPU is still writing.
        """
        reserved: i64 = read_position(self._producer, 0)
        order_reads()
        while self._end != reserved and not (header := self._header_at(self._end)) & _BUSY:
            self._end = _after(self._end, header)
        order_reads()
        return self._end == reserved

    def next_record(self) -> bytes | None:
        """None at the batch's end."""
        if self._position == self._end:
            return None
        length, start = self._header_at(self._position), self._position + _HEADER_BYTES
        record = wrapped_slice(self._kernels, self._data_start, self._size, start, length)
        self._consumer[0] = self._position = _after(self._position, length)
        return record

    def _header_at(self, position: i64) -> i64:
        """The record's length, once it is no longer busy: we never discard one."""
        return self._headers[self._data_start + (position & self._size - 1) >> 2]

    def close(self) -> None:
        for view in (self._consumer, self._producer, self._headers):
            view.release()
        self._ours.close()
        self._kernels.close()


def _after(position: i64, length: i64) -> i64:
    return position + _HEADER_BYTES + length + 7 & ~7 & i64(_POSITION_MASK)
