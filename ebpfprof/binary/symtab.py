"""ELF symbol tables, read a piece at a time."""

# Compiled with mypyc.

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.dynamic import dynamic_symbols
from ebpfprof.binary.elf import SHT_DYNSYM, SHT_SYMTAB, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

BOUNDS_BYTES: Final = 64

# By word size. The section's index follows two bytes after the info.
_ROW_BYTES: Final = {4: 16, 8: 24}
_INFO_AT: Final = {4: 12, 8: 4}
_SYMBOLS_PER_READ: Final = 8192
_STT_NOTYPE: Final = 0
_STT_FUNC: Final = 2
_STT_FILE: Final = 4
_STT_GNU_IFUNC: Final = 10
_STB_LOCAL: Final = 0
_VISIBILITY: Final = 3
_STV_DEFAULT: Final = 0  # hidden symbols are made local by the linker, and may follow any file
_SHN_UNDEF: Final = 0
_MAX_SYMBOLS_BYTES: Final = 256 << 20
_MAX_NAME_BYTES: Final = 1 << 16
_MAX_PLACES: Final = 1 << 16  # of one name
_MAPPING_SYMBOLS: Final = ("$a", "$t", "$x", "$d")


@mypyc_attr(acyclic=True)
class Symbol:
    def __init__(
        self, table: "SymbolTable", start: int, size: int, is_local: bool, name_offset: int
    ) -> None:
        self.table = table
        self.start = start
        self.size = size  # 0 for a label, as assembly without .size gives
        self.is_local = is_local
        self.name_offset = name_offset
        self.is_thumb = False
        self.is_typed = True  # else it may as well label data among the code
        self.is_ifunc = False  # then `start` is its resolver's
        self.file_offset = 0  # of a local symbol's source file's name, among the strings
        self.name = ""  # read once the symbol is wanted


