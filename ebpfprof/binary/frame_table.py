"""What .eh_frame and .debug_frame share: their entries, and an index from address to entry."""

# Compiled with mypyc.

from collections.abc import Iterator
from struct import pack
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.compression import debug_section, section_content
from ebpfprof.binary.elf import PT_GNU_EH_FRAME, BadFileError, Elf, Segment
from ebpfprof.binary.reader import POINTER_FORMAT, POINTER_OMITTED, ByteReader
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, read_i32_le

INDEX_ROW_BYTES: Final = 8

_EXTENDED_LENGTH: Final = 0xFFFFFFFF
_USUAL_ENTRY_BYTES: Final = 256
_MAX_ENTRY_BYTES: Final = 1 << 20
# Entries can overlap, lie in a hole or be compressed, so a file's size bounds none of these.
_MAX_CIE_BYTES: Final = 1024
_MAX_CIES: Final = 1024  # that are remembered
_MAX_KEPT_BYTES: Final = 64 << 20
_MAX_SCANNED_BYTES: Final = 256 << 20
MAX_SCANNED_ENTRIES = 1 << 20


class Cie:
    """What a group of functions has in common."""

    def __init__(self, code_alignment: int, data_alignment: int, return_register: int) -> None:
        self.code_alignment = code_alignment
        self.data_alignment = data_alignment
        self.return_register = return_register
        self.word_size = 8
        self.pointer_encoding = 0
        self.has_augmentation_data = False
        self.is_signal_frame = False
        self.has_landing_pads = False
        self.instructions = b""


@mypyc_attr(acyclic=True)
class Fde:
    """One function's entry, which covers the link addresses from `start` up to `end`."""

    def __init__(
        self, start: int, end: int, cie: Cie, instructions: bytes, instructions_address: int
    ) -> None:
        self.start = start
        self.end = end
        self.cie = cie
        self.instructions = instructions
        self.instructions_address = instructions_address


class FdeIndex:
    """Sorted pairs of 32-bit distances: a function's from one base, its entry's from another."""

    def __init__(self, rows: bytes, function_base: int, entry_base: int) -> None:
        self.rows = rows[: len(rows) - len(rows) % INDEX_ROW_BYTES]
        self.function_base = function_base
        self.entry_base = entry_base

    def __len__(self) -> int:
        return len(self.rows) // INDEX_ROW_BYTES

    def entry(self, row: int) -> int:
        return self.entry_base + int(read_i32_le(self.rows, row * INDEX_ROW_BYTES + 4))

    def last_row_up_to(self, address: int) -> int:
        wanted: i64 = max(-(1 << 32), min(address - self.function_base, 1 << 32))
        low: i64 = 0
        high: i64 = len(self.rows) // INDEX_ROW_BYTES
        while low < high:
            middle = (low + high) // 2
            if i64(read_i32_le(self.rows, middle * INDEX_ROW_BYTES)) <= wanted:
                low = middle + 1
            else:
                high = middle
        return low - 1


