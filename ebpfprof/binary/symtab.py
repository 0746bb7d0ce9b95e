"""Symbol tables, searched for many addresses in one pass.

A profile names a few thousand addresses out of up to millions of symbols, so the
addresses are sorted and the table streams past them.
"""

from bisect import bisect_left
from collections.abc import Iterator
from struct import Struct
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.elf import MAX_TABLE_BYTES, SHT_DYNSYM, SHT_SYMTAB, Elf, Section

_SYMBOL_32: Final = Struct("<IIIBxH")
_SYMBOL_64: Final = Struct("<IBxHQQ")
_SYMBOLS_PER_READ: Final = 8192
_STT_NOTYPE: Final = 0
_STT_FUNC: Final = 2
_STT_GNU_IFUNC: Final = 10
_STB_LOCAL: Final = 0
_MAPPING_SYMBOLS: Final = ("$a", "$t", "$x", "$d")
_ADDRESS_LIMIT: Final = (1 << 64) - 1


class Symbol:
    def __init__(self, start: int, size: int, is_local: bool, name_offset: int) -> None:
        self.start = start
        self.size = size  # 0 for a label, as assembly without .size gives
        self.is_local = is_local
        self.name_offset = name_offset
        self.is_thumb = False
        self.name = ""  # read once the symbol is wanted


class SymbolTable:
    def __init__(self, elf: Elf, table: Section, strings: Section) -> None:
        self._elf = elf
        self._table = table
        self._strings = strings
        self._layout = _SYMBOL_64 if elf.word_size == 8 else _SYMBOL_32
        self.is_complete = table.kind == SHT_SYMTAB  # else it has the exported ones alone

    def name_by_index(self, index: int) -> str:
        row = self._elf.read(self._table.offset + index * self._layout.size, 4)
        return self._name(int.from_bytes(row, "little"))

    def lookup(self, addresses: list[int]) -> list[Symbol | None]:
        """For each sorted address: the symbol that covers it, else a label right below it."""
        count = len(addresses)
        covering: list[list[Symbol] | None] = [None] * count
        below: list[list[Symbol] | None] = [None] * count
        for symbol in self._code_symbols():
            index = bisect_left(addresses, symbol.start)
            if index < count:
                below[index] = _nearest(below[index], symbol)
            while index < count and addresses[index] < symbol.start + symbol.size:
                covering[index] = _nearest(covering[index], symbol)
                index += 1

        found: list[Symbol | None] = []
        labels: list[Symbol] | None = None
        for index in range(count):
            if nearest := below[index]:
                labels = None if any(symbol.size for symbol in nearest) else nearest
            aliases = covering[index] or labels
            found.append(self._best_alias(aliases) if aliases else None)
        return found

    def function_bounds(self) -> list[tuple[int, int]]:
        """Starts, with their Thumb bit, and ends."""
        return [
            (symbol.start | symbol.is_thumb, min(symbol.start + symbol.size, _ADDRESS_LIMIT))
            for symbol in self._code_symbols()
            if symbol.size
        ]

    def _code_symbols(self) -> Iterator[Symbol]:
        in_code = {index for index, section in enumerate(self._elf.sections) if section.is_code}
        is_64_bit = self._elf.word_size == 8
        arch = BY_ELF_MACHINE.get(self._elf.machine)
        thumb_bit = 1 if arch and arch.instruction_set_flag else 0
        for row in self._rows():
            if is_64_bit:
                name, info, section, value, size = row
            else:
                name, value, size, info, section = row
            if info & 0xF in (_STT_FUNC, _STT_NOTYPE, _STT_GNU_IFUNC) and section in in_code:
                symbol = Symbol(value & ~thumb_bit, size, info >> 4 == _STB_LOCAL, name)
                symbol.is_thumb = value & thumb_bit != 0
                yield symbol

    def _rows(self) -> Iterator[tuple[int, ...]]:
        step = _SYMBOLS_PER_READ * self._layout.size
        end = min(self._table.offset + self._table.size, self._elf.size)
        for offset in range(self._table.offset, end, step):
            rows = self._elf.read(offset, min(step, end - offset))
            yield from self._layout.iter_unpack(rows[: len(rows) - len(rows) % self._layout.size])

    def _best_alias(self, aliases: list[Symbol]) -> Symbol | None:
        for symbol in aliases:
            symbol.name = symbol.name or self._name(symbol.name_offset)
        best = min(aliases, key=_rank) if len(aliases) > 1 else aliases[0]
        return best if best.name else None

    def _name(self, offset: int) -> str:
        name = self._elf.read_string(self._strings, offset)
        # Assemblers mark code and data with $a, $t, $x and $d, and RISC-V's keeps local labels.
        is_mark = name.startswith((".L", "$xrv")) or name.partition(".")[0] in _MAPPING_SYMBOLS
        return "" if is_mark else name.partition("@")[0]


def _nearest(aliases: list[Symbol] | None, symbol: Symbol) -> list[Symbol]:
    if aliases is None or symbol.start > aliases[0].start:
        return [symbol]
    if symbol.start == aliases[0].start:
        aliases.append(symbol)
    return aliases


def _rank(symbol: Symbol) -> tuple[bool, bool, int, int, str]:
    """Puts first the name that people write: `read`, not `__read` or `__GI___libc_read`."""
    name = symbol.name
    return not name, symbol.is_local, len(name) - len(name.lstrip("_")), len(name), name


def symbol_table(elf: Elf, section: Section) -> SymbolTable | None:
    strings = elf.linked_section(section)
    if section.kind not in (SHT_SYMTAB, SHT_DYNSYM) or section.size > MAX_TABLE_BYTES:
        return None
    return SymbolTable(elf, section, strings) if strings else None


def best_symbol_table(elf: Elf, debug: Elf | None) -> SymbolTable | None:
    """A .symtab holds all that .dynsym does."""
    files = [debug, elf] if debug else [elf]
    tables = [table for file in files for s in file.sections if (table := symbol_table(file, s))]
    return max(tables, key=lambda table: table.is_complete) if tables else None
