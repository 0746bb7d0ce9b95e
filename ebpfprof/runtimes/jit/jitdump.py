"""jit-PID.dump: timed records of code, with its instructions, moves, lines and unwind tables."""

# Compiled with mypyc.

from struct import Struct
from typing import Final

from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.listing import Listing
from ebpfprof.runtimes.jit.perf_map import MAX_NAME_BYTES
from ebpfprof.runtimes.jit.table import Code

MAX_BACKLOG_BYTES: Final = 512 << 20
MAX_RECORD_BYTES: Final = 16 << 20

_HEADER: Final = Struct("<4sII20xQ")  # magic, version, size, flags
_RECORD: Final = Struct("<IIQ")  # kind, size, time
_LOAD: Final = Struct("<16xQQ8x")  # address, size; then the name and the instructions
_MOVE: Final = Struct("<16xQQQ8x")  # from, to, size
_LINES: Final = Struct("<Q8x")  # address; then the rows
_ROW: Final = Struct("<Qi4x")  # address, line; then the file's name
_UNWINDING: Final = Struct("<QQ8x")  # the sizes of both tables, and of the second, their index
_KINDS: Final = {0: _LOAD, 1: _MOVE, 2: _LINES, 4: _UNWINDING}

_MAGIC: Final = b"DTiJ"
_VERSIONS: Final = (1, 2)
_COUNTS_CYCLES: Final = 1  # a flag
_SAME_FILE: Final = b"\xff"
_CLOCK_SLACK_NS: Final = 1_000_000_000  # records come in while we read
_MAX_ATTACHED_BYTES: Final = 256 << 10


class JitDump(Listing):
    def __init__(self, host: RuntimeContext, pid: int, path: str) -> None:
        super().__init__(host, pid, path)
        self._has_our_clock = True
        # Both come before the code that they describe.
        self._lines = b""
        self._unwinding = b""

    def instructions(self, code: Code, offset: int, size: int) -> bytes:
        size = min(size, code.end - code.start - offset)
        if code.position < 0 or offset < 0 or size <= 0:
            return b""
        return self._read(code.position + offset, size).data

    def _can_reach(self, end: int) -> bool:
        if end - self._offset > MAX_BACKLOG_BYTES:
            self._give_up(f"it has over {MAX_BACKLOG_BYTES >> 20} MiB")
        return not self.is_closed

    def _give_up(self, reason: str) -> None:
        self._host.warn(f"{self.path} is read no further: {reason}.")
        self.is_closed = True

    def _parse(self, data: bytes, position: int) -> int:
        done = 0 if position else self._parse_header(data)
        while (position or done) and done + _RECORD.size <= len(data):
            kind, size, time = _RECORD.unpack_from(data, done)
            layout = _KINDS.get(kind)
            if not _RECORD.size + (layout.size if layout else 0) <= size <= MAX_RECORD_BYTES:
                self._give_up("a record is damaged")
                return len(data)
            if done + size > len(data):
                break
            if layout is not None:
                self._take(
                    layout, data, done + _RECORD.size, done + size, self._born(time), position
                )
            done += size
        return done

    def _parse_header(self, data: bytes) -> int:
        if len(data) < _HEADER.size:
            return 0
        magic, version, size, flags = _HEADER.unpack_from(data)
        if magic != _MAGIC or not _HEADER.size <= size <= MAX_RECORD_BYTES:
            self._give_up("it is no jitdump")
        elif version not in _VERSIONS:
            self._give_up(f"it has version {version}, which needs a newer ebpfprof")
        self._has_our_clock = not flags & _COUNTS_CYCLES
        return len(data) if self.is_closed else size if size <= len(data) else 0

    def _born(self, time: int) -> int:
        return time if self._has_our_clock and time <= self.read_at + _CLOCK_SLACK_NS else 0

    def _take(self, layout: Struct, data: bytes, at: int, end: int, born: int, base: int) -> None:
        fields, rest = layout.unpack_from(data, at), at + layout.size
        if layout is _LOAD:
            name_end = data.find(b"\0", rest, end)
            name = data[rest : min(max(name_end, rest), rest + MAX_NAME_BYTES)]
            code = Code(fields[0], fields[1], name, born)
            if name and name_end + 1 + fields[1] <= end:
                code.position = base + name_end + 1
            if self._lines and _LINES.unpack_from(self._lines)[0] == code.start:
                code.lines = self._lines
            code.unwinding, self._lines, self._unwinding = self._unwinding, b"", b""
            self.table.add(code)
        elif layout is _MOVE:
            self._move(fields[0], fields[1], fields[2], born)
        elif end - at > _MAX_ATTACHED_BYTES:
            return
        elif layout is _LINES:
            self._lines = data[at:end]
        elif fields[1] < fields[0] <= end - rest:
            self._unwinding = data[rest : rest + fields[0] - fields[1]]

    def _move(self, source: int, target: int, size: int, born: int) -> None:
        old = self.table.find(source, self.read_at + _CLOCK_SLACK_NS)
        if old is not None and old.start == source:
            new = Code(target, size, old.name, born)
            new.position, new.lines, new.unwinding = old.position, old.lines, old.unwinding
            self.table.add(Code(source, old.end - source, b"", born))
            self.table.add(new)


def source_of(code: Code, offset: int) -> tuple[bytes, int]:
    """The file and the line of an instruction, if they are known."""
    rows, found, file = code.lines, (b"", 0), b""
    if not rows:
        return found
    start, position, nearest = _LINES.unpack_from(rows)[0], _LINES.size, -1
    while (end := rows.find(b"\0", position + _ROW.size)) >= 0:
        address, line = _ROW.unpack_from(rows, position)
        if abs(address - start) > MAX_RECORD_BYTES:  # V8 garbles names, and may put a zero in one
            position += 1
            continue
        name, position = rows[position + _ROW.size : end], end + 1
        file = file if name == _SAME_FILE else name
        if nearest <= address - start <= offset:
            nearest, found = address - start, (file[:MAX_NAME_BYTES], max(line, 0))
    return found
