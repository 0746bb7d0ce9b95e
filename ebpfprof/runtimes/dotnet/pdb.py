"""Source lines from a portable PDB, which is embedded in an assembly or lies beside it."""

# Compiled with mypyc.

import os
import re
import zlib
from collections.abc import Callable
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.runtimes.dotnet.assembly import PeImage
from ebpfprof.runtimes.dotnet.memory import CopiedMemory, check
from ebpfprof.runtimes.dotnet.metadata import DOCUMENT, METHOD_DEBUG_INFO, Blob, Metadata

ReadFile = Callable[[str, int], bytes]  # a whole file, if it has at most that size

_CODE_VIEW: Final = 2
_EMBEDDED_PDB: Final = 17
_MAX_PATH_PARTS: Final = 256
_MAX_PATH_BYTES: Final = 4096


class SequencePoints:
    """The IL offsets at which a method's statements start, with their files and lines."""

    def __init__(self) -> None:
        self.offsets: list[int] = []
        self.files: list[str] = []
        self.lines: list[int] = []


class Pdb:
    def __init__(self, data: bytes, guid: bytes) -> None:
        memory = CopiedMemory(data)
        self.size = len(data)
        self._metadata = Metadata(memory, 0)
        self._files: dict[int, str] = {}
        if memory.take(self._metadata.stream("#Pdb"), 16) != guid:
            raise BadFileError("the PDB is of another build")

    def points_of(self, method_row: int) -> SequencePoints:
        metadata, points = self._metadata, SequencePoints()
        blob = Blob(metadata.blob(metadata.cell(METHOD_DEBUG_INFO, method_row, 1)))
        if blob.at_end():
            return points
        blob.unsigned()  # the signature of its locals
        document = metadata.cell(METHOD_DEBUG_INFO, method_row, 0) or blob.unsigned()
        offset, line, is_first = 0, 0, True
        while not blob.at_end():
            distance = blob.unsigned()
            if not (distance or is_first):
                document = blob.unsigned()
                continue
            offset, is_first = offset + distance, False
            extent = blob.unsigned() | blob.unsigned()  # in lines and in columns
            if extent:  # otherwise the compiler has made this code, and it has no line
                line += blob.signed() if points.lines else blob.unsigned()
                blob.unsigned()  # the column
                check(0 <= line < 1 << 30, "a PDB")
                points.offsets.append(offset)
                points.files.append(self._file(document))
                points.lines.append(line)
        return points

    def _file(self, document: int) -> str:
        """A path is stored as a separator and its parts."""
        if document not in self._files:
            metadata = self._metadata
            blob = Blob(metadata.blob(metadata.cell(DOCUMENT, document, 0)))
            separator, parts = bytes([blob.byte()]).strip(b"\0"), list[bytes]()
            while not blob.at_end() and len(parts) < _MAX_PATH_PARTS:
                parts.append(metadata.blob(blob.unsigned())[:_MAX_PATH_BYTES])
            path = separator.join(parts)[:_MAX_PATH_BYTES]
            self._files[document] = path.decode(errors="backslashreplace")
        return self._files[document]


def find_pdb(image: PeImage, assembly_path: str, read_file: ReadFile, max_bytes: int) -> Pdb | None:
    memory = image.memory
    record = image.debug_data(_CODE_VIEW)[0]
    if not record or memory.take(record, 4) != b"RSDS":
        return None
    guid = memory.take(record + 4, 16)
    embedded, size = image.debug_data(_EMBEDDED_PDB)
    if embedded:
        data = _inflate(memory.take(embedded + 8, size - 8), max_bytes)
    else:
        name = re.split(r"[/\\]", memory.text(record + 24))[-1]  # it may be built on Windows
        path = os.path.join(os.path.dirname(assembly_path), name)
        data = read_file(path, max_bytes) if path.startswith("/") and path.endswith(".pdb") else b""
    return Pdb(data, guid) if data else None


def _inflate(data: bytes, max_bytes: int) -> bytes:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        content = inflater.decompress(data, max(max_bytes, 1))
    except zlib.error:
        return b""
    return content if inflater.eof else b""
