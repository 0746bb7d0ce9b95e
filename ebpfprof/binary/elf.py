"""The headers of an ELF file, and reads by offset or by link address.

Files are read with pread and never mapped, so truncation gives a short read instead of SIGBUS.
Importing pyelftools would add a third or more to the start-up time, and it has no limits for
crafted files. The tests compare the two readers.
"""

# Compiled with mypyc.

import errno
import os
from struct import Struct
from typing import Final

from ebpfprof import fs
from ebpfprof.arch import ARCHES, BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.errors import ProfilerError
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import fast_zlib

PT_LOAD: Final = 1
PT_NOTE: Final = 4
PT_GNU_EH_FRAME: Final = 0x6474E550
PF_X: Final = 1
SHT_SYMTAB: Final = 2
SHT_RELA: Final = 4
SHT_NOBITS: Final = 8
SHT_REL: Final = 9
SHT_DYNSYM: Final = 11
SHT_NOTE: Final = 7

MAX_TABLE_BYTES: Final = 1 << 30

_SHF_EXECINSTR: Final = 4
_SHF_COMPRESSED: Final = 0x800
_NT_GNU_BUILD_ID: Final = 3
_MAX_NOTES_BYTES: Final = 1 << 16
_MAX_NOTE_TABLES: Final = 64
_USUAL_STRING_BYTES: Final = 448  # fits most mangled names, and Python's small allocator
_MAX_STRING_BYTES: Final = 1 << 16
_MAX_SECTION_NAMES_BYTES: Final = 1 << 22
_CHECKSUMMED_BYTES: Final = 4 << 20
_CHECKSUMMED_WITH_BUILD_ID_BYTES: Final = 32 << 10
_CHECKSUM_PIECE_BYTES: Final = 256 << 10
_BLOCK_BYTES: Final = 16 << 10
_MAX_BLOCKS: Final = 8
_MAX_SEGMENTS: Final = 1200  # the kernel runs no program that has more

# Only the fields in use. The two classes order a segment's fields differently.
_HEADER_32: Final = Struct("<18xH4xIII6xHHHHH")
_HEADER_64: Final = Struct("<18xH4xQQQ6xHHHHH")
_SEGMENT_32: Final = Struct("<III4xI4xII")
_SEGMENT_64: Final = Struct("<IIQQ8xQ8xQ")
_SECTION_32: Final = Struct("<IIIIIII12x")
_SECTION_64: Final = Struct("<IIQQQQI20x")
_NOTE: Final = Struct("<III")


class BadFileError(Exception):
    """The file is damaged, or exceeds a limit."""


class NotElfError(BadFileError):
    """The file has another format."""


class Segment:
    def __init__(
        self, kind: int, flags: int, offset: int, address: int, size: int, alignment: int
    ) -> None:
        self.kind = kind
        self.is_code = flags & PF_X != 0
        self.offset = offset
        self.address = address
        self.size = size  # in the file
        self.alignment = alignment


class Section:
    def __init__(
        self, name: str, kind: int, flags: int, address: int, offset: int, size: int, link: int
    ) -> None:
        self.name = name
        self.kind = kind
        self.is_code = flags & _SHF_EXECINSTR != 0
        self.is_compressed = flags & _SHF_COMPRESSED != 0
        self.address = address
        self.offset = offset
        self.size = size
        self.link = link


