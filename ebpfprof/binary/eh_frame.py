"""Finding the .eh_frame entry for an address, without reading the others."""

from collections.abc import Iterator
from struct import pack
from typing import Final

from ebpfprof.binary.cursor import POINTER_FORMAT, POINTER_OMITTED, Cursor
from ebpfprof.binary.elf import PT_GNU_EH_FRAME, BadFileError, Elf
from ebpfprof.native import i64, read_i32_le

# What all linkers write: sorted pairs (function, entry) of 32-bit distances from the header.
_SORTED_TABLE_ENCODING: Final = 0x3B
_PAIR_BYTES: Final = 8
_MAX_HEADER_BYTES: Final = 32
_EXTENDED_LENGTH: Final = 0xFFFFFFFF
_USUAL_ENTRY_BYTES: Final = 256
_MAX_ENTRY_BYTES: Final = 1 << 20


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
        self.instructions = b""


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


class EhFrame:
    """Raises BadFileError wherever the table turns out to be damaged."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self._cies: dict[int, Cie] = {}
        self._fdes: dict[int, Fde] = {}
        self._index: bytes | None = None
        self._index_base = 0
        self._is_cut = False
        self._section = elf.section(".eh_frame")
        headers = [s for s in elf.segments if s.kind == PT_GNU_EH_FRAME and s.size]
        self._header = headers[0] if headers else None
        self.exists = self._header is not None or self._section is not None

    def find(self, address: int) -> Fde | None:
        if self._index is None:
            self._index = self._read_index()
        row = _last_row_up_to(self._index, address - self._index_base)
        if row >= 0:
            fde = self._fdes.get(row)
            if fde is None:
                distance = read_i32_le(self._index, row * _PAIR_BYTES + 4)
                fde = self._fdes[row] = self._fde(self._index_base + int(distance))
            if fde.start <= address < fde.end:
                return fde
        if self._is_cut:
            raise BadFileError("the entry may lie beyond the damage")
        return None

    def _read_index(self) -> bytes:
        start = self._section.address if self._section else None
        if self._header is not None:
            base = self._index_base = self._header.address
            header = Cursor(self._elf.read_at(base, _MAX_HEADER_BYTES), base, self._elf.word_size)
            version, start_encoding, count_encoding, table_encoding = header.take(4)
            if version != 1:
                raise BadFileError(f".eh_frame_hdr has version {version}")
            start = header.pointer(start_encoding, base)
            if count_encoding != POINTER_OMITTED and table_encoding == _SORTED_TABLE_ENCODING:
                size = header.pointer(count_encoding, base) * _PAIR_BYTES
                if size <= self._header.size - header.position:
                    table = self._elf.read_at(base + header.position, size)
                    self._is_cut = len(table) < size
                    return table
        return b"" if start is None else self._build_index(start)

    def _build_index(self, start: int) -> bytes:
        """Static programs come without one."""
        self._index_base = start
        pairs = sorted(self._scan(start))
        return b"".join([pack("<ii", function, entry) for function, entry in pairs])

    def _scan(self, start: int) -> Iterator[tuple[int, int]]:
        address = start
        end = start + self._section.size if self._section else None
        try:
            while end is None or address < end:
                entry = self._entry(address)
                if entry.at_end():
                    break
                if entry.unsigned(4):  # else a CIE
                    fde = self._fde(address)
                    if fde.start < fde.end and abs(fde.start - start) < 1 << 31:
                        yield fde.start - start, address - start
                address += len(entry.data)
        except BadFileError:
            self._is_cut = True

    def _entry(self, address: int) -> Cursor:
        """A cursor that holds one entry and stands behind its length."""
        entry = Cursor(self._elf.read_at(address, _USUAL_ENTRY_BYTES), address, self._elf.word_size)
        length = entry.unsigned(4)
        if length == _EXTENDED_LENGTH:
            length = entry.unsigned(8)
        size = entry.position + length
        if len(entry.data) < size <= _MAX_ENTRY_BYTES:
            entry.data = self._elf.read_at(address, size)
        section = self._section
        if len(entry.data) < size or (section and address + size > section.address + section.size):
            raise BadFileError("an entry runs past the end of .eh_frame")
        entry.data = entry.data[:size]
        return entry

    def _fde(self, address: int) -> Fde:
        entry = self._entry(address)
        cie_address = address + entry.position - entry.unsigned(4)
        cie = self._cies.get(cie_address)
        if cie is None:
            cie = self._cies[cie_address] = _parse_cie(self._entry(cie_address))
        start = entry.pointer(cie.pointer_encoding)
        size = entry.pointer(cie.pointer_encoding & POINTER_FORMAT)
        if cie.has_augmentation_data:
            entry.block()
        return Fde(start, start + size, cie, entry.data[entry.position :], address + entry.position)


def _last_row_up_to(index: bytes, distance: int) -> i64:
    wanted: i64 = max(-(1 << 32), min(distance, 1 << 32))
    low: i64 = 0
    high: i64 = len(index) // _PAIR_BYTES
    while low < high:
        middle = (low + high) // 2
        if i64(read_i32_le(index, middle * _PAIR_BYTES)) <= wanted:
            low = middle + 1
        else:
            high = middle
    return low - 1


def _parse_cie(entry: Cursor) -> Cie:
    identifier, version = entry.unsigned(4), entry.byte()
    if identifier or version not in (1, 3, 4):
        raise BadFileError("an entry points at something that is no CIE")
    augmentation = entry.string().decode("latin-1")
    if version == 4:
        entry.take(2)  # the sizes of addresses and of segment selectors
    cie = Cie(entry.uleb128(), entry.sleb128(), entry.byte() if version == 1 else entry.uleb128())
    cie.word_size = entry.word_size
    cie.has_augmentation_data = augmentation.startswith("z")
    if augmentation not in ("", "S") and not cie.has_augmentation_data:
        raise BadFileError(f"unknown augmentation {augmentation!r}")

    data = Cursor(entry.block() if cie.has_augmentation_data else b"", 0, entry.word_size)
    for letter in augmentation:
        if letter == "R":
            cie.pointer_encoding = data.byte()
        elif letter == "S":
            cie.is_signal_frame = True
        elif letter == "L":  # exceptions are not our business: skip their tables and routine
            data.byte()
        elif letter == "P":
            data.pointer(data.byte() & POINTER_FORMAT)
    cie.instructions = entry.data[entry.position :]
    return cie