class FrameTable:
    """Raises BadFileError wherever the table turns out to be damaged."""

    def __init__(self, word_size: int) -> None:
        self._word_size = word_size
        self._cies: dict[int, Cie] = {}
        self._fdes: IntMap[Fde] = IntMap()  # by row
        self._index: FdeIndex | None = None
        self._is_cut = False
        self._room = _MAX_KEPT_BYTES

    def find(self, address: int) -> Fde | None:
        index = self.index()
        row = index.last_row_up_to(address)
        if row >= 0:
            fde = self._fdes.get(row)
            if fde is None:
                if self._room < 0:
                    raise BadFileError("its entries take too much memory")
                fde = self._fde(index.entry(row))
                self._fdes.put(row, fde)
                self._room -= len(fde.instructions)
            if fde.start <= address < fde.end:
                return fde
        if self._is_cut:
            raise BadFileError("the entry may lie beyond the damage")
        return None

    def footprint(self) -> int:
        """Roughly, in bytes."""
        return (len(self._index.rows) if self._index else 0) + _MAX_KEPT_BYTES - self._room

    def after(self, fde: Fde) -> Fde:
        """The next in the table's own order, which is the compiler's and not that of addresses."""
        position = fde.instructions_address + len(fde.instructions)
        if self._cie_position(entry := self._entry(position)) is None:
            position += len(entry.data)
        return self._fde(position)

    def entries(self) -> Iterator[Fde | None]:
        """None for each that is damaged, and once for a rest that cannot be found."""
        try:
            index = self.index()
        except BadFileError:
            yield None
            return
        for row in range(len(index)):
            try:
                fde: Fde | None = self._fde(index.entry(row))
            except BadFileError:
                fde = None
            yield fde
        if self._is_cut:
            yield None

    def _read(self, position: int, size: int) -> bytes:
        raise NotImplementedError

    def _read_index(self) -> FdeIndex:
        raise NotImplementedError

    def _cie_position(self, entry: ByteReader) -> int | None:
        """Reads the field behind an entry's length. None if the entry is itself a CIE."""
        raise NotImplementedError

    def index(self) -> FdeIndex:
        if self._index is None:
            self._index = self._read_index()
        return self._index

    def _scan(self, start: int, end: int, function_base: int) -> FdeIndex:
        """Makes the index that the file lacks."""
        rows: list[tuple[int, int]] = []
        position, count = start, 0
        try:
            while position < end and not (entry := self._entry(position)).at_end():
                count += 1
                if count > MAX_SCANNED_ENTRIES or position - start > _MAX_SCANNED_BYTES:
                    raise BadFileError("it is too large to do without an index")
                if self._cie_position(entry) is not None:
                    fde = self._fde(position)
                    # Linkers leave the entries of discarded functions at address zero.
                    if 0 < fde.start < fde.end and abs(fde.start - function_base) < 1 << 31:
                        rows.append((fde.start - function_base, position - start))
                position += len(entry.data)
        except BadFileError:
            self._is_cut = True
        return FdeIndex(b"".join([pack("<ii", *row) for row in sorted(rows)]), function_base, start)

    def _entry(self, position: int) -> ByteReader:
        """A cursor that holds one entry and stands behind its length."""
        entry = ByteReader(self._read(position, _USUAL_ENTRY_BYTES), position, self._word_size)
        length = entry.unsigned(4)
        if length == _EXTENDED_LENGTH:
            length = entry.unsigned(8)
        size = entry.position + length
        if len(entry.data) < size <= _MAX_ENTRY_BYTES:
            entry.data = self._read(position, size)
        if len(entry.data) < size:
            raise BadFileError("an entry runs past the end of its table")
        entry.data = entry.data[:size]
        return entry

    def _fde(self, position: int) -> Fde:
        entry = self._entry(position)
        cie = self._cie(self._cie_position(entry))
        start = entry.pointer(cie.pointer_encoding)
        size = entry.pointer(cie.pointer_encoding & POINTER_FORMAT)
        if cie.has_augmentation_data:
            entry.block()
        return Fde(
            start, start + size, cie, entry.data[entry.position :], position + entry.position
        )

    def _cie(self, position: int | None) -> Cie:
        if position is None:
            raise BadFileError("the index points at a CIE")
        if position not in self._cies:
            entry = self._entry(position)
            if self._cie_position(entry) is not None or len(entry.data) > _MAX_CIE_BYTES:
                raise BadFileError("an entry points at something that is no CIE")
            if len(self._cies) == _MAX_CIES:
                self._cies.clear()
            self._cies[position] = _parse_cie(entry)
        return self._cies[position]


