"""The files of one process, and of those that it was forked from."""

# Compiled with mypyc.

import os
import re
from typing import Final

from ebpfprof.events import Mapped
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.jitdump import JitDump
from ebpfprof.runtimes.jit.listing import Listing
from ebpfprof.runtimes.jit.perf_map import PerfMap
from ebpfprof.runtimes.jit.table import Code

_DUMP: Final = re.compile(r"/jit-\d+\.dump$")  # its writer maps it, just so that it is found
_MAP: Final = "perf-{pid}.map"
_MAX_OWN: Final = 6
_MAX_INHERITED: Final = 8


class Sources:
    def __init__(
        self, host: RuntimeContext, pid: int, dump_is_late: bool, inherited: list[Listing]
    ) -> None:
        self._host = host
        self._pid = pid
        self._dump_is_late = dump_is_late
        self._own: list[Listing] = [PerfMap(host, pid, f"/tmp/{_MAP}")]
        self._inherited = inherited
        self._listings = self._own + inherited  # in the order in which they are believed
        self._last: Listing = self._own[0]  # that had the answer

    def follow(self, mapped: Mapped) -> None:
        known = [listing.path for listing in self._own]
        if not _DUMP.search(mapped.path) or mapped.path in known or len(known) >= _MAX_OWN:
            return
        place = len(known) if self._dump_is_late else 0
        self._own.insert(place, JitDump(self._host, self._pid, mapped.path))
        if (beside := os.path.join(os.path.dirname(mapped.path), _MAP)) not in known:
            self._own.append(PerfMap(self._host, self._pid, beside))
        self._listings = self._own + self._inherited

    def find(self, address: int, time: int) -> Code | None:
        for listing in self._listings:
            if code := listing.find(address, time):
                self._last = listing
                return code
        return None

    def catch_up(self, time: int) -> None:
        for listing in self._own:
            listing.catch_up(time)

    def find_known(self, address: int, time: int) -> Code | None:
        """Without reading."""
        for listing in self._listings:
            if code := listing.table.find(address, time):
                return code
        return None

    def with_lines(self, code: Code, time: int) -> Code:
        """A late dump's account of the same code, if it has come."""
        for listing in self._own[1:] if self._dump_is_late else []:
            twin = listing.find(code.start, time)
            if twin and (twin.start, twin.name) == (code.start, code.name):
                return twin
        return code

    def instructions(self, code: Code, offset: int, size: int) -> bytes:
        """Of the code that was found last."""
        return self._last.instructions(code, offset, size)

    def exist(self) -> bool:
        return any(listing.exists for listing in self._listings)

    def exist_at(self, time: int) -> bool:
        for listing in self._own:
            if not listing.exists and time > listing.read_at:
                listing.catch_up(time)
        return self.exist()

    def growths(self) -> int:
        return sum(listing.growths for listing in self._listings)

    def legacy(self) -> list[Listing]:
        return [each for each in self._listings if each.exists][:_MAX_INHERITED]

    def finish(self) -> None:
        for listing in self._own:
            listing.finish()

    def close(self) -> None:
        for listing in self._own:
            listing.is_closed = True
        if self._host.jit_files:
            self._host.jit_files.release(self._pid)
