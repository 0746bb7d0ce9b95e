"""The CIEs and FDEs of .eh_frame and .debug_frame, and their index by address.

pyelftools parses a whole table before it returns any entry, which takes 0.3 s for glibc's. A
recording needs few of a file's entries, so this reads only those. The tests compare the two.
"""

# Compiled with mypyc.

from collections.abc import Iterator
from struct import pack
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.compression import debug_section, section_content
from ebpfprof.binary.elf import PT_GNU_EH_FRAME, BadFileError, Elf, Segment
from ebpfprof.binary.function_index import ROW_BYTES, FunctionIndex
from ebpfprof.binary.reader import DWARF64_ESCAPE, ByteReader
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64

# DW_EH_PE encodings of pointers.
_PE_OMIT: Final = 0xFF
_PE_FORMAT: Final = 0x0F
_PE_SIGNED: Final = 0x08
_PE_BASE: Final = 0x70
_PE_PCREL: Final = 0x10
_PE_DATAREL: Final = 0x30
_PE_DATAREL_SDATA4: Final = 0x3B  # what all linkers use for the index in .eh_frame_hdr

_USUAL_ENTRY_BYTES: Final = 256
_NO_END: Final = 1 << 62  # without section headers, a zero length ends the table

# Entries can overlap, lie in a sparse file's hole or be compressed, so its size limits nothing.
_MAX_HEADER_BYTES: Final = 32
_MAX_INDEX_BYTES: Final = 32 << 20
_MAX_ENTRY_BYTES: Final = 1 << 20
_MAX_CIE_BYTES: Final = 1024
_MAX_CACHED_CIES: Final = 1024
_MAX_CACHED_BYTES: Final = 64 << 20
_MAX_SCANNED_BYTES: Final = 256 << 20
MAX_SCANNED_ENTRIES: Final = 1 << 20


@mypyc_attr(acyclic=True)
class CfiReader(ByteReader):
    """Also reads encoded pointers. `address` is the link address of the first byte."""

    def __init__(self, data: bytes, address: int, word_size: int) -> None:
        super().__init__(data, 0)
        self.address = address
        self.word_size = word_size

    def current_address(self) -> int:
        return self.address + int(self.position())

    def end_address(self) -> int:
        return self.address + int(self.size)

    def rest(self) -> bytes:
        return self.take(self.size - self.position())

    def pointer(self, encoding: int, data_base: int = 0) -> int:
        here = self.current_address()
        is_signed, width, base = encoding & _PE_SIGNED, encoding & 7, encoding & _PE_BASE
        if width > 4 or base not in (0, _PE_PCREL, _PE_DATAREL):
            raise BadFileError(f"unknown pointer encoding {encoding:#x}")
        if width == 1:
            value = int(self.sleb() if is_signed else self.uleb())
        else:
            size = 1 << width - 1 if width else self.word_size
            value = self.signed(size) if is_signed else self.unsigned(size)
        if base == _PE_PCREL:  # an unsigned distance leads backwards by wrapping around
            return here + value if is_signed else (here + value) % (1 << 8 * self.word_size)
        return data_base + value if base == _PE_DATAREL else value


class Cie:
    """A common information entry: what a group of FDEs shares."""

    def __init__(self, code_alignment: i64, data_alignment: i64, return_register: i64) -> None:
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
    """A frame description entry. It covers the link addresses from `start` up to `end`."""

    def __init__(
        self, start: int, end: int, cie: Cie, instructions: bytes, instructions_address: int
    ) -> None:
        self.start = start
        self.end = end
        self.cie = cie
        self.instructions = instructions
        self.instructions_address = instructions_address


