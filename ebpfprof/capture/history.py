"""The latest side-band records of all processes, for those that become targets afterwards."""

from collections import deque
from operator import itemgetter
from struct import pack

from ebpfprof.capture.sideband import events_of
from ebpfprof.events import Executed, Exited, Forked, Mapped, ProcessEvent

_MAX_BYTES = 2 << 20
_MAX_ANCESTORS = 8


class History:
    """The records are kept as they came, and decoded only when a process is asked for."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._size = 0

    def add(self, records: bytes) -> None:
        if records:
            self._chunks.append(records)
            self._size += len(records)

    def trim(self) -> None:
        """Between batches: the samples of a batch may need all of its records."""
        while self._size > _MAX_BYTES:
            self._size -= len(self._chunks.popleft())

    def recall(self, pid: int, since: int, until: int, depth: int = 0) -> list[ProcessEvent]:
        """From the exec that began its program. None, unless that lies between the two times."""
        number = pack("<i", pid)
        events = [e for chunk in self._chunks if number in chunk for e in events_of(chunk, pid)]
        later: list[ProcessEvent] = []
        for event in sorted(events, key=itemgetter(0))[::-1]:
            if not since <= event.time <= until:
                continue
            if isinstance(event, Executed):
                return [event, *reversed(later)]
            if isinstance(event, Forked) and event.parent != pid:
                inherited = self._inherited(event, since, depth)
                return [*inherited, *reversed(later)] if inherited else []
            # An exec that gains privileges is reported as an exit too.
            if not (isinstance(event, Exited) and event.tid == pid):
                later.append(event)
        return []

    def _inherited(self, fork: Forked, since: int, depth: int) -> list[ProcessEvent]:
        if depth == _MAX_ANCESTORS:
            return []
        events = self.recall(fork.parent, since, fork.time, depth + 1)
        return [e._replace(pid=fork.pid) for e in events if isinstance(e, Executed | Mapped)]