class Elf:
    """An open ELF file. It borrows `fd`, which must stay open. Any read can raise StalledError."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._status = fs.stat(fd)
        self.size = self._status.st_size
        self._checksum: int | None = None
        self._blocks: dict[int, bytes] = {}
        header = self.read(0, _HEADER_64.size)
        if len(header) < _HEADER_64.size or header[:6] not in (b"\x7fELF\1\1", b"\x7fELF\2\1"):
            raise NotElfError("not a little-endian ELF file")
        self.word_size = 4 * header[4]
        fields = (_HEADER_64 if self.word_size == 8 else _HEADER_32).unpack_from(header)
        self.machine: int = fields[0]
        self.entry: int = fields[1]
        self.segments = self._read_segments(offset=fields[2], count=min(fields[5], _MAX_SEGMENTS))
        self.sections = self._read_sections(
            offset=fields[3], count=fields[7], names_index=fields[8]
        )
        self._loads = [segment for segment in self.segments if segment.kind == PT_LOAD]
        # The last section of a name wins: in a .dwo, GCC puts type units before the main unit.
        self._by_name = {s.name: s for s in self.sections if s.kind != SHT_NOBITS}
        self.build_id = self._find_build_id()

    def remember_content(self) -> "Elf":
        """Takes a checksum, so that `is_rewritten` stays false after touch, chmod, mv or rm."""
        self._checksum = self._content_checksum()
        return self

    def is_rewritten(self) -> bool:
        status = fs.status_of(self.fd)
        if status is None or status.st_size != self.size:
            return True
        if fs.version_of(status) == fs.version_of(self._status):
            return False
        self._blocks.clear()
        is_written = os.path.samestat(status, self._status) and (
            status.st_mtime_ns != self._status.st_mtime_ns
        )
        if is_written and not self.build_id and self.size > 2 * _CHECKSUMMED_BYTES:
            return True
        if self._find_build_id() != self.build_id or self._content_checksum() != self._checksum:
            return True
        self._status = status
        return False

    def read(self, offset: int, size: int) -> bytes:
        """Reads by file offset. The result is shorter where the file ends."""
        if not 0 <= offset < self.size or not 0 < size <= MAX_TABLE_BYTES:
            return b""
        size = min(size, self.size - offset)
        try:
            return os.pread(self.fd, size, offset)
        except OSError as error:
            return self._read_guarded(offset, size) if error.errno == errno.EBADF else b""

    def read_at(self, address: int, size: int) -> bytes:
        """Reads by link address. The result is shorter where the segment ends."""
        segment = self.segment_at(address)
        if segment is None:
            return b""
        skipped = address - segment.address
        return self.read(segment.offset + skipped, min(size, segment.size - skipped))

    def read_string(self, table: Section, offset: int) -> str:
        text = self.read(table.offset + offset, min(_USUAL_STRING_BYTES, table.size - offset))
        if text.find(b"\0") < 0:
            text = self.read(table.offset + offset, min(_MAX_STRING_BYTES, table.size - offset))
        return c_string(text)

    def crc32(self, offset: int, size: int, crc: int = 0) -> int:
        """Reads in pieces, since a large buffer costs a page fault for each of its pages."""
        end = min(offset + size, self.size)
        for start in range(offset, end, _CHECKSUM_PIECE_BYTES):
            crc = fast_zlib.crc32(self.read(start, min(_CHECKSUM_PIECE_BYTES, end - start)), crc)
        return crc

    def segment(self, kind: int) -> Segment | None:
        for segment in self.segments:
            if segment.kind == kind and segment.size:
                return segment
        return None

    def segment_at(self, address: int) -> Segment | None:
        for segment in self._loads:
            if segment.address <= address < segment.address + segment.size:
                return segment
        return None

    def code_segments(self) -> list[Segment]:
        return [segment for segment in self._loads if segment.is_code]

    def link_address(self, offset: int) -> int | None:
        """Converts a file offset. Segments may share a page, so a mapping does not decide it."""
        for segment in self._loads:
            if segment.offset <= offset < segment.offset + segment.size:
                return segment.address + offset - segment.offset
        return None

    def section(self, name: str) -> Section | None:
        return self._by_name.get(name)

    def code_section_at(self, address: int) -> Section | None:
        for section in self.sections:
            if section.is_code and section.address <= address < section.address + section.size:
                return section
        return None

    def linked_section(self, section: Section) -> Section | None:
        return self.sections[section.link] if 0 < section.link < len(self.sections) else None

    def _read_guarded(self, offset: int, size: int) -> bytes:
        """Reads through a worker process. Small reads share a block, to save round trips."""
        start = offset & -_BLOCK_BYTES
        try:
            if offset + size > start + _BLOCK_BYTES:
                return fs.read(self.fd, size, offset)
            if start not in self._blocks:
                if len(self._blocks) == _MAX_BLOCKS:
                    del self._blocks[next(iter(self._blocks))]
                self._blocks[start] = fs.read(self.fd, _BLOCK_BYTES, start)
        except StalledError:
            raise
        except OSError:
            return b""
        return self._blocks[start][offset - start : offset - start + size]

    def _content_checksum(self) -> int:
        """Covers both ends, which have the headers and symbols. A build id may not cover names."""
        size = _CHECKSUMMED_WITH_BUILD_ID_BYTES if self.build_id else _CHECKSUMMED_BYTES
        return self.crc32(max(self.size - size, size), size, self.crc32(0, size))

    def _read_table(self, layout: Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        table = self.read(offset, count * layout.size)
        return list(layout.iter_unpack(table)) if len(table) == count * layout.size else []

    def _read_segments(self, offset: int, count: int) -> list[Segment]:
        if self.word_size == 8:
            return [Segment(*row) for row in self._read_table(_SEGMENT_64, offset, count)]
        rows = self._read_table(_SEGMENT_32, offset, count)
        return [Segment(row[0], row[4], row[1], row[2], row[3], row[5]) for row in rows]

    def _read_sections(self, offset: int, count: int, names_index: int) -> list[Section]:
        rows = self._read_table(_SECTION_64 if self.word_size == 8 else _SECTION_32, offset, count)
        if names_index >= len(rows):
            return []
        names = self.read(rows[names_index][4], min(rows[names_index][5], _MAX_SECTION_NAMES_BYTES))
        return [Section(c_string(names[name : name + 64]), *fields) for name, *fields in rows]

    def _find_build_id(self) -> str:
        # Sections come first, since the segments of a debug file describe another file.
        ranges = [(s.offset, s.size) for s in self.sections if s.kind == SHT_NOTE]
        ranges += [(s.offset, s.size) for s in self.segments if s.kind == PT_NOTE]
        for offset, size in ranges[:_MAX_NOTE_TABLES]:
            if build_id := build_id_in(self.read(offset, min(size, _MAX_NOTES_BYTES))):
                return build_id
        return ""


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    end = data.find(b"\0")
    return (data[:end] if end >= 0 else data).decode("utf-8", "backslashreplace")


def build_id_in(notes: bytes) -> str:
    position = 0
    while position + _NOTE.size <= len(notes):
        owner_size, size, kind = _NOTE.unpack_from(notes, position)
        owner = position + _NOTE.size
        content = owner + (owner_size + 3) // 4 * 4
        if kind == _NT_GNU_BUILD_ID and notes[owner:content] == b"GNU\0":
            return notes[content : content + size].hex()
        position = content + (size + 3) // 4 * 4
    return ""


def open_program(path: str, fd: int) -> tuple[Elf, Arch]:
    """Opens a program or library that the user has named. Raises ProfilerError."""
    try:
        elf = Elf(fd)
    except BadFileError as error:
        raise ProfilerError(f"{path} is {error}: give a program or a shared library") from None
    arch = BY_ELF_MACHINE.get(elf.machine)
    if arch is None or arch.word_size != elf.word_size:
        known = ", ".join(arch.name for arch in ARCHES)
        raise ProfilerError(f"{path} is for another CPU: ebpfprof supports {known}")
    segments = elf.code_segments()
    if not any(segment.size for segment in segments):
        raise ProfilerError(f"{path} contains no code to load: give the linked program or library")
    if any(segment.offset + segment.size > elf.size for segment in segments):
        raise ProfilerError(f"{path} is truncated: copy it again")
    return elf, arch
