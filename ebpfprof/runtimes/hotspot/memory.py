"""One JVM's memory."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import SPAN
from ebpfprof.native import i64, read_i32_le, read_i64_le
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.hotspot.memory import Memory, signed, span

PAGE_BYTES: Final = 4096
_MAX_TEXT_BYTES: Final = 128
_ADDRESS_MASK: Final = (1 << 60) - 1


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


def span(address: int, size: int) -> bytes:
    return SPAN.pack(address & _ADDRESS_MASK, size)


class Memory:
    def __init__(self, host: RuntimeContext, pid: int) -> None:
        self.host = host
        self._pid = pid

    def read(self, address: int, size: int) -> bytes:
        return self.host.read(self._pid, address, size)

    def reread(self, spans: bytes) -> bytes:
        return self.host.reread(self._pid, spans)

    def read_some(self, address: int, size: int) -> bytes:
        """For what has no known size: less, if the next page is not there."""
        return self.read(address, size) or self.read(address, min(size, -address % PAGE_BYTES))

    def word(self, address: int) -> int:
        return self.host.read_word(self._pid, address)

    def text(self, address: int) -> str:
        return self.read_some(address, _MAX_TEXT_BYTES).partition(b"\0")[0].decode("latin-1")


# MERGED: The VM frees code and classes and reuses their addresses. This tells what can be trusted when.
#
# Memory is read later than the sample was taken, so all that we learn holds for a span of time:
#
#         the VM frees something       we read it     we last found it unchanged
#     ----------------|--------------------|--------------------|------------> time
#         unknown   since                  .                  until    ask again
#
# It keeps the bytes that identify it, and they are read again only once the VM has done something
# that may free it. Until then a frame costs no read at all.


FORGOTTEN_AFTER_NS: Final = 60_000_000_000

# What is watched may change and change back, so nothing is trusted for longer.
_LEASE_NS: Final = 5_000_000_000


class Evidence:
    """Runs of bytes, and where they were found."""

    def __init__(self) -> None:
        self._spans = b""
        self._content = b""

    def add(self, address: int, data: bytes) -> None:
        if data:
            self._spans += span(address, len(data))
            self._content += data

    def has_changed(self, memory: Memory) -> bool:
        if found := memory.reread(self._spans):
            return found != self._content
        # What cannot be read has ended with its process, and nothing has taken its place.
        position = 0
        for address, size in SPAN.iter_unpack(self._spans):
            if not self._content.startswith(memory.reread(span(address, size)), position):
                return True
            position += size
        return False


class Learned:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.since = 0  # an earlier sample may have met something else at its address
        self.until = 0
        self.era = -1  # in which its evidence was last read
        self.lease_end = 0
        self.is_gone = False


class Signals:
    """The addresses of what changes when the VM frees one kind of thing."""

    def __init__(self, frees: int, populations: list[int], hints: list[tuple[int, int]]) -> None:
        """`frees` is a count that rises, and `populations` are counts that fall.

        Hints have sizes, and change on other occasions too.
        """
        self.counts = b"".join([span(address, 4) for address in [frees, *populations]])
        self.hints = b"".join([span(address, size) for address, size in hints])
        self.hint_bytes = sum([size for _, size in hints])


class Watch:
    """Counts eras. A new one begins whenever a signal has changed."""

    def __init__(self, memory: Memory, signals: Signals) -> None:
        self.now = 0  # the time of the sample at hand
        self._memory = memory
        self._signals = signals
        self._counts = b""
        self._hints = b""
        self._looked_at = 0
        self._freed_by = 0
        self._era = 0

    def turn_to(self, now: int) -> None:
        """Samples come in batches, and one look serves all that were taken before it."""
        self.now = now
        if now > self._looked_at:
            self._looked_at = max(self._memory.host.clock(), now)
            signals = self._signals
            found = self._memory.reread(signals.hints + signals.counts)
            hints = found[: signals.hint_bytes]
            if hints != self._hints:
                self._hints = hints
                self._era += 1
            self._compare(found[signals.hint_bytes :])

    def adopt(self, learned: Learned) -> None:
        """It has just been read, and may be newer than the last look."""
        self._compare(self._memory.reread(self._signals.counts))
        learned.since = self._freed_by
        self.confirm(learned)

    def confirm(self, learned: Learned) -> None:
        """What was freed after the sample may look unchanged, until it is reused without a sign."""
        learned.era = self._era if self.now >= self._freed_by else -1
        learned.until = self._looked_at
        learned.lease_end = self._looked_at + _LEASE_NS

    def holds(self, learned: Learned) -> bool:
        """Whether it was still there at the time of the sample."""
        if self.now <= learned.until:
            return True
        if learned.is_gone:
            return False
        if learned.era == self._era and self.now < learned.lease_end:
            learned.until = self._looked_at
            return True
        if learned.evidence.has_changed(self._memory):
            learned.is_gone = True
            if learned.until > self._freed_by:  # so the counts have missed it
                self._note_free()
            return False
        self.confirm(learned)
        return True

    def _compare(self, counts: bytes) -> None:
        before = self._counts
        self._counts = counts or before
        if counts and before and _shows_a_free(counts, before):
            self._note_free()

    def _note_free(self) -> None:
        self._freed_by = max(self._memory.host.clock(), self.now + 1)
        self._era += 1
        self._memory.host.report_change()  # the sooner we read, the less the next one hides


def _shows_a_free(counts: bytes, before: bytes) -> bool:
    for at in range(4, len(counts), 4):
        if signed(counts, at, 4) < signed(before, at, 4):
            return True
    return signed(counts, 0, 4) > signed(before, 0, 4)
