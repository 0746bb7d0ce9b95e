"""Reads a BPF ring buffer through shared memory, with no system call."""

import mmap
from typing import Final

from ebpfprof.native import i64

_HEADER_BYTES: Final = 8
_BUSY: Final = 1 << 31
_LENGTH_MASK: Final = (1 << 30) - 1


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
        self._size = size
        self._data_start: i64 = mmap.PAGESIZE
        self._ours = mmap.mmap(fd, mmap.PAGESIZE)
        self._kernels = mmap.mmap(
            fd, mmap.PAGESIZE + size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE
        )
        # Typed views read and write a position in one access.
        self._consumer = memoryview(self._ours).cast("L")
        self._producer = memoryview(self._kernels).cast("L")
        self._headers = memoryview(self._kernels).cast("I")
        self._position: i64 = 0
        self._end: i64 = 0

    def begin_batch(self) -> None:
        """The batch is what has been written by now."""
        self._end = self._producer[0]

    def batch_is_done(self) -> bool:
        return self._position == self._end

    def next_record(self) -> bytes | None:
        """None at the batch's end, or at a record that another CPU is still writing."""
        if self.batch_is_done():
            return None
        header: i64 = self._headers[self._data_start + (self._position & self._size - 1) >> 2]
        if header & _BUSY:
            return None
        length = header & _LENGTH_MASK
        start = self._position + _HEADER_BYTES
        record = wrapped_slice(self._kernels, self._data_start, self._size, start, length)
        self._position = start + length + 7 & ~7
        self._consumer[0] = self._position
        return record

    def close(self) -> None:
        for view in (self._consumer, self._producer, self._headers):
            view.release()
        self._ours.close()
        self._kernels.close()
