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

from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import SPAN
from ebpfprof.native import BytesWriter, i64, read_i32_le, read_i64_le, write_i64_le
from ebpfprof.runtimes.context import RuntimeContext, is_readable

PAGE_BYTES: Final = 4096
_MAX_TEXT_BYTES: Final = 128
_ADDRESS_MASK: Final = (1 << 60) - 1

# A signal can change and then change back, so fingerprints are also checked at this interval.
_RECHECK_AFTER_NS: Final = 5_000_000_000
_RECHECK_CONFIRMED_AFTER_NS: Final = 30_000_000_000

Range = tuple[int, int]  # an address and a size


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
    if size == 8 and 0 <= offset <= len(data) - 8:
        return int(read_i64_le(data, offset))
    return int.from_bytes(data[offset : offset + size], "little", signed=True)


def _spans_of(ranges: list[Range]) -> bytes:
    spans = BytesWriter()
    for address, size in ranges:
        _write_span(spans, address, size)
    return spans.getvalue()


def _write_span(spans: BytesWriter, address: int, size: int) -> None:
    write_i64_le(spans, address & _ADDRESS_MASK)
    write_i64_le(spans, size)


class JvmMemory:
    def __init__(self, context: RuntimeContext, pid: int) -> None:
        self.context = context
        self.read_count = 0
        self._pid = pid

    def read(self, address: int, size: int) -> bytes:
        self.read_count += 1
        return self.context.read(self._pid, address, size)

    def read_each(self, ranges: list[Range]) -> list[bytes]:
        """Like `read` for each range in turn, but with one system call if all can be read."""
        spans = BytesWriter()
        for address, size in ranges:
            if is_readable(address, size):
                _write_span(spans, address, size)
        data = self.reread(spans.getvalue())
        if not data:
            return [self.read(address, size) for address, size in ranges]
        self.read_count += 1
        self.context.report_read()
        parts, end = [], 0
        for address, size in ranges:
            start, end = end, end + size if is_readable(address, size) else end
            parts.append(data[start:end])
        return parts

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


@mypyc_attr(acyclic=True)
class Fingerprint:
    """The bytes that identify an object, and their addresses."""

    def __init__(self) -> None:
        self._spans = b""
        self._content = b""

    def add(self, address: int, data: bytes) -> None:
        if data:
            spans = BytesWriter()
            spans.write(self._spans)
            _write_span(spans, address, len(data))
            self._spans = spans.getvalue()
            self._content += data

    def has_changed(self, memory: JvmMemory) -> bool:
        if found := memory.reread(self._spans):
            return found != self._content
        # Unreadable memory counts as unchanged: the process has exited, so nothing replaced it.
        position = 0
        for address, size in SPAN.iter_unpack(self._spans):
            if not self._content.startswith(memory.reread(_spans_of([(address, size)])), position):
                return True
            position += size
        return False


class CachedObject:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self.valid_since = 0  # earlier, something else may have been at its address
        self.valid_until = 0
        self.epoch = -1  # in which its fingerprint was last checked
        self.checked_at = 0  # when that was
        self.is_freed = False


class CacheValidator:
    """Validates one kind of cached object. A new epoch begins whenever a signal changes.

    The signals are addresses. When the JVM frees such an object, the count at `frees` rises, or a
    count at one of `populations` falls. `hints`, which have sizes, also change for other reasons.
    `may_show_free` takes their earlier and later bytes, and can rule a free out.
    """

    def __init__(
        self,
        memory: JvmMemory,
        frees: int,
        populations: list[int],
        hints: list[Range],
        may_show_free: Callable[[bytes, bytes], bool] | None = None,
    ) -> None:
        self.now = 0  # the time of the current sample
        self._memory = memory
        self._count_ranges = [(address, 4) for address in [frees, *populations]]
        self._count_spans = _spans_of(self._count_ranges)
        self._signal_spans = _spans_of(hints) + self._count_spans
        self._hint_bytes = sum([size for _, size in hints])
        self._counts = b""
        self._hints = b""
        self._may_show_free = may_show_free
        self._checked_at = 0
        self._freed_by = 0
        self._epoch = 0
        self._counted_after = -1  # how many reads there had been when `read_last` read the counts

    def begin_sample(self, now: int) -> int:
        """Returns when the signals were last read. One read serves a batch of earlier samples."""
        self.now = now
        if now > self._checked_at:
            self._checked_at = max(self._memory.context.clock(), now)
            found = self._memory.reread(self._signal_spans)
            before, self._hints = self._hints, found[: self._hint_bytes]
            if self._hints != before and (
                self._may_show_free is None or self._may_show_free(before, self._hints)
            ):
                self._epoch += 1
            self._compare(found[self._hint_bytes :])
        return self._checked_at

    def read_last(self, ranges: list[Range]) -> list[bytes]:
        """The last reads of a new object. The counts follow, which saves `track` a system call."""
        parts = self._memory.read_each(ranges + self._count_ranges)
        counts = b"".join(parts[len(ranges) :])
        if len(counts) == 4 * len(self._count_ranges):
            self._compare(counts)
            self._counted_after = self._memory.read_count
        return parts[: len(ranges)]

    def track(self, cached: CachedObject) -> None:
        """For an object that has just been read, and may be newer than the last check."""
        if self._counted_after != self._memory.read_count:
            self._compare(self._memory.reread(self._count_spans))
        cached.valid_since = self._freed_by
        self.mark_valid(cached)

    def mark_valid(self, cached: CachedObject) -> None:
        """An object freed after the sample may look unchanged, so it is checked again next time."""
        cached.epoch = self._epoch if self.now >= self._freed_by else -1
        cached.valid_until = cached.checked_at = self._checked_at

    def is_valid(self, cached: CachedObject, is_confirmed: bool = False) -> bool:
        """Whether the object still existed at the time of the sample.

        If the sample itself confirms the object, as an exact return address does, a free that the
        signals have missed is unlikely, and the fingerprint is read less often.
        """
        if cached.is_freed:
            return self.now <= cached.valid_until
        interval = _RECHECK_CONFIRMED_AFTER_NS if is_confirmed else _RECHECK_AFTER_NS
        if self.now < cached.checked_at + interval:
            if self.now <= cached.valid_until:
                return True
            if cached.epoch == self._epoch:
                cached.valid_until = self._checked_at
                return True
        if cached.fingerprint.has_changed(self._memory):
            if cached.valid_until > self._freed_by:  # the counts have missed this free
                self._record_free()
            cached.is_freed, cached.valid_until = True, min(cached.valid_until, self.now - 1)
            return False
        self.mark_valid(cached)
        return True

    def _compare(self, counts: bytes) -> None:
        before = self._counts
        self._counts = counts or before
        if counts and before and counts != before and _shows_a_free(counts, before):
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