def _parse_cie(entry: ByteReader) -> Cie:
    version = entry.byte()
    if version not in (1, 3, 4):
        raise BadFileError(f"a CIE has version {version}")
    augmentation = entry.string().decode("latin-1")
    if version == 4:
        entry.take(2)  # the sizes of addresses and of segment selectors
    cie = Cie(entry.uleb128(), entry.sleb128(), entry.byte() if version == 1 else entry.uleb128())
    cie.word_size = entry.word_size
    cie.has_augmentation_data = augmentation.startswith("z")
    if augmentation not in ("", "S") and not cie.has_augmentation_data:
        raise BadFileError(f"unknown augmentation {augmentation!r}")

    data = ByteReader(entry.block() if cie.has_augmentation_data else b"", 0, entry.word_size)
    for letter in augmentation:
        if letter == "R":
            cie.pointer_encoding = data.byte()
        elif letter == "S":
            cie.is_signal_frame = True
        elif letter == "L":  # exceptions are not our business: skip their tables and routine
            cie.has_landing_pads = True
            data.byte()
        elif letter == "P":
            data.pointer(data.byte() & POINTER_FORMAT)
    cie.instructions = entry.data[entry.position :]
    return cie


# MERGED: .eh_frame, read an entry at a time through the index that the linker made.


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

    def _cie_position(self, entry: ByteReader) -> int | None:
        return _cie_position(entry)

    def _read_index(self) -> FdeIndex:
        start = self._start
        if self._header is not None:
            base = self._header.address
            header = ByteReader(
                self._elf.read_at(base, _MAX_HEADER_BYTES), base, self._elf.word_size
            )
            version, start_encoding, count_encoding, table_encoding = header.take(4)
            if version != 1:
                raise BadFileError(f".eh_frame_hdr has version {version}")
            start = header.pointer(start_encoding, base)
            if count_encoding != POINTER_OMITTED and table_encoding == _SORTED_TABLE_ENCODING:
                size = header.pointer(count_encoding, base) * INDEX_ROW_BYTES
                if size <= self._header.size - header.position:
                    rows = self._elf.read_at(base + header.position, min(size, _MAX_INDEX_BYTES))
                    self._is_cut = len(rows) < size
                    return FdeIndex(rows, base, base)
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

    def _cie_position(self, entry: ByteReader) -> int | None:
        return _cie_position(entry)

    def _read_index(self) -> FdeIndex:
        return self._scan(self._start, self._start + len(self._data), self._start)


def _cie_position(entry: ByteReader) -> int | None:
    here, distance = entry.address + entry.position, entry.unsigned(4)
    return here - distance if distance else None


def eh_frame(elf: Elf) -> EhFrame | None:
    header, section = elf.segment(PT_GNU_EH_FRAME), elf.section(".eh_frame")
    # ARM's linker leaves a section that holds only the terminator.
    return EhFrame(elf, header) if header or (section and section.size > 4) else None


# MERGED: .debug_frame, which has no index and may be compressed, and so is read whole.


class DebugFrame(FrameTable):
    """Positions in it are offsets from its start. It does not need its file to stay open."""

    def __init__(self, content: bytes | None, word_size: int, code_start: int) -> None:
        super().__init__(word_size)
        self._content = content or b""
        self._code_start = code_start
        self._is_cut = content is None

    def footprint(self) -> int:
        return super().footprint() + len(self._content)

    def _read(self, position: int, size: int) -> bytes:
        return self._content[position : position + size]

    def _cie_position(self, entry: ByteReader) -> int | None:
        size = 4 if entry.position == 4 else 8  # 64-bit DWARF has a longer length before it
        position = entry.unsigned(size)
        return None if position == (1 << 8 * size) - 1 else position

    def _read_index(self) -> FdeIndex:
        return self._scan(0, len(self._content), self._code_start)


def debug_frame(elf: Elf) -> DebugFrame | None:
    section = debug_section(elf, "frame")
    if section is None:
        return None
    try:
        content = section_content(elf, section)
    except BadFileError:
        content = None
    code_start = min([segment.address for segment in elf.code_segments()], default=0)
    return DebugFrame(content, elf.word_size, code_start)
