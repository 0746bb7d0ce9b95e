"""What unwinding reads: the registers of the current frame, and the copied stack."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import MemoryChunk, Sample
from ebpfprof.native import i64, read_i32_le, read_i64_le, vec
from ebpfprof.unwind.outcome import Outcome, UnwindError

ADDRESS_LIMIT: Final = 1 << 60  # keeps sums within a machine word, compiled or not
_CACHE_LINE_BYTES: Final = 64
_PREFETCH_BYTES: Final[i64] = 1536
_NO_CHUNKS: Final[list[MemoryChunk]] = []


class Registers:
    """Registers by DWARF number. Values are signed; no user address has the top bit set."""

    def __init__(self, count: i64) -> None:
        self.count = count
        self.values = vec[i64]([0] * count)
        self.known: i64 = 0  # a bit for each register

    def load(self, captured: bytes) -> None:
        values = self.values
        for register in range(self.count):
            values[register] = read_i64_le(captured, register * 8)
        self.known = -1

    def has(self, register: i64) -> bool:
        return 0 <= register < self.count and self.known >> register & 1 != 0

    def get(self, register: i64) -> i64:
        if not self.has(register):
            raise UnwindError(Outcome.UNKNOWN_REGISTER)
        return self.values[register]

    def set(self, register: i64, value: i64) -> None:
        self.values[register] = value
        self.known |= 1 << register

    def forget(self, register: i64) -> None:
        self.known &= ~(1 << register)


class StackMemory:
    """A sample's copied stack. Reads go upward, so the last chunk used is tried first."""

    def __init__(self, word_size: i64) -> None:
        self.word_size = word_size
        self.initial_sp: i64 = 0
        self.top: i64 = 0  # of the last chunk
        self.operations_left: i64 = 0  # for all the DWARF expressions of one walk
        self._chunks = _NO_CHUNKS
        self._cut_at: i64 = 0
        self._data = b""
        self._to_offset: i64 = 0
        self._first: i64 = 0
        self._last_word: i64 = -1
        self._prefetched: i64 = 0  # only so that the compiler keeps the reads

    def start(self, sample: Sample) -> None:
        self._chunks, self.initial_sp, self._cut_at = sample.stack, sample.initial_sp, sample.cut_at
        self._first, self._last_word = 0, -1
        self.top = sample.stack_top()
        self.operations_left = 1 << 17

    def add(self, chunk: MemoryChunk) -> None:
        """For this walk only. A runtime may know a part of the stack that never changes."""
        self._chunks = [*self._chunks, chunk]

    def prefetch(self, sp: i64) -> None:
        """Reads the innermost cache lines at once. A walk would wait for each in turn."""
        if self.has_word(sp):
            data, start = self._data, sp + self._to_offset
            end = start + min(self._last_word - 8 - sp, _PREFETCH_BYTES)
            total: i64 = 0
            for at in range(start, end, _CACHE_LINE_BYTES):
                total ^= read_i64_le(data, at)
            self._prefetched = total

    def has_word(self, address: i64) -> bool:
        """Whether the copy has the word at this address. Call it before each `word`."""
        return self._first <= address <= self._last_word or self._select_chunk(address)

    def word(self, address: i64) -> i64:
        if self.word_size == 8:
            return read_i64_le(self._data, address + self._to_offset)
        return i64(read_i32_le(self._data, address + self._to_offset)) & 0xFFFFFFFF

    def first_difference(self, words: vec[i64], end: i64) -> i64:
        """Compares pairs of an address and a value, up to position `end`, with the copy.

        The inner loop calls nothing, so that the CPU can wait for many cache misses at once.
        """
        at: i64 = 0
        while at < end and self.has_word(words[at]):
            if self.word(words[at]) != words[at + 1]:
                break
            at += 2
            if self.word_size == 8:
                data, to_offset = self._data, self._to_offset
                first, last = self._first, self._last_word
                while at < end and first <= (address := words[at]) <= last:
                    if read_i64_le(data, address + to_offset) != words[at + 1]:
                        return at
                    at += 2
        return at

    def read(self, address: i64, size: i64) -> bytes:
        chunk = self._chunk_with(address, size)
        if chunk is None:
            raise UnwindError(self.why_missing(address))
        start = chunk.start + address - chunk.address
        return chunk.data[start : start + size]

    def why_missing(self, address: i64) -> Outcome:
        if self._cut_at and address > self._cut_at - self.word_size:
            return Outcome.COPY_LIMIT
        return Outcome.STACK_UNREADABLE

    def _select_chunk(self, address: i64) -> bool:
        chunk = self._chunk_with(address, self.word_size)
        if chunk is None:
            return False
        self._data = chunk.data
        self._to_offset = chunk.start - chunk.address
        self._first = chunk.address
        self._last_word = chunk.address + chunk.size - self.word_size
        return True

    def _chunk_with(self, address: i64, size: i64) -> MemoryChunk | None:
        for chunk in self._chunks:
            if chunk.address <= address <= chunk.address + chunk.size - size:
                return chunk
        return None
