"""Reads a BPF ring buffer through shared memory, with no system call."""

# Compiled with mypyc.

import mmap
import struct
import threading
from typing import Final

from ebpfprof.native import i64, read_i32_le

_HEADER_BYTES: Final = 8
_PIECE_BYTES: Final = 48 << 10
# Positions are the kernel's unsigned longs, which wrap within days on a 32-bit one.
_POSITION_MASK: Final = (1 << min(8 * struct.calcsize("L"), 63)) - 1


def order_reads() -> None:
    """Keeps what follows behind earlier reads, on CPUs that reorder them.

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


class BpfRing:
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
        self._position: i64 = 0
        self._batch_end: i64 = 0
        self.piece = b""  # whole records, taken out of the ring
        # Of the record at hand, in the piece:
        self.start: i64 = 0
        self.end: i64 = 0

    def begin_batch(self) -> None:
        """The batch is what has been reserved by now."""
        self._batch_end = read_position(self._producer, 0)
        order_reads()

    def advance(self) -> bool:
        """False at the batch's end, or at a record that another CPU is still writing."""
        header = self.end + 7 & ~7
        if header == len(self.piece):
            self.piece, self.end, header = self._take_piece(), 0, 0
            if len(self.piece) == 0:
                return False
        self.start = header + _HEADER_BYTES
        self.end = self.start + i64(read_i32_le(self.piece, header))
        return True

    def next_record(self) -> bytes | None:
        return self.piece[self.start : self.end] if self.advance() else None

    def has_ended_batch(self) -> bool:
        return self._position == self._batch_end

    def _take_piece(self) -> bytes:
        """A first copy shows which records are finished; only a later one can be trusted for
        their content. Two copies in one go cost less than a cache miss for each header.
        """
        headers = self._copy(
            min(self._batch_end - self._position & i64(_POSITION_MASK), _PIECE_BYTES)
        )
        size: i64 = 0
        # A busy record has the sign bit. We never discard one.
        while size < len(headers) and (length := i64(read_i32_le(headers, size))) >= 0:
            size += _span(length)
        if not size:
            return b""
        order_reads()
        piece = self._copy(size)
        order_reads()
        self._consumer[0] = self._position = self._position + size & i64(_POSITION_MASK)
        return piece

    def _copy(self, length: i64) -> bytes:
        return wrapped_slice(self._kernels, self._data_start, self._size, self._position, length)

    def close(self) -> None:
        for view in (self._consumer, self._producer):
            view.release()
        self._ours.close()
        self._kernels.close()


def _span(length: i64) -> i64:
    return _HEADER_BYTES + length + 7 & ~7

Ring = BpfRing  # FORWARD  # noqa  # fmt: skip
