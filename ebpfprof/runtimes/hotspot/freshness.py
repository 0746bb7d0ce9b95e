"""The VM frees code and classes and reuses their addresses. This tells what can be trusted when.

Memory is read later than the sample was taken, so all that we learn holds for a span of time:

        the VM frees something       we read it     we last found it unchanged
    ----------------|--------------------|--------------------|------------> time
        unknown   since                  .                  until    ask again

It keeps the bytes that identify it, and they are read again only once the VM has done something
that may free it. Until then a frame costs no read at all.
"""

from typing import Final

from ebpfprof.runtimes.hotspot.memory import Memory, signed

FORGOTTEN_AFTER_NS: Final = 60_000_000_000

# What is watched may change and change back, so nothing is trusted for longer.
_LEASE_NS: Final = 5_000_000_000


class Evidence:
    """Two runs of bytes, near enough for one read."""

    def __init__(self, address: int, head: bytes, gap: int = 0, tail: bytes = b"") -> None:
        self.address = address
        self.size = len(head) + gap + len(tail)
        self._head = head
        self._tail = tail

    def fits(self, data: bytes) -> bool:
        return data.startswith(self._head) and data.endswith(self._tail)


class Learned:
    def __init__(self, evidence: list[Evidence]) -> None:
        self.evidence = evidence
        self.since = 0  # an earlier sample may have met something else at its address
        self.until = 0
        self.era = -1  # in which its evidence was last read
        self.lease_end = 0
        self.is_gone = False


class Signals:
    """The addresses of what changes when the VM frees one kind of thing."""

    def __init__(self, frees: int, populations: list[int], hints: list[tuple[int, int]]) -> None:
        self.frees = frees  # of a count that rises
        self.populations = populations  # of counts that fall
        self.hints = hints  # with sizes; these change on other occasions too


class Watch:
    """Counts eras. A new one begins whenever a signal has changed."""

    def __init__(self, memory: Memory, signals: Signals) -> None:
        self.now = 0  # the time of the sample at hand
        self._memory = memory
        self._signals = signals
        self._counts: list[int] = []
        self._hints: list[bytes] = []
        self._looked_at = 0
        self._freed_by = 0
        self._era = 0

    def turn_to(self, now: int) -> None:
        """Samples come in batches, and one look serves all that were taken before it."""
        self.now = now
        if now > self._looked_at:
            self._looked_at = max(self._memory.host.clock(), now)
            hints = [self._memory.reread(address, size) for address, size in self._signals.hints]
            if hints != self._hints:
                self._hints = hints
                self._era += 1
            self._count()

    def adopt(self, learned: Learned) -> None:
        """It has just been read, and may be newer than the last look."""
        self._count()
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
        for each in learned.evidence:
            data = self._memory.reread(each.address, each.size)
            # What cannot be read has ended with its process, and nothing has taken its place.
            if data and not each.fits(data):
                learned.is_gone = True
                if learned.until > self._freed_by:  # so the counts have missed it
                    self._note_free()
                return False
        self.confirm(learned)
        return True

    def _count(self) -> None:
        signals = self._signals
        found = [self._memory.reread(at, 4) for at in [signals.frees, *signals.populations]]
        if not all(found):
            return
        counts, before = [signed(data, 0, 4) for data in found], self._counts
        counts[0] = -counts[0]
        self._counts = counts
        if any(new < old for new, old in zip(counts, before, strict=False)):
            self._note_free()

    def _note_free(self) -> None:
        self._freed_by = max(self._memory.host.clock(), self.now + 1)
        self._era += 1
