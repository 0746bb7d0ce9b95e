"""Parses perf maps and jitdumps incrementally, while their processes append to them."""

# Compiled with mypyc.

import re
from struct import Struct
from typing import Final

from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.code_table import AMBIGUOUS, CodeTable, JitCode

MAX_NAME_BYTES: Final = 4096
MAX_MAP_BACKLOG_BYTES: Final = 64 << 20
MAX_DUMP_BACKLOG_BYTES: Final = 512 << 20

_PIECE_BYTES: Final = 1 << 20
_OVERLAP_BYTES: Final = 64  # read again each time, to detect that the file has been rewritten
_MAX_PIECES_AT_ONCE: Final = 1024

# perf-PID.map
_MAX_LINE_BYTES: Final = 1 << 20
_DEAD_AFTER_NS: Final = 100_000_000
_NO_SERIAL: Final = 1 << 60
_NUMBER: Final = rb"(?:0[xX])?([0-9a-fA-F]{1,16})[ \t]+"
_LINE: Final = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*" + _NUMBER * 2 + rb"(.+)", re.MULTILINE)

# jit-PID.dump
_HEADER: Final = Struct("<4sII20xQ")  # magic, version, size, flags
_RECORD: Final = Struct("<IIQ")  # kind, size, time
_LOAD: Final = Struct("<16xQQ8x")  # address, size; then the name and the instructions
_MOVE: Final = Struct("<16xQQQ8x")  # from, to, size
_DEBUG_INFO: Final = Struct("<Q8x")  # address; then the rows
_ROW: Final = Struct("<Qi4x")  # address, line; then the file's name
_UNWINDING: Final = Struct("<QQ8x")  # the size of .eh_frame and .eh_frame_hdr, and of the latter
_KINDS: Final = {0: _LOAD, 1: _MOVE, 2: _DEBUG_INFO, 4: _UNWINDING}
_MAGIC: Final = b"DTiJ"
_VERSIONS: Final = (1, 2)
_FLAG_ARCH_TIMESTAMP: Final = 1
_SAME_FILE: Final = b"\xff"
_CLOCK_SLACK_NS: Final = 1_000_000_000  # records are added while we read
_MAX_RECORD_BYTES: Final = 16 << 20
_MAX_ATTACHED_BYTES: Final = 256 << 10


class JitFile:
    """A file that lists code. It is read again only for a sample newer than the last read."""

    def __init__(self, context: RuntimeContext, pid: int, path: str) -> None:
        self.path = path
        self.table = CodeTable()
        self.exists = False
        self.is_closed = False
        self.updates = 0  # how often new data has been parsed
        self.read_at = -1
        self._written_at = 0
        self._context = context
        self._pid = pid
        self._offset = 0
        self._overlap = b""
        self._unparsed = b""

    def find(self, address: int, time: int) -> JitCode | None:
        if time > self.read_at:
            self.catch_up(time)
        code = self.table.find(address, time)
        if code is not None:
            code.sampled_at = max(time, code.sampled_at)
        return code

    def found_until(self) -> int:
        """Up to this time, the last `find` would give the same result."""
        return min(self.read_at, int(self.table.found_until))

    def catch_up(self, time: int) -> None:
        self.table.now, self.read_at = time, max(time, self.read_at)
        for _ in range(_MAX_PIECES_AT_ONCE):
            if self.is_closed or not self._read_piece():
                return

    def finish(self) -> None:
        """Reads the rest, after the process has exited."""
        self.catch_up(self.read_at)

    def instructions(self, code: JitCode, offset: int, size: int) -> bytes:
        """The file's copy of some machine code. Only a jitdump has one."""
        size = min(size, code.end - code.start - offset)
        if code.file_offset < 0 or offset < 0 or size <= 0:
            return b""
        return self._read(code.file_offset + offset, size).data

    def _read(self, offset: int, size: int) -> FilePiece:
        files = self._context.jit_files
        if files is None or self.is_closed:
            return FilePiece(0, NO_FILE, b"")
        return files.read(self._pid, self.path, offset, size)

    def _read_piece(self) -> bool:
        """Returns whether there may be more."""
        piece = self._read(self._offset - len(self._overlap), _PIECE_BYTES)
        self.read_at = max(self.read_at, piece.time)
        if piece.size == NO_FILE:
            return False
        self.exists, self._written_at = True, piece.written_at
        if not piece.data.startswith(self._overlap):
            self._seek(0)
            return True
        if not self._check_backlog(piece.size):
            return True
        if new := piece.data[len(self._overlap) :]:
            data = self._unparsed + new
            self._offset, self._overlap = self._offset + len(new), piece.data[-_OVERLAP_BYTES:]
            self._unparsed = data[self._parse(data, self._offset - len(data)) :]
            self.updates += 1
            self._context.report_read()
        return len(piece.data) == _PIECE_BYTES

    def _seek(self, offset: int) -> None:
        self._offset, self._overlap, self._unparsed = offset, b"", b""

    def _check_backlog(self, file_size: int) -> bool:
        """If too much is unread, skips ahead or closes the file, and returns False."""
        raise NotImplementedError

    def _parse(self, data: bytes, file_offset: int) -> int:
        """Parses the complete records in `data`, and returns their size."""
        raise NotImplementedError


