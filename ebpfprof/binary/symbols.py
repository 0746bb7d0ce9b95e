"""ELF symbol tables, and the search for symbols by address.

A profile needs a few thousand addresses out of up to millions of symbols. So `Symbols` sorts the
addresses and reads each table once, in pieces. `IndexedSymbols` is for repeated searches.
"""

# Compiled with mypyc.

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.dynamic import dynamic_symbols
from ebpfprof.binary.elf import SHT_DYNSYM, SHT_SYMTAB, Elf, Section
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.native import append, i64, read_i32_le, read_i64_le, read_u16_le, vec

_MEMORY_PER_SYMBOL: Final = 64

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
_MAX_MATCHES: Final = 4096
_MAX_NAME_OFFSETS: Final = 1 << 16  # for one name
_MAPPING_SYMBOLS: Final = ("$a", "$t", "$x", "$d")

_MAX_ALIASES: Final = 256
_ADDRESS_LIMIT: Final = (1 << 64) - 1
_I64_LIMIT: Final = 1 << 60

# For IndexedSymbols.
_INDEX_ROW_BYTES: Final = 25
_MAX_SIZE: Final = (1 << 32) - 1
_LOCAL: Final = 1
_THUMB: Final = 2


@mypyc_attr(acyclic=True)
class Symbol:
    def __init__(
        self, table: "SymbolTable", start: int, size: int, is_local: bool, name_offset: int
    ) -> None:
        self.table = table
        self.start = start
        self.size = size  # 0 for a label, such as an assembly function without .size
        self.is_local = is_local
        self.name_offset = name_offset
        self.is_thumb = False
        self.is_typed = True  # an untyped symbol may also label data among the code
        self.is_ifunc = False  # then `start` is its resolver's
        self.file_offset = 0  # in the string table: the name of a local symbol's source file
        self.name = ""  # read on demand


