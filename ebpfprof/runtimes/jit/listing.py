"""A file that lists code, followed as it grows."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import NO_FILE, FilePiece
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.table import Code, CodeTable

_PIECE_BYTES: Final = 1 << 20
_OVERLAP_BYTES: Final = 64  # read again each time, to notice that the file has been rewritten
_MAX_PIECES_AT_ONCE: Final = 1024


class Listing:
    """It is read again only for a sample that was taken after the last reading."""

    def __init__(self, host: RuntimeContext, pid: int, path: str) -> None:
        self.path = path
        self.table = CodeTable()
        self.exists = False
        self.is_closed = False
        self.growths = 0
        self.read_at = -1
        self._written_at = 0
        self._host = host
        self._pid = pid
        self._offset = 0
        self._overlap = b""
        self._unparsed = b""

    def find(self, address: int, time: int) -> Code | None:
        if time > self.read_at:
            self.catch_up(time)
        code = self.table.find(address, time)
        if code is not None:
            code.sampled_at = time
        return code

    def catch_up(self, time: int) -> None:
        self.table.now, self.read_at = time, max(time, self.read_at)
        for _ in range(_MAX_PIECES_AT_ONCE):
            if self.is_closed or not self._read_on():
                return

    def finish(self) -> None:
        """Its process has ended."""
        self.catch_up(self.read_at)

    def instructions(self, code: Code, offset: int, size: int) -> bytes:
        """Nothing, unless the file has a copy."""
        return b""

    def _read(self, offset: int, size: int) -> FilePiece:
        files = self._host.jit_files
        if files is None or self.is_closed:
            return FilePiece(0, NO_FILE, b"")
        return files.read(self._pid, self.path, offset, size)

    def _read_on(self) -> bool:
        """Returns whether there may be more."""
        piece = self._read(self._offset - len(self._overlap), _PIECE_BYTES)
        self.read_at = max(self.read_at, piece.time)
        if piece.size == NO_FILE:
            return False
        self.exists, self._written_at = True, piece.written_at
        if not piece.data.startswith(self._overlap):
            self._go_to(0)
            return True
        if not self._can_reach(piece.size):
            return True
        if new := piece.data[len(self._overlap) :]:
            data = self._unparsed + new
            self._offset, self._overlap = self._offset + len(new), piece.data[-_OVERLAP_BYTES:]
            self._unparsed = data[self._parse(data, self._offset - len(data)) :]
            self.growths += 1
            self._host.is_learning = True
        return len(piece.data) == _PIECE_BYTES

    def _go_to(self, offset: int) -> None:
        self._offset, self._overlap, self._unparsed = offset, b"", b""

    def _can_reach(self, end: int) -> bool:
        """If the end is too far ahead, it has skipped or given up."""
        raise NotImplementedError

    def _parse(self, data: bytes, position: int) -> int:
        """Takes what lies at a position in the file. Returns how much of it was whole."""
        raise NotImplementedError