class PerfMap(JitFile):
    """A line with start, size and name for each function. It has no times."""

    def __init__(self, context: RuntimeContext, pid: int, path: str) -> None:
        super().__init__(context, pid, path)
        self._is_within_line = False
        self._has_caught_up = False

    def catch_up(self, time: int) -> None:
        super().catch_up(time)
        self._has_caught_up = self.exists

    def finish(self) -> None:
        super().finish()
        self._parse(self._unparsed + b"\n", self._offset)
        self.updates += 1

    def _check_backlog(self, file_size: int) -> bool:
        if file_size - self._offset <= MAX_MAP_BACKLOG_BYTES + _MAX_LINE_BYTES:
            return True
        megabytes = MAX_MAP_BACKLOG_BYTES >> 20
        self._context.warn(f"Only the last {megabytes} MiB of a perf map were read.")
        self._seek(file_size - MAX_MAP_BACKLOG_BYTES)
        self._is_within_line = True
        return False

    def _parse(self, data: bytes, file_offset: int) -> int:
        first = data.find(b"\n") + 1 if self._is_within_line and file_offset else 0
        end = data.rfind(b"\n") + 1
        lines = _LINE.findall(data, first, end)
        # All lines of the first read may be old.
        last_old_serial = self.table.serial if self._has_caught_up else _NO_SERIAL
        for number, (start, size, name) in enumerate(lines, 1):
            code = JitCode(int(start, 16), int(size, 16), name[:MAX_NAME_BYTES].rstrip())
            self._add(code, last_old_serial, number == len(lines) and end == len(data))
        is_too_long = len(data) - end > _MAX_LINE_BYTES
        self._is_within_line = is_too_long or (self._is_within_line and not end and file_offset > 0)
        return len(data) if is_too_long else end

    def _add(self, code: JitCode, last_old_serial: int, is_last: bool) -> None:
        """If the code replaces code that ran recently, the file's mtime separates the two.

        That is the time of the last line. For any other line it is only an upper bound, so
        earlier samples at that address are ambiguous.
        """
        alive_since = max(self.table.now - _DEAD_AFTER_NS, 0)
        for old in self.table.between(code.start, code.end):
            is_new = old.serial > last_old_serial
            if old.name != code.name and (is_new or old.sampled_at > alive_since):
                code.loaded_at = self._written_at
                if is_new or not is_last:
                    self.table.add(JitCode(code.start, code.end - code.start, AMBIGUOUS))
                    break
        self.table.add(code)


