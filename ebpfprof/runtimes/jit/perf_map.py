"""perf-PID.map: a line of start, size and name for each function, and no times."""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.listing import Listing
from ebpfprof.runtimes.jit.table import IN_DOUBT, Code

MAX_BACKLOG_BYTES: Final = 64 << 20
MAX_NAME_BYTES: Final = 4096

_MAX_LINE_BYTES: Final = 1 << 20
_DEAD_AFTER_NS: Final = 100_000_000
_NO_SERIAL: Final = 1 << 60
_NUMBER: Final = rb"(?:0[xX])?([0-9a-fA-F]{1,16})[ \t]+"
_LINE: Final = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*" + _NUMBER * 2 + rb"(.+)", re.MULTILINE)


class PerfMap(Listing):
    def __init__(self, host: RuntimeContext, pid: int, path: str) -> None:
        super().__init__(host, pid, path)
        self._is_within_line = False
        self._has_caught_up = False

    def catch_up(self, time: int) -> None:
        super().catch_up(time)
        self._has_caught_up = self.exists

    def finish(self) -> None:
        super().finish()
        self._parse(self._unparsed + b"\n", self._offset)
        self.growths += 1

    def _can_reach(self, end: int) -> bool:
        if end - self._offset <= MAX_BACKLOG_BYTES + _MAX_LINE_BYTES:
            return True
        self._host.warn(f"Only the last {MAX_BACKLOG_BYTES >> 20} MiB of a perf map were read.")
        self._go_to(end - MAX_BACKLOG_BYTES)
        self._is_within_line = True
        return False

    def _parse(self, data: bytes, position: int) -> int:
        first = data.find(b"\n") + 1 if self._is_within_line and position else 0
        end = data.rfind(b"\n") + 1
        lines = _LINE.findall(data, first, end)
        # All that the first reading brings may be old.
        newest_old = self.table.serial if self._has_caught_up else _NO_SERIAL
        for number, (start, size, name) in enumerate(lines, 1):
            code = Code(int(start, 16), int(size, 16), name[:MAX_NAME_BYTES].rstrip())
            self._add(code, newest_old, number == len(lines) and end == len(data))
        is_endless = len(data) - end > _MAX_LINE_BYTES
        self._is_within_line = is_endless or (self._is_within_line and not end and position > 0)
        return len(data) if is_endless else end

    def _add(self, code: Code, newest_old: int, is_last: bool) -> None:
        """Most code is long dead when its place is taken. If not, the file's time parts the two.

        That time is the last line's. Of any other line we know only that it came no later.
        """
        alive_since = max(self.table.now - _DEAD_AFTER_NS, 0)
        for old in self.table.between(code.start, code.end):
            is_new = old.serial > newest_old
            if old.name != code.name and (is_new or old.sampled_at > alive_since):
                code.born = self._written_at
                if is_new or not is_last:
                    self.table.add(Code(code.start, code.end - code.start, IN_DOUBT))
                    break
        self.table.add(code)