class FrameTable:
    """Finds FDEs by address. Raises BadFileError when it reads a damaged part of the table."""

    def __init__(self, word_size: int) -> None:
        self._word_size = word_size
        self._cies: dict[int, Cie] = {}
        self._fdes: IntMap[Fde] = IntMap()  # by row of the index
        self._index: FunctionIndex | None = None
        self._is_truncated = False
        self._cached_bytes = 0

    def find(self, address: int) -> Fde | None:
        index = self.index()
        row = index.last_row_up_to(address)
        if row >= 0:
            fde = self._fdes.get(row)
            if fde is None:
                if self._cached_bytes > _MAX_CACHED_BYTES:
                    raise BadFileError("its entries take too much memory")
                fde = self._fde(index.entry(row))
                self._fdes.put(row, fde)
                self._cached_bytes += len(fde.instructions)
            if fde.start <= address < fde.end:
                return fde
        if self._is_truncated:
            raise BadFileError("the entry may be in the damaged part of the table")
        return None

    def index(self) -> FunctionIndex:
        if self._index is None:
            self._index = self._read_index()
        return self._index

    def footprint(self) -> int:
        """The approximate memory use, in bytes."""
        return (len(self._index.rows) if self._index else 0) + self._cached_bytes

    def after(self, fde: Fde) -> Fde:
        """The next FDE in the table's own order, which is the compiler's and not by address."""
        position = fde.instructions_address + len(fde.instructions)
        if self._cie_position(entry := self._entry(position)) is None:
            position = entry.end_address()
        return self._fde(position)

    def entries(self) -> Iterator[Fde | None]:
        """Yields None for each damaged FDE, and once more if the table is truncated."""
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
        if self._is_truncated:
            yield None

    def _read(self, position: int, size: int) -> bytes:
        raise NotImplementedError

    def _read_index(self) -> FunctionIndex:
        raise NotImplementedError

    def _cie_position(self, entry: CfiReader) -> int | None:
        """Reads the CIE pointer, in the form of .eh_frame. None if the entry is itself a CIE."""
        here, distance = entry.current_address(), entry.unsigned(4)
        return here - distance if distance else None

    def _scan(self, start: int, end: int, function_base: int) -> FunctionIndex:
        """Builds an index by reading all entries."""
        rows: list[tuple[int, int]] = []
        position, count = start, 0
        try:
            while position < end and not (entry := self._entry(position)).at_end():
                count += 1
                if count > MAX_SCANNED_ENTRIES or position - start > _MAX_SCANNED_BYTES:
                    raise BadFileError("the table is too large to read without an index")
                if self._cie_position(entry) is not None:
                    fde = self._fde(position)
                    # Linkers leave the entries of discarded functions at address zero.
                    if 0 < fde.start < fde.end and abs(fde.start - function_base) < 1 << 31:
                        rows.append((fde.start - function_base, position - start))
                position = entry.end_address()
        except BadFileError:
            self._is_truncated = True
        return FunctionIndex(
            b"".join([pack("<ii", *row) for row in sorted(rows)]), function_base, start
        )

    def _entry(self, position: int) -> CfiReader:
        """A reader of one entry, positioned after its length."""
        data = self._read(position, _USUAL_ENTRY_BYTES)
        header = ByteReader(data)
        length = header.unsigned(4)
        if length == DWARF64_ESCAPE:
            length = header.unsigned(8)
        size = int(header.position()) + length
        if len(data) < size <= _MAX_ENTRY_BYTES:
            data = self._read(position, size)
        if len(data) < size:
            raise BadFileError("an entry runs past the end of its table")
        entry = CfiReader(data[:size], position, self._word_size)
        entry.seek(header.position())
        return entry

    def _fde(self, position: int) -> Fde:
        entry = self._entry(position)
        cie = self._cie(self._cie_position(entry))
        start = entry.pointer(cie.pointer_encoding)
        size = entry.pointer(cie.pointer_encoding & _PE_FORMAT)
        if cie.has_augmentation_data:
            entry.block()
        instructions_address = entry.current_address()
        return Fde(start, start + size, cie, entry.rest(), instructions_address)

    def _cie(self, position: int | None) -> Cie:
        if position is None:
            raise BadFileError("the index points at a CIE")
        if position not in self._cies:
            entry = self._entry(position)
            if self._cie_position(entry) is not None or entry.size > _MAX_CIE_BYTES:
                raise BadFileError("an FDE does not point at a CIE")
            if len(self._cies) == _MAX_CACHED_CIES:
                self._cies.clear()
            self._cies[position] = _parse_cie(entry)
        return self._cies[position]


