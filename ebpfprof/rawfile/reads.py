"""Reads of process memory and JIT files: saved during a recording, and answered in a replay."""

# Compiled with mypyc.

from collections import deque
from collections.abc import Callable, Iterator

from ebpfprof.events import NO_FILE, FilePiece, JitFiles, ProcessMemory, gather_singly

_BLOCK_BYTES = 1024
_MAX_RUNS = 64
_NOTHING = FilePiece(0, NO_FILE, b"")


class RecordingMemory:
    def __init__(self, memory: ProcessMemory, save: Callable[[int, int, int, bytes], None]) -> None:
        self._memory = memory
        self._save = save

    def read(self, pid: int, address: int, size: int) -> bytes:
        data = self._memory.read(pid, address, size)
        self._save(pid, address, size, data)
        return data

    def gather(self, pid: int, spans: bytes) -> bytes:
        return gather_singly(self, pid, spans)


class SavedMemory:
    """Keeps the latest value of each byte, so a later release can read in other pieces."""

    def __init__(self) -> None:
        # By pid and block: the bytes, and a 1 for each that is known.
        self._blocks: dict[int, dict[int, tuple[bytearray, bytearray]]] = {}
        self._failed: dict[int, set[tuple[int, int]]] = {}
        # The reads of the current event, in order: memory that was read twice may have changed.
        self._answers: dict[tuple[int, int, int], deque[bytes]] = {}
        self._answered_bytes = self._block_count = 0

    def footprint(self) -> int:
        return self._answered_bytes + 2 * _BLOCK_BYTES * self._block_count

    def add(self, pid: int, address: int, size: int, data: bytes) -> None:
        """No data means that the read failed."""
        self._answers.setdefault((pid, address, size), deque()).append(data)
        self._answered_bytes += len(data)
        failed = self._failed.setdefault(pid, set())
        if not data:
            failed.add((address, size))
            return
        failed.discard((address, size))
        blocks, position = self._blocks.setdefault(pid, {}), 0
        for number, start, end in _pieces(address, len(data)):
            if number not in blocks:
                blocks[number] = bytearray(_BLOCK_BYTES), bytearray(_BLOCK_BYTES)
                self._block_count += 1
            content, known = blocks[number]
            content[start:end] = data[position : position + end - start]
            known[start:end] = b"\1" * (end - start)
            position += end - start

    def end_event(self) -> None:
        self._answers.clear()
        self._answered_bytes = 0

    def forget(self, pid: int) -> None:
        self._block_count -= len(self._blocks.pop(pid, ()))
        self._failed.pop(pid, None)

    def read(self, pid: int, address: int, size: int) -> bytes:
        if answers := self._answers.get((pid, address, size)):
            return answers.popleft()
        if (address, size) in self._failed.get(pid, ()):
            return b""
        blocks, parts = self._blocks.get(pid, {}), []
        for number, start, end in _pieces(address, size):
            if number not in blocks or blocks[number][1].find(0, start, end) >= 0:
                return b""
            parts.append(blocks[number][0][start:end])
        return b"".join(parts)

    def gather(self, pid: int, spans: bytes) -> bytes:
        return gather_singly(self, pid, spans)


def _pieces(address: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Each block's number, and the bounds within it."""
    for number in range(address // _BLOCK_BYTES, (address + size - 1) // _BLOCK_BYTES + 1):
        start = address - number * _BLOCK_BYTES
        yield number, max(start, 0), min(start + size, _BLOCK_BYTES)


class RecordingJitFiles:
    def __init__(self, files: JitFiles, save: Callable[[int, str, int, FilePiece], None]) -> None:
        self._files = files
        self._save = save

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        piece = self._files.read(pid, path, offset, size)
        self._save(pid, path, offset, piece)
        return piece

    def release(self, pid: int) -> None:
        self._files.release(pid)


class _SavedFile:
    def __init__(self) -> None:
        self.state = _NOTHING
        self.runs: list[tuple[int, bytearray]] = []  # by their offsets; the latest is first

    def add(self, offset: int, piece: FilePiece) -> None:
        if offset + len(piece.data) >= piece.size:
            self.state = piece._replace(data=b"")
        else:  # keep the earlier time: what was appended since then has not been read
            self.state = self.state._replace(size=piece.size)
        for start, content in self.runs:
            if start <= offset <= start + len(content):
                content[offset - start : offset - start + len(piece.data)] = piece.data
                return
        self.runs = [(offset, bytearray(piece.data)), *self.runs[:_MAX_RUNS]]

    def footprint(self) -> int:
        return sum(len(content) for _, content in self.runs)

    def read(self, offset: int, size: int) -> FilePiece:
        end = min(offset + size, self.state.size)
        for start, content in self.runs:
            if start <= offset < min(start + len(content), end):
                return self.state._replace(data=bytes(content[offset - start : end - start]))
        return self.state


class SavedJitFiles:
    """Keeps the latest content of each file, so a later release can read in other pieces."""

    def __init__(self) -> None:
        self._files: dict[int, dict[str, _SavedFile]] = {}

    def footprint(self) -> int:
        return sum(file.footprint() for files in self._files.values() for file in files.values())

    def add(self, pid: int, path: str, offset: int, piece: FilePiece) -> None:
        self._files.setdefault(pid, {}).setdefault(path, _SavedFile()).add(offset, piece)

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        file = self._files.get(pid, {}).get(path)
        return file.read(offset, size) if file else _NOTHING

    def release(self, pid: int) -> None:
        self._files.pop(pid, None)
