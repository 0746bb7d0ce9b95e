"""A trace's time stands still in its pauses."""

# Compiled with mypyc.

from ebpfprof.native import i64
from ebpfprof.uprobes.planning.points import TraceTables


class Clock:
    """It is asked in the order of the events, which is nearly that of their times."""

    def __init__(self, tables: TraceTables) -> None:
        self.resumed_at: i64 = 0  # on this clock
        self._pauses = tables.pauses
        self._resumptions = tables.resumptions
        self._passed: i64 = 0
        self._skipped: i64 = 0

    def pass_pause(self, time: i64) -> bool:
        """Whether one more has ended by then."""
        passed = self._passed
        if passed == len(self._resumptions) or time < self._resumptions[passed]:
            return False
        self.resumed_at = self._pauses[passed] - self._skipped
        self._skipped += self._resumptions[passed] - self._pauses[passed]
        self._passed += 1
        return True

    def read(self, time: i64) -> i64:
        if self._passed < len(self._pauses):
            time = min(time, self._pauses[self._passed])
        return max(time - self._skipped, self.resumed_at)
