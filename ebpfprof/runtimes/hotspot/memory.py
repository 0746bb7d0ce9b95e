"""Reads a JVM's memory, and decides for which samples the result is valid.

The JVM frees code and classes and reuses their addresses, and memory is read later than the sample
was taken. So each cached object is valid for a span of time:

       the JVM frees something      we read it     we last found it unchanged
    ----------------|--------------------|--------------------|------------> time
        unknown  valid_since                             valid_until   check again

An object keeps a fingerprint, which is read again only after the JVM has done something that may
free it. Until then, a frame costs no read.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import SPAN
from ebpfprof.native import i64, read_i32_le, read_i64_le
from ebpfprof.runtimes.context import RuntimeContext

PAGE_BYTES: Final = 4096
_MAX_TEXT_BYTES: Final = 128
_ADDRESS_MASK: Final = (1 << 60) - 1


# A signal can change and then change back, so fingerprints are also checked at this interval.
_RECHECK_AFTER_NS: Final = 5_000_000_000


def unsigned(data: bytes, offset: int, size: int) -> int:
    """Bytes past the end count as zeros, so a failed read gives null pointers."""
    if 0 <= offset <= len(data) - 8:
        word = read_i64_le(data, offset)
        if size < 8:
            return int(word & (i64(1) << 8 * size) - 1)
        if word >= 0:
            return int(word)
    return int.from_bytes(data[offset : offset + size], "little")


def signed(data: bytes, offset: int, size: int) -> int:
    if size == 4 and 0 <= offset <= len(data) - 4:
        return int(read_i32_le(data, offset))
    return int.from_bytes(data[offset : offset + size], "little", signed=True)


def _span(address: int, size: int) -> bytes:
    return SPAN.pack(address & _ADDRESS_MASK, size)


class JvmMemory:
    def __init__(self, context: RuntimeContext, pid: int) -> None:
        self.context = context
        self._pid = pid

    def read(self, address: int, size: int) -> bytes:
        return self.context.read(self._pid, address, size)

    def reread(self, spans: bytes) -> bytes:
        return self.context.reread(self._pid, spans)

    def read_some(self, address: int, size: int) -> bytes:
        """For data of unknown size. Stops at the end of the page if the next is unmapped."""
        return self.read(address, size) or self.read(address, min(size, -address % PAGE_BYTES))

    def word(self, address: int) -> int:
        return self.context.read_word(self._pid, address)

    def int32(self, address: int) -> int:
        return signed(self.read(address, 4), 0, 4)

    def text(self, address: int) -> str:
        return self.read_some(address, _MAX_TEXT_BYTES).partition(b"\0")[0].decode("latin-1")


class Fingerprint:
    """The bytes that identify an object, and their addresses."""

    def __init__(self) -> None:
        self._spans = b""
        self._content = b""

    def add(self, address: int, data: bytes) -> None:
        if data:
            self._spans += _span(address, len(data))
            self._content += data

    def has_changed(self, memory: JvmMemory) -> bool:
        if found := memory.reread(self._spans):
            return found != self._content
        # Unreadable memory counts as unchanged: the process has exited, so nothing replaced it.
        position = 0
        for address, size in SPAN.iter_unpack(self._spans):
            if not self._content.startswith(memory.reread(_span(address, size)), position):
                return True
            position += size
        return False


class CachedObject:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self.valid_since = 0  # earlier, something else may have been at its address
        self.valid_until = 0
        self.epoch = -1  # in which its fingerprint was last checked
        self.recheck_at = 0
        self.is_freed = False


class CacheValidator:
    """Validates one kind of cached object. A new epoch begins whenever a signal changes.

    The signals are addresses. When the JVM frees such an object, the count at `frees` rises, or a
    count at one of `populations` falls. `hints`, which have sizes, also change for other reasons.
    """

    def __init__(
        self, memory: JvmMemory, frees: int, populations: list[int], hints: list[tuple[int, int]]
    ) -> None:
        self.now = 0  # the time of the current sample
        self._memory = memory
        self._count_spans = b"".join([_span(address, 4) for address in [frees, *populations]])
        self._hint_spans = b"".join([_span(address, size) for address, size in hints])
        self._hint_bytes = sum([size for _, size in hints])
        self._counts = b""
        self._hints = b""
        self._checked_at = 0
        self._freed_by = 0
        self._epoch = 0

    def begin_sample(self, now: int) -> None:
        """Samples come in batches, and one read of the signals serves all earlier samples."""
        self.now = now
        if now > self._checked_at:
            self._checked_at = max(self._memory.context.clock(), now)
            found = self._memory.reread(self._hint_spans + self._count_spans)
            hints = found[: self._hint_bytes]
            if hints != self._hints:
                self._hints = hints
                self._epoch += 1
            self._compare(found[self._hint_bytes :])

    def track(self, cached: CachedObject) -> None:
        """For an object that has just been read, and may be newer than the last check."""
        self._compare(self._memory.reread(self._count_spans))
        cached.valid_since = self._freed_by
        self.mark_valid(cached)

    def mark_valid(self, cached: CachedObject) -> None:
        """An object freed after the sample may look unchanged, so it is checked again next time."""
        cached.epoch = self._epoch if self.now >= self._freed_by else -1
        cached.valid_until = self._checked_at
        cached.recheck_at = self._checked_at + _RECHECK_AFTER_NS

    def is_valid(self, cached: CachedObject) -> bool:
        """Whether the object still existed at the time of the sample."""
        if self.now <= cached.valid_until:
            return True
        if cached.is_freed:
            return False
        if cached.epoch == self._epoch and self.now < cached.recheck_at:
            cached.valid_until = self._checked_at
            return True
        if cached.fingerprint.has_changed(self._memory):
            cached.is_freed = True
            if cached.valid_until > self._freed_by:  # the counts have missed this free
                self._record_free()
            return False
        self.mark_valid(cached)
        return True

    def _compare(self, counts: bytes) -> None:
        before = self._counts
        self._counts = counts or before
        if counts and before and _shows_a_free(counts, before):
            self._record_free()

    def _record_free(self) -> None:
        self._freed_by = max(self._memory.context.clock(), self.now + 1)
        self._epoch += 1
        self._memory.context.report_change()  # reading sooner loses fewer names to the next free


def _shows_a_free(counts: bytes, before: bytes) -> bool:
    for at in range(4, len(counts), 4):
        if signed(counts, at, 4) < signed(before, at, 4):
            return True
    return signed(counts, 0, 4) > signed(before, 0, 4)