class SymbolTable:
    def __init__(self, elf: Elf, table: Section, strings: Section) -> None:
        self._elf = elf
        self._table = table
        self._strings = strings
        self._row_bytes: i64 = _ROW_BYTES[elf.word_size]
        self._info_at: i64 = _INFO_AT[elf.word_size]
        arch = BY_ELF_MACHINE.get(elf.machine)
        self._thumb_bit: i64 = arch.instruction_set_mask if arch else 0
        self._last_file = (0, "")  # the symbols of one file are usually adjacent

    def name_by_index(self, index: int) -> str:
        row = self._elf.read(self._table.offset + index * int(self._row_bytes), 4)
        return self.name_at(int.from_bytes(row, "little"))

    def code_symbols(
        self, parse_budget: ParseBudget, wanted: "_AddressFilter | None" = None
    ) -> Iterator[Symbol]:
        in_code = bytes([section.is_code for section in self._elf.sections])
        file_offset: i64 = 0
        for rows in self._pieces(parse_budget):
            symbols: list[Symbol] = []
            file_offset = self._scan(rows, in_code, file_offset, wanted, symbols)
            yield from symbols

    def _scan(
        self,
        rows: bytes,
        in_code: bytes,
        file_offset: i64,
        wanted: "_AddressFilter | None",
        symbols: list[Symbol],
    ) -> i64:
        """Appends to `symbols`. Returns the name of the last source file, for the next rows."""
        has_sections, info_at, word_size = 1 in in_code, self._info_at, i64(self._elf.word_size)
        at: i64 = -self._row_bytes
        while (at := at + self._row_bytes) < len(rows):
            info: i64 = rows[at + info_at]
            kind, section = info & 0xF, i64(read_u16_le(rows, at + info_at + 2))
            is_function = kind in (_STT_FUNC, _STT_GNU_IFUNC)
            if kind == _STT_FILE:  # it comes before the local symbols of that file
                file_offset = _word(rows, at, 4)
            if has_sections:
                is_code = section < len(in_code) and in_code[section] != 0
            else:  # only the type shows that a symbol is code
                is_code = is_function and section != _SHN_UNDEF
            if not is_code or not (is_function or kind == _STT_NOTYPE):
                continue
            value = _word(rows, at + word_size, word_size)
            start, size = value & ~self._thumb_bit, _word(rows, at + 2 * word_size, word_size)
            if wanted is not None and wanted.drops(start, size):
                continue
            is_local = info >> 4 == _STB_LOCAL
            symbol = Symbol(self, _unsigned(start), _unsigned(size), is_local, _word(rows, at, 4))
            symbol.is_thumb = value != start
            symbol.is_typed = is_function
            symbol.is_ifunc = kind == _STT_GNU_IFUNC
            if is_local and rows[at + info_at + 1] & _VISIBILITY == _STV_DEFAULT:
                symbol.file_offset = file_offset
            symbols.append(symbol)
        return file_offset

    def strings(self) -> bytes:
        return self._elf.read(self._strings.offset, min(self._strings.size, _MAX_SYMBOLS_BYTES))

    def named_symbols(
        self, parse_budget: ParseBudget, names: list[str] | None = None
    ) -> list[Symbol]:
        """Code symbols with their names. Given `names`, only those and their aliases."""
        strings = self.strings()
        symbols: Iterable[Symbol] = self.code_symbols(parse_budget)
        if names is not None:
            offsets = {offset for name in names for offset in _offsets_of(name, strings)}
            symbols = list(symbols) if offsets else []
            starts = {symbol.start for symbol in symbols if symbol.name_offset in offsets}
            symbols = [symbol for symbol in symbols if symbol.start in starts]
        named = []
        for symbol in symbols:
            end = strings.find(b"\0", symbol.name_offset, symbol.name_offset + _MAX_NAME_BYTES)
            name = strings[symbol.name_offset : max(end, 0)]
            symbol.name = _clean_name(name.decode(errors="backslashreplace"))
            parse_budget.keep(_MEMORY_PER_SYMBOL + len(name))
            if symbol.name:
                named.append(symbol)
        return named

    def find(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        strings = self.strings()
        wanted = {offset: name for name in names for offset in _offsets_of(name, strings)}
        return self._find_offsets(wanted)

    def find_matching(self, pattern: re.Pattern[bytes]) -> dict[str, tuple[int, int]]:
        """Like `find`, for many names in one pass. A match must end at the end of a name."""
        matches = islice(pattern.finditer(self.strings()), _MAX_MATCHES)
        return self._find_offsets({each.start(): each[0].decode("latin-1") for each in matches})

    def _find_offsets(self, wanted: dict[int, str]) -> dict[str, tuple[int, int]]:
        found = {}
        for rows in self._pieces(ParseBudget()) if wanted else ():
            for at in range(0, i64(len(rows)), self._row_bytes):
                name = wanted.get(_word(rows, at, 4))
                if name is not None and self._section(rows, at) != _SHN_UNDEF:
                    found[name] = self._value_and_size(rows, at)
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

    def _value_and_size(self, rows: bytes, at: i64) -> tuple[int, int]:
        size: i64 = self._elf.word_size
        return _unsigned(_word(rows, at + size, size)), _unsigned(_word(rows, at + 2 * size, size))

    def file_name_at(self, offset: int) -> str:
        if offset and offset != self._last_file[0]:
            self._last_file = offset, self._elf.read_string(self._strings, offset)
        return self._last_file[1] if offset else ""

    def name_at(self, offset: int) -> str:
        return _clean_name(self._elf.read_string(self._strings, offset))


def _word(rows: bytes, at: i64, size: i64) -> i64:
    """Only a word of 8 bytes can be negative."""
    return read_i64_le(rows, at) if size == 8 else i64(read_i32_le(rows, at)) & 0xFFFFFFFF


def _unsigned(word: i64) -> int:
    return int(word) if word >= 0 else int(word) + (1 << 64)


class _AddressFilter:
    """Rejects the symbols that cover none of the sorted addresses, before they become objects.

    Such a symbol still ends a label before it, so the last one below each address is noted.
    """

    def __init__(self, addresses: list[int]) -> None:
        terminated = [*[min(address, _I64_LIMIT) for address in addresses], _I64_LIMIT]
        self._addresses = vec[i64](terminated)
        self.last_dropped = vec[i64]([-1] * len(terminated))  # the start, by the address above it
        # A table of the first address in each bucket makes most searches a single step.
        self._low = self._addresses[0]
        self._high = self._addresses[max(len(addresses) - 1, 0)]
        self._shift: i64 = ((int(self._high) - int(self._low)) // len(terminated) >> 2).bit_length()
        self._buckets = vec[i64]()
        for index in range(i64(len(addresses))):
            while len(self._buckets) <= self._addresses[index] - self._low >> self._shift:
                self._buckets = append(self._buckets, index)
        self._buckets = append(self._buckets, len(addresses))

    def drops(self, start: i64, size: i64) -> bool:
        if not (0 <= start < _I64_LIMIT and 0 <= size < _I64_LIMIT):
            return False
        if start > self._high:
            return True
        index = self.first_from(start)
        if size == 0 or self._addresses[index] < start + size:
            return False
        if start > self.last_dropped[index]:
            self.last_dropped[index] = start
        return True

    def first_from(self, start: i64) -> i64:
        """The index of the first address that is not below `start`."""
        if start <= self._low or start > self._high:
            return i64(0) if start <= self._low else len(self._addresses) - 1
        bucket = start - self._low >> self._shift
        low, high = self._buckets[bucket], self._buckets[bucket + 1]
        while low < high:
            middle = (low + high) >> 1
            if self._addresses[middle] < start:
                low = middle + 1
            else:
                high = middle
        return low


def _offsets_of(name: str, strings: bytes) -> list[int]:
    """Where the name is in a string table. Strings share suffixes, so it may start anywhere."""
    matches = re.finditer(re.escape(name.encode()) + b"[\0@]", strings)
    return [match.start() for match in islice(matches, _MAX_NAME_OFFSETS)]


def _clean_name(name: str) -> str:
    """Removes a version suffix. Returns "" for a symbol that names no function."""
    # Assemblers mark code and data with $a, $t, $x and $d, and RISC-V's keeps local labels.
    if name.startswith((".L", "$xrv")):
        return ""
    if name.startswith("$") and name.partition(".")[0] in _MAPPING_SYMBOLS:
        return ""
    return name.partition("@")[0] if "@" in name else name


def symbol_table(elf: Elf, section: Section) -> SymbolTable | None:
    strings = elf.linked_section(section)
    if section.kind not in (SHT_SYMTAB, SHT_DYNSYM) or section.size > _MAX_SYMBOLS_BYTES:
        return None
    return SymbolTable(elf, section, strings) if strings else None


def find_symbols(elf: Elf, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The address and size of each exported symbol in `names`, whether code or data."""
    table = exported_symbols(elf) or first_table(elf, SHT_SYMTAB)
    return table.find(names) if table else {}


def own_symbols(elf: Elf) -> SymbolTable | None:
    """The most complete symbol table in the file itself."""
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


class Symbols:
    """The most complete symbol tables of a file and its debug files."""

    def __init__(self, debug_files: DebugFiles, may_download: bool = False) -> None:
        self.debug_files = debug_files
        self.parse_budget = ParseBudget()
        self.debug_file = debug_files.debug_file(may_download)
        elf = debug_files.elf
        # A .symtab contains everything that the other tables do.
        tables = [first_table(self.debug_file, SHT_SYMTAB) or first_table(elf, SHT_SYMTAB)]
        self.is_complete = tables[0] is not None
        if not self.is_complete:
            tables = [exported_symbols(elf), first_table(debug_files.mini_debug_info(), SHT_SYMTAB)]
        self._tables = [table for table in tables if table]

    def lookup(self, addresses: list[int]) -> list[Symbol | None]:
        """For each sorted address: the symbol that covers it, else a label right below it."""
        count = len(addresses)
        covering: list[list[Symbol] | None] = [None] * count
        below: list[list[Symbol] | None] = [None] * count
        wanted = _AddressFilter(addresses)
        for symbol in self._candidates(addresses, wanted):
            if symbol.start < _I64_LIMIT:
                index = int(wanted.first_from(symbol.start))
            else:
                index = bisect_left(addresses, symbol.start)
            if index < count:
                below[index] = _keep_nearest(below[index], symbol)
            self._cover(addresses, index, symbol, covering)

        found: list[Symbol | None] = []
        labels: list[Symbol] | None = None
        last: list[Symbol] | None = None
        best: Symbol | None = None
        for index in range(count):
            nearest, dropped = below[index], int(wanted.last_dropped[index])
            if nearest and nearest[0].start > dropped:
                labels = None if any(symbol.size for symbol in nearest) else nearest
            elif dropped >= 0:
                labels = None
            aliases = covering[index] or labels
            if aliases is not last:
                last, best = aliases, self._best_alias(aliases) if aliases else None
            found.append(best)
        return found

    def function_bounds(self) -> list[tuple[int, int]]:
        """The start, with its Thumb bit, and the end of each function."""
        bounds = []
        for symbol in self._code_symbols():
            if symbol.size:
                self.parse_budget.keep(_MEMORY_PER_SYMBOL)
                end = min(symbol.start + symbol.size, _ADDRESS_LIMIT)
                bounds.append((symbol.start | symbol.is_thumb, end))
        return bounds

    def may_contain_any(self, words: list[str]) -> bool:
        """Whether any name may contain one of the words. Much cheaper than reading the names."""
        texts = (table.strings() for table in self._tables)
        return any(word.encode() in text for text in texts for word in words)

    def named(self) -> list[Symbol]:
        return [each for table in self._tables for each in table.named_symbols(self.parse_budget)]

    def footprint(self) -> int:
        """The approximate memory use, in bytes."""
        return 0

    def _candidates(self, addresses: list[int], wanted: _AddressFilter) -> Iterator[Symbol]:
        return self._code_symbols(wanted)

    def _code_symbols(self, wanted: _AddressFilter | None = None) -> Iterator[Symbol]:
        for table in self._tables:
            yield from table.code_symbols(self.parse_budget, wanted)

    def _cover(
        self, addresses: list[int], index: int, symbol: Symbol, covering: list[list[Symbol] | None]
    ) -> None:
        """Offers a symbol to the addresses from `index` on. Neighbors share their aliases."""
        old: list[Symbol] | None = None
        new: list[Symbol] | None = None
        while index < len(addresses) and addresses[index] < symbol.start + symbol.size:
            self.parse_budget.tick()
            if new is None or covering[index] is not old:
                old = covering[index]
                new = _keep_nearest(old, symbol)
            covering[index] = new
            index += 1

    def _best_alias(self, aliases: list[Symbol]) -> Symbol | None:
        for symbol in aliases:
            self.parse_budget.tick()
            if not symbol.name:
                symbol.name = symbol.table.name_at(symbol.name_offset)
                self.parse_budget.keep(len(symbol.name))
        best = min(aliases, key=alias_rank) if len(aliases) > 1 else aliases[0]
        return best if best.name else None


def _keep_nearest(aliases: list[Symbol] | None, symbol: Symbol) -> list[Symbol]:
    if aliases is None or symbol.start > aliases[0].start:
        return [symbol]
    if symbol.start == aliases[0].start and len(aliases) < _MAX_ALIASES:
        return [*aliases, symbol]
    return aliases


def alias_rank(symbol: Symbol) -> tuple[bool, bool, int, int, str]:
    """Sorts the public name first: `read`, not `__read` or `__GI___libc_read`."""
    name = symbol.name
    return not name, symbol.is_local, len(name) - len(name.lstrip("_")), len(name), name


class IndexedSymbols(Symbols):
    """Builds an index at the first search. Names stay in the file."""

    def __init__(self, debug_files: DebugFiles, may_download: bool) -> None:
        super().__init__(debug_files, may_download)
        self._indexes: list[_SortedSymbols] = []

    def footprint(self) -> int:
        return sum(len(index) for index in self._indexes) * _INDEX_ROW_BYTES

    def _candidates(self, addresses: list[int], wanted: _AddressFilter) -> Iterator[Symbol]:
        if not self._indexes:
            self._indexes = [_SortedSymbols(table, self.parse_budget) for table in self._tables]
        for index in self._indexes:
            yield from index.around(addresses)


class _SortedSymbols:
    """A table's code symbols, sorted by address, with an array for each field."""

    def __init__(self, table: SymbolTable, parse_budget: ParseBudget) -> None:
        self._table = table
        self._parse_budget = parse_budget
        starts, sizes, names, flags = array("Q"), array("I"), array("I"), array("B")
        files = array("I")
        for symbol in table.code_symbols(parse_budget):
            parse_budget.keep(_INDEX_ROW_BYTES)
            starts.append(symbol.start)
            sizes.append(min(symbol.size, _MAX_SIZE))
            names.append(symbol.name_offset)
            files.append(symbol.file_offset)
            flags.append(_LOCAL * symbol.is_local | _THUMB * symbol.is_thumb)
        order = sorted(range(len(starts)), key=starts.__getitem__)
        self._starts = _in_order(starts, order)
        self._sizes = _in_order(sizes, order)
        self._names = _in_order(names, order)
        self._files = _in_order(files, order)
        self._flags = _in_order(flags, order)
        # For each row, how far past its start that symbol or any earlier one extends.
        self._reaches = array("I")
        end = 0
        for start, size in zip(self._starts, self._sizes, strict=True):
            end = max(end, start + size)
            self._reaches.append(end - start)

    def __len__(self) -> int:
        return len(self._starts)

    def around(self, addresses: list[int]) -> list[Symbol]:
        """The nearest symbols below each address and the nearest that cover it, with aliases."""
        rows: set[int] = set()
        for address in addresses:
            nearest = bisect_right(self._starts, address) - 1
            if nearest >= 0:
                covering = self._covering_row(address, nearest)
                rows.update(self._aliases(nearest), self._aliases(covering))
        return [self._symbol(row) for row in sorted(rows)]

    def _covering_row(self, address: int, nearest: int) -> int:
        """The last row that covers the address, or else `nearest`."""
        if address >= self._starts[nearest] + self._reaches[nearest]:
            return nearest
        row = nearest
        while address >= self._starts[row] + self._sizes[row]:
            self._parse_budget.tick()
            row -= 1
        return row

    def _aliases(self, row: int) -> range:
        self._parse_budget.tick()
        start = self._starts[row]
        return range(bisect_left(self._starts, start), bisect_right(self._starts, start))

    def _symbol(self, row: int) -> Symbol:
        flags, size = self._flags[row], self._sizes[row]
        symbol = Symbol(self._table, self._starts[row], size, flags & _LOCAL != 0, self._names[row])
        symbol.is_thumb = flags & _THUMB != 0
        symbol.file_offset = self._files[row]
        return symbol


def _in_order(column: "array[int]", order: list[int]) -> "array[int]":
    return array(column.typecode, map(column.__getitem__, order))