class JitDump(JitFile):
    """Timestamped records of code, with its instructions, moves, lines and unwind tables."""

    def __init__(self, context: RuntimeContext, pid: int, path: str) -> None:
        super().__init__(context, pid, path)
        self._has_our_clock = True
        # These records come before the code that they describe.
        self._debug_info = b""
        self._eh_frame = b""

    def _check_backlog(self, file_size: int) -> bool:
        if file_size - self._offset > MAX_DUMP_BACKLOG_BYTES:
            self._give_up(f"it has over {MAX_DUMP_BACKLOG_BYTES >> 20} MiB")
        return not self.is_closed

    def _give_up(self, reason: str) -> None:
        self._context.warn(f"{self.path} is read no further: {reason}.")
        self.is_closed = True

    def _parse(self, data: bytes, file_offset: int) -> int:
        done = 0 if file_offset else self._parse_header(data)
        while (file_offset or done) and done + _RECORD.size <= len(data):
            kind, size, time = _RECORD.unpack_from(data, done)
            layout = _KINDS.get(kind)
            if not _RECORD.size + (layout.size if layout else 0) <= size <= _MAX_RECORD_BYTES:
                self._give_up("a record is damaged")
                return len(data)
            if done + size > len(data):
                break
            if layout is not None:
                if not self._has_our_clock or time > self.read_at + _CLOCK_SLACK_NS:
                    time = 0
                self._parse_body(layout, data, done + _RECORD.size, done + size, time, file_offset)
            done += size
        return done

    def _parse_header(self, data: bytes) -> int:
        if len(data) < _HEADER.size:
            return 0
        magic, version, size, flags = _HEADER.unpack_from(data)
        if magic != _MAGIC or not _HEADER.size <= size <= _MAX_RECORD_BYTES:
            self._give_up("it is not a jitdump")
        elif version not in _VERSIONS:
            self._give_up(f"it has version {version}, which needs a newer ebpfprof")
        self._has_our_clock = not flags & _FLAG_ARCH_TIMESTAMP
        return len(data) if self.is_closed else size if size <= len(data) else 0

    def _parse_body(
        self, layout: Struct, data: bytes, start: int, end: int, time: int, file_offset: int
    ) -> None:
        fields, rest = layout.unpack_from(data, start), start + layout.size
        if layout is _LOAD:
            name_end = data.find(b"\0", rest, end)
            name = data[rest : min(max(name_end, rest), rest + MAX_NAME_BYTES)]
            code = JitCode(fields[0], fields[1], name, time)
            if name and name_end + 1 + fields[1] <= end:
                code.file_offset = file_offset + name_end + 1
            if self._debug_info and _DEBUG_INFO.unpack_from(self._debug_info)[0] == code.start:
                code.debug_info = self._debug_info
            code.eh_frame, self._debug_info, self._eh_frame = self._eh_frame, b"", b""
            self.table.add(code)
        elif layout is _MOVE:
            self._move(fields[0], fields[1], fields[2], time)
        elif end - start > _MAX_ATTACHED_BYTES:
            return
        elif layout is _DEBUG_INFO:
            self._debug_info = data[start:end]
        elif fields[1] < fields[0] <= end - rest:
            self._eh_frame = data[rest : rest + fields[0] - fields[1]]

    def _move(self, source: int, target: int, size: int, time: int) -> None:
        old = self.table.find(source, self.read_at + _CLOCK_SLACK_NS)
        if old is not None and old.start == source:
            new = JitCode(target, size, old.name, time)
            new.file_offset = old.file_offset
            new.debug_info, new.eh_frame = old.debug_info, old.eh_frame
            self.table.add(JitCode(source, old.end - source, b"", time))
            self.table.add(new)


def source_line(code: JitCode, offset: int) -> tuple[str, int]:
    """The file and line of an instruction, or "" and 0."""
    rows, found, file = code.debug_info, (b"", 0), b""
    if not rows:
        return "", 0
    start, position, nearest = _DEBUG_INFO.unpack_from(rows)[0], _DEBUG_INFO.size, -1
    while (end := rows.find(b"\0", position + _ROW.size)) >= 0:
        address, line = _ROW.unpack_from(rows, position)
        if abs(address - start) > _MAX_RECORD_BYTES:  # V8's garbled names may contain a zero
            position += 1
            continue
        name, position = rows[position + _ROW.size : end], end + 1
        file = file if name == _SAME_FILE else name
        if nearest <= address - start <= offset:
            nearest, found = address - start, (file[:MAX_NAME_BYTES], max(line, 0))
    return found[0].decode(errors="backslashreplace"), found[1]
