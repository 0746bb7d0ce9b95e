"""What was read of the files that JIT compilers write: saved as it is read, and given back."""

from collections.abc import Callable

from ebpfprof.events import NO_FILE, FilePiece, JitFiles

_MAX_RUNS = 64
_NOTHING = FilePiece(0, NO_FILE, b"")


class RecordingJitFiles:
    def __init__(self, files: JitFiles, save: Callable[[int, str, int, FilePiece], None]) -> None:
        self._files = files
        self._save = save

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        piece = self._files.read(pid, path, offset, size)
        self._save(pid, path, offset, piece)
        return piece

    def ask_dotnet(self, pid: int) -> None:
        self._files.ask_dotnet(pid)

    def release(self, pid: int) -> None:
        self._files.release(pid)


class _SavedFile:
    def __init__(self) -> None:
        self.state = _NOTHING
        self.runs: list[tuple[int, bytearray]] = []  # by their offsets; the latest is first

    def add(self, offset: int, piece: FilePiece) -> None:
        if offset + len(piece.data) >= piece.size:
            self.state = piece._replace(data=b"")
        else:  # its later time would make what came since the last reading seem to have been read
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
    """The latest that is known of each file, so a later release may ask in other pieces."""

    def __init__(self) -> None:
        self._files: dict[int, dict[str, _SavedFile]] = {}

    def footprint(self) -> int:
        return sum(file.footprint() for files in self._files.values() for file in files.values())

    def add(self, pid: int, path: str, offset: int, piece: FilePiece) -> None:
        self._files.setdefault(pid, {}).setdefault(path, _SavedFile()).add(offset, piece)

    def read(self, pid: int, path: str, offset: int, size: int) -> FilePiece:
        file = self._files.get(pid, {}).get(path)
        return file.read(offset, size) if file else _NOTHING

    def ask_dotnet(self, pid: int) -> None:
        """What came of it is in the capture."""

    def release(self, pid: int) -> None:
        self._files.pop(pid, None)