def _parse_cie(entry: CfiReader) -> Cie:
    version = entry.byte()
    if version not in (1, 3, 4):
        raise BadFileError(f"a CIE has version {version}")
    augmentation = entry.string().decode("latin-1")
    if version == 4:
        entry.take(2)  # the sizes of addresses and of segment selectors
    cie = Cie(entry.uleb(), entry.sleb(), entry.byte() if version == 1 else entry.uleb())
    cie.word_size = entry.word_size
    cie.has_augmentation_data = augmentation.startswith("z")
    if augmentation not in ("", "S") and not cie.has_augmentation_data:
        raise BadFileError(f"unknown augmentation {augmentation!r}")

    data = CfiReader(entry.block() if cie.has_augmentation_data else b"", 0, entry.word_size)
    for letter in augmentation:
        if letter == "R":
            cie.pointer_encoding = data.byte()
        elif letter == "S":
            cie.is_signal_frame = True
        elif letter == "L":  # the LSDA and the personality routine serve only exceptions
            cie.has_landing_pads = True
            data.byte()
        elif letter == "P":
            data.pointer(data.byte() & _PE_FORMAT)
    cie.instructions = entry.rest()
    return cie


class EhFrame(FrameTable):
    """The .eh_frame of an ELF file. Positions are link addresses."""

    def __init__(self, elf: Elf, header: Segment | None) -> None:
        super().__init__(elf.word_size)
        self._elf = elf
        self._header = header
        section = elf.section(".eh_frame")
        self._start = section.address if section else 0
        self._end = section.address + section.size if section else _NO_END

    def _read(self, position: int, size: int) -> bytes:
        return self._elf.read_at(position, min(size, self._end - position))

    def _read_index(self) -> FunctionIndex:
        start = self._start
        if self._header is not None:
            base = self._header.address
            header = CfiReader(self._elf.read_at(base, _MAX_HEADER_BYTES), base, self._word_size)
            version, start_encoding, count_encoding, table_encoding = header.take(4)
            if version != 1:
                raise BadFileError(f".eh_frame_hdr has version {version}")
            start = header.pointer(start_encoding, base)
            if count_encoding != _PE_OMIT and table_encoding == _PE_DATAREL_SDATA4:
                size = header.pointer(count_encoding, base) * ROW_BYTES
                rows_address = header.current_address()
                if rows_address + size <= base + self._header.size:
                    rows = self._elf.read_at(rows_address, min(size, _MAX_INDEX_BYTES))
                    self._is_truncated = len(rows) < size
                    return FunctionIndex(rows, base, base)
        return self._scan(start, self._end, start)  # static programs have no index


class InMemoryTable(FrameTable):
    """A table that is in memory as a whole, such as a JIT compiler's .eh_frame."""

    def __init__(self, data: bytes, address: int, word_size: int) -> None:
        super().__init__(word_size)
        self._data = data
        self._start = address

    def _read(self, position: int, size: int) -> bytes:
        offset = position - self._start
        return self._data[offset : offset + size] if offset >= 0 else b""

    def _read_index(self) -> FunctionIndex:
        return self._scan(self._start, self._start + len(self._data), self._start)


class DebugFrame(InMemoryTable):
    """A .debug_frame. It has no index and may be compressed, so it is read whole.

    Positions are offsets from its start. Its file does not need to stay open.
    """

    def __init__(self, content: bytes | None, word_size: int, code_start: int) -> None:
        super().__init__(content or b"", 0, word_size)
        self._code_start = code_start
        self._is_truncated = content is None

    def footprint(self) -> int:
        return super().footprint() + len(self._data)

    def _cie_position(self, entry: CfiReader) -> int | None:
        size = 4 if entry.position() == 4 else 8  # 64-bit DWARF has a longer length before it
        position = entry.unsigned(size)
        return None if position == (1 << 8 * size) - 1 else position

    def _read_index(self) -> FunctionIndex:
        return self._scan(0, len(self._data), self._code_start)


def eh_frame(elf: Elf) -> EhFrame | None:
    header, section = elf.segment(PT_GNU_EH_FRAME), elf.section(".eh_frame")
    # ARM's linker leaves a section that contains only the terminator.
    return EhFrame(elf, header) if header or (section and section.size > 4) else None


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
