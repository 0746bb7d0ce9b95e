"""Whether a return address had a probe for some time. If so, no return to it was missed."""

# Compiled with mypyc.

from ebpfprof.events import Executed, Forked, Mapped, ProcessEvent
from ebpfprof.native import i64
from ebpfprof.uprobes.planning.points import TraceTables


class ReturnSites:
    def __init__(self, tables: TraceTables) -> None:
        self._tables = tables
        self._mappings: dict[int, dict[int, Mapped]] = {}  # by pid and start, the newest last
        self._offsets: dict[int, dict[int, int]] = {}  # in their files, by pid and address

    def follow(self, event: ProcessEvent, ends_run: bool) -> None:
        pid = event.pid
        if isinstance(event, Mapped) and event.inode:
            mappings = self._mappings.setdefault(pid, {})
            mappings.pop(event.start, None)
            mappings[event.start] = event
            self._offsets.pop(pid, None)
        elif ends_run:
            self._mappings.pop(pid, None)
            self._offsets.pop(pid, None)
            if isinstance(event, Forked):
                self._mappings[pid] = dict(self._mappings.get(event.parent, {}))
            elif not isinstance(event, Executed):  # probes outlast an exec
                self._tables.watches.pop(pid, None)

    def is_watched(self, pid: int, address: i64, since: i64, until: i64) -> bool:
        offsets = self._offsets.setdefault(pid, {})
        offset = offsets.get(address)
        if offset is None:
            offset = offsets[address] = self._offset_of(pid, address)
        for watch in self._tables.watches.get(pid, {}).get(offset, []):
            if watch.since <= since and until <= watch.until:
                return True
        return False

    def _offset_of(self, pid: int, address: int) -> int:
        for mapped in reversed(list(self._mappings.get(pid, {}).values())):
            if mapped.start <= address < mapped.end:
                return address - mapped.start + mapped.file_offset
        return -1
