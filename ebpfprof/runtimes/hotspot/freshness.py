"""The VM frees code and classes and reuses their addresses. This tells what can still be trusted.

Whatever we cache keeps the bytes that identify it, and they are read again once the VM has done
something that may free it. Until then a frame costs no read at all.
"""

from typing import Final

from ebpfprof.runtimes.hotspot.memory import Memory

# Unloading a class and running another in its place takes longer than this.
_WATCH_INTERVAL_NS: Final = 5_000_000
# What is watched may change and change back, so nothing is trusted for longer.
_LEASE_NS: Final = 2_000_000_000
# Samples wait this long at most before they are unwound.
_LONGEST_LAG_NS: Final = 1_200_000_000
FORGOTTEN_AFTER_NS: Final = 60_000_000_000


class Evidence:
    def __init__(self, address: int, data: bytes) -> None:
        self.address = address
        self.data = data


class Learned:
    def __init__(self, evidence: list[Evidence]) -> None:
        self.evidence = evidence
        self.era = -1  # in which it was last confirmed
        self.confirmed_at = 0
        self.is_gone = False
        # Until then, a sample may have been taken before it went, or after.
        self.doubtful_until = 0


class Watch:
    """Counts eras. A new one begins whenever one of a few places in the VM has changed."""

    def __init__(self, memory: Memory, places: list[tuple[int, int]]) -> None:
        self.now = 0  # the time of the sample at hand
        self._memory = memory
        self._places = places
        self._seen: list[bytes] = []
        self._looked_at = -_WATCH_INTERVAL_NS
        self._era = 0

    def confirm(self, learned: Learned) -> None:
        """It has just been read."""
        self._look()
        learned.era, learned.confirmed_at = self._era, self.now

    def holds(self, learned: Learned) -> bool:
        if learned.is_gone:
            return False
        self._look()
        age = self.now - learned.confirmed_at
        if learned.era == self._era and age < _LEASE_NS:
            return True
        for each in learned.evidence:
            data = self._memory.reread(each.address, len(each.data))
            # What cannot be read has ended with its process, and nothing has taken its place.
            if data and data != each.data:
                learned.is_gone = True
                if age < _LEASE_NS + _LONGEST_LAG_NS:
                    learned.doubtful_until = self.now + _LONGEST_LAG_NS
                return False
        self.confirm(learned)
        return True

    def is_in_doubt(self, learned: Learned) -> bool:
        return self.now < learned.doubtful_until

    def _look(self) -> None:
        if self.now - self._looked_at >= _WATCH_INTERVAL_NS:
            self._looked_at = self.now
            seen = [self._memory.reread(address, size) for address, size in self._places]
            if seen != self._seen:
                self._seen = seen
                self._era += 1