class SymbolTable:
    def __init__(self, elf: Elf, table: Section, strings: Section) -> None:
        self._elf = elf
        self._table = table
        self._strings = strings
        self._row_bytes: i64 = _ROW_BYTES[elf.word_size]
        self._info_at: i64 = _INFO_AT[elf.word_size]

    def name_by_index(self, index: int) -> str:
        row = self._elf.read(self._table.offset + index * int(self._row_bytes), 4)
        return self.name_at(int.from_bytes(row, "little"))

    def code_symbols(self, parse_budget: ParseBudget) -> Iterator[Symbol]:
        in_code = {index for index, section in enumerate(self._elf.sections) if section.is_code}
        arch = BY_ELF_MACHINE.get(self._elf.machine)
        thumb_bit = arch.instruction_set_mask if arch else 0
        file_offset = 0  # a file's symbol comes before the local symbols of that file
        for rows in self._pieces(parse_budget):
            for at in range(0, i64(len(rows)), self._row_bytes):
                info, section = rows[at + self._info_at], self._section(rows, at)
                kind = info & 0xF
                is_function = kind in (_STT_FUNC, _STT_GNU_IFUNC)
                # With no section headers, only its type tells that a symbol is code.
                is_code = section in in_code if in_code else is_function and section != _SHN_UNDEF
                if is_code and (is_function or kind == _STT_NOTYPE):
                    value, size = self._extent(rows, at)
                    is_local = info >> 4 == _STB_LOCAL
                    symbol = Symbol(self, value & ~thumb_bit, size, is_local, _word(rows, at, 4))
                    symbol.is_thumb = value & thumb_bit != 0
                    symbol.is_typed = is_function
                    symbol.is_ifunc = kind == _STT_GNU_IFUNC
                    if is_local and rows[at + self._info_at + 1] & _VISIBILITY == _STV_DEFAULT:
                        symbol.file_offset = file_offset
                    yield symbol
                elif kind == _STT_FILE:
                    file_offset = _word(rows, at, 4)

    def strings(self) -> bytes:
        return self._elf.read(self._strings.offset, min(self._strings.size, _MAX_SYMBOLS_BYTES))

    def named_symbols(
        self, parse_budget: ParseBudget, names: list[str] | None = None
    ) -> list[Symbol]:
        """With the strings read in one go. Given `names`, only those and their aliases."""
        strings = self.strings()
        symbols: Iterable[Symbol] = self.code_symbols(parse_budget)
        if names is not None:
            offsets = {offset for name in names for offset in _places_of(name, strings)}
            symbols = list(symbols) if offsets else []
            starts = {symbol.start for symbol in symbols if symbol.name_offset in offsets}
            symbols = [symbol for symbol in symbols if symbol.start in starts]
        named = []
        for symbol in symbols:
            end = strings.find(b"\0", symbol.name_offset, symbol.name_offset + _MAX_NAME_BYTES)
            name = strings[symbol.name_offset : max(end, 0)]
            symbol.name = _without_marks(name.decode(errors="backslashreplace"))
            parse_budget.keep(BOUNDS_BYTES + len(name))
            if symbol.name:
                named.append(symbol)
        return named

    def find(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        strings, found = self.strings(), {}
        wanted = {offset: name for name in names for offset in _places_of(name, strings)}
        for rows in self._pieces(ParseBudget()) if wanted else ():
            for at in range(0, i64(len(rows)), self._row_bytes):
                name = wanted.get(_word(rows, at, 4))
                if name is not None and self._section(rows, at) != _SHN_UNDEF:
                    found[name] = self._extent(rows, at)
        return found

    def _pieces(self, parse_budget: ParseBudget) -> Iterator[bytes]:
        row_bytes = int(self._row_bytes)
        step = _SYMBOLS_PER_READ * row_bytes
        end = min(self._table.offset + self._table.size, self._elf.size)
        for offset in range(self._table.offset, end, step):
            parse_budget.tick()
            rows = self._elf.read(offset, min(step, end - offset))
            yield rows[: len(rows) - len(rows) % row_bytes]

    def _section(self, rows: bytes, at: i64) -> int:
        return int(read_u16_le(rows, at + self._info_at + 2))

    def _extent(self, rows: bytes, at: i64) -> tuple[int, int]:
        """The value and the size, which are the second word and the third."""
        size: i64 = self._elf.word_size
        return _word(rows, at + size, size), _word(rows, at + 2 * size, size)

    def file_name_at(self, offset: int) -> str:
        return self._elf.read_string(self._strings, offset) if offset else ""

    def name_at(self, offset: int) -> str:
        return _without_marks(self._elf.read_string(self._strings, offset))


def _word(rows: bytes, at: i64, size: i64) -> int:
    value = int(read_i64_le(rows, at) if size == 8 else i64(read_i32_le(rows, at)))
    return value if value >= 0 else value + (1 << 8 * int(size))


def _places_of(name: str, strings: bytes) -> list[int]:
    """Strings share their tails, so a name may start anywhere."""
    matches = re.finditer(re.escape(name.encode()) + b"[\0@]", strings)
    return [match.start() for match in islice(matches, _MAX_PLACES)]


def _without_marks(name: str) -> str:
    # Assemblers mark code and data with $a, $t, $x and $d, and RISC-V's keeps local labels.
    is_mark = name.startswith((".L", "$xrv")) or name.partition(".")[0] in _MAPPING_SYMBOLS
    return "" if is_mark else name.partition("@")[0]


def symbol_table(elf: Elf, section: Section) -> SymbolTable | None:
    strings = elf.linked_section(section)
    if section.kind not in (SHT_SYMTAB, SHT_DYNSYM) or section.size > _MAX_SYMBOLS_BYTES:
        return None
    return SymbolTable(elf, section, strings) if strings else None


def find_symbols(elf: Elf, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The addresses and sizes of those that the file exports, be they code or data."""
    table = exported_symbols(elf) or first_table(elf, SHT_SYMTAB)
    return table.find(names) if table else {}


def own_symbols(elf: Elf) -> SymbolTable | None:
    """The best table that takes no other file."""
    return first_table(elf, SHT_SYMTAB) or exported_symbols(elf)


def first_table(elf: Elf | None, kind: int) -> SymbolTable | None:
    for section in elf.sections if elf else []:
        if elf and section.kind == kind:
            return symbol_table(elf, section)
    return None


def exported_symbols(elf: Elf) -> SymbolTable | None:
    if table := first_table(elf, SHT_DYNSYM):
        return table
    found = dynamic_symbols(elf, _ROW_BYTES[elf.word_size])
    if found is None or found[0].size > _MAX_SYMBOLS_BYTES:
        return None
    return SymbolTable(elf, found[0], found[1])
