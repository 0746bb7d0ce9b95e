"""Symbols for those who come back with a few more addresses, again and again."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Final

from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import Symbols
from ebpfprof.binary.symtab import Symbol, SymbolTable

_ROW_BYTES: Final = 25
_MAX_SIZE: Final = (1 << 32) - 1
_LOCAL: Final = 1
_THUMB: Final = 2


class IndexedSymbols(Symbols):
    """The tables are read once, at the first look-up. Names stay in the file."""

    def __init__(
        self, elf: Elf, debug: Elf | None, debug_files: DebugFiles, parse_budget: ParseBudget
    ) -> None:
        super().__init__(elf, debug, debug_files, parse_budget)
        self._indexes: list[_Index] = []

    def footprint(self) -> int:
        return sum(len(index) for index in self._indexes) * _ROW_BYTES

    def _candidates(self, addresses: list[int]) -> Iterator[Symbol]:
        if not self._indexes:
            self._indexes = [_Index(table, self._parse_budget) for table in self._tables]
        for index in self._indexes:
            yield from index.around(addresses)


class _Index:
    """A table's code symbols in the order of their starts, a column to each array."""

    def __init__(self, table: SymbolTable, parse_budget: ParseBudget) -> None:
        self._table = table
        self._parse_budget = parse_budget
        starts, sizes, names, flags = array("Q"), array("I"), array("I"), array("B")
        files = array("I")
        for symbol in table.code_symbols(parse_budget):
            parse_budget.keep(_ROW_BYTES)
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
        # How far beyond each start that symbol reaches, or any that lies before it.
        self._reaches = array("I")
        end = 0
        for start, size in zip(self._starts, self._sizes, strict=True):
            end = max(end, start + size)
            self._reaches.append(end - start)

    def __len__(self) -> int:
        return len(self._starts)

    def around(self, addresses: list[int]) -> list[Symbol]:
        """For each address the nearest below it and the nearest that cover it, with aliases."""
        rows: set[int] = set()
        for address in addresses:
            nearest = bisect_right(self._starts, address) - 1
            if nearest >= 0:
                rows.update(self._aliases(nearest), self._aliases(self._cover(address, nearest)))
        return [self._symbol(row) for row in sorted(rows)]

    def _cover(self, address: int, nearest: int) -> int:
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
