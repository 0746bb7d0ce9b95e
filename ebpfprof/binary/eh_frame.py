""".eh_frame, read an entry at a time through the index that the linker made."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.cursor import POINTER_OMITTED, Cursor
from ebpfprof.binary.elf import PT_GNU_EH_FRAME, BadFileError, Elf, Segment
from ebpfprof.binary.frame_table import INDEX_ROW_BYTES, FrameTable, Index

_SORTED_TABLE_ENCODING: Final = 0x3B  # what all linkers write
_MAX_HEADER_BYTES: Final = 32
_MAX_INDEX_BYTES: Final = 32 << 20
_NO_END: Final = 1 << 62  # without section headers, a zero length ends the table


class EhFrame(FrameTable):
    """Positions in it are link addresses."""

    def __init__(self, elf: Elf, header: Segment | None) -> None:
        super().__init__(elf.word_size)
        self._elf = elf
        self._header = header
        section = elf.section(".eh_frame")
        self._start = section.address if section else 0
        self._end = section.address + section.size if section else _NO_END

    def _read(self, position: int, size: int) -> bytes:
        return self._elf.read_at(position, min(size, self._end - position))

    def _cie_position(self, entry: Cursor) -> int | None:
        return _cie_position(entry)

    def _read_index(self) -> Index:
        start = self._start
        if self._header is not None:
            base = self._header.address
            header = Cursor(self._elf.read_at(base, _MAX_HEADER_BYTES), base, self._elf.word_size)
            version, start_encoding, count_encoding, table_encoding = header.take(4)
            if version != 1:
                raise BadFileError(f".eh_frame_hdr has version {version}")
            start = header.pointer(start_encoding, base)
            if count_encoding != POINTER_OMITTED and table_encoding == _SORTED_TABLE_ENCODING:
                size = header.pointer(count_encoding, base) * INDEX_ROW_BYTES
                if size <= self._header.size - header.position:
                    rows = self._elf.read_at(base + header.position, min(size, _MAX_INDEX_BYTES))
                    self._is_cut = len(rows) < size
                    return Index(rows, base, base)
        return self._scan(start, self._end, start)  # as in static programs


class LooseEhFrame(FrameTable):
    """One that lies in no ELF file, as a JIT compiler's does."""

    def __init__(self, data: bytes, address: int, word_size: int) -> None:
        super().__init__(word_size)
        self._data = data
        self._start = address

    def _read(self, position: int, size: int) -> bytes:
        offset = position - self._start
        return self._data[offset : offset + size] if offset >= 0 else b""

    def _cie_position(self, entry: Cursor) -> int | None:
        return _cie_position(entry)

    def _read_index(self) -> Index:
        return self._scan(self._start, self._start + len(self._data), self._start)


def _cie_position(entry: Cursor) -> int | None:
    here, distance = entry.address + entry.position, entry.unsigned(4)
    return here - distance if distance else None


def eh_frame(elf: Elf) -> EhFrame | None:
    header, section = elf.segment(PT_GNU_EH_FRAME), elf.section(".eh_frame")
    # ARM's linker leaves a section that holds only the terminator.
    return EhFrame(elf, header) if header or (section and section.size > 4) else None
