"""A file's symbols, searched for many addresses in one pass.

A profile names a few thousand addresses out of up to millions of symbols, so the
addresses are sorted and the table streams past them.
"""

# Compiled with mypyc.

from bisect import bisect_left
from collections.abc import Iterator
from typing import Final

from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.elf import SHT_SYMTAB, Elf
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symtab import BOUNDS_BYTES, Symbol, exported_symbols, first_table
from ebpfprof.native import i64, vec

_MAX_ALIASES: Final = 256
_ADDRESS_LIMIT: Final = (1 << 64) - 1
_SMALL_LIMIT: Final = 1 << 60


class Symbols:
    """The best that a file and its companions have."""

    def __init__(
        self, elf: Elf, debug: Elf | None, debug_files: DebugFiles, parse_budget: ParseBudget
    ) -> None:
        self._parse_budget = parse_budget
        # A .symtab holds all that the others do.
        whole = first_table(debug, SHT_SYMTAB) or first_table(elf, SHT_SYMTAB)
        self.is_complete = whole is not None
        tables = (
            [whole]
            if whole
            else [exported_symbols(elf), first_table(debug_files.mini_debug_info(), SHT_SYMTAB)]
        )
        self._tables = [table for table in tables if table]

    def lookup(self, addresses: list[int]) -> list[Symbol | None]:
        """For each sorted address: the symbol that covers it, else a label right below it."""
        count = len(addresses)
        covering: list[list[Symbol] | None] = [None] * count
        below: list[list[Symbol] | None] = [None] * count
        packed = vec[i64]([min(address, _SMALL_LIMIT) for address in addresses])
        for symbol in self._candidates(addresses):
            is_small = symbol.start < _SMALL_LIMIT
            index = (
                _rank(packed, symbol.start) if is_small else bisect_left(addresses, symbol.start)
            )
            if index < count:
                below[index] = _nearest(below[index], symbol)
            while index < count and addresses[index] < symbol.start + symbol.size:
                self._parse_budget.tick()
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
        bounds = []
        for symbol in self._code_symbols():
            if symbol.size:
                self._parse_budget.keep(BOUNDS_BYTES)
                end = min(symbol.start + symbol.size, _ADDRESS_LIMIT)
                bounds.append((symbol.start | symbol.is_thumb, end))
        return bounds

    def mention_any(self, words: list[str]) -> bool:
        """Whether a name may hold one, which is much cheaper to learn than which name does."""
        texts = (table.strings() for table in self._tables)
        return any(word.encode() in text for text in texts for word in words)

    def named(self) -> list[Symbol]:
        return [each for table in self._tables for each in table.named_symbols(self._parse_budget)]

    def footprint(self) -> int:
        """In bytes."""
        return 0

    def _candidates(self, addresses: list[int]) -> Iterator[Symbol]:
        return self._code_symbols()

    def _code_symbols(self) -> Iterator[Symbol]:
        for table in self._tables:
            yield from table.code_symbols(self._parse_budget)

    def _best_alias(self, aliases: list[Symbol]) -> Symbol | None:
        for symbol in aliases:
            self._parse_budget.tick()
            if not symbol.name:
                symbol.name = symbol.table.name_at(symbol.name_offset)
                self._parse_budget.keep(len(symbol.name))
        best = min(aliases, key=alias_rank) if len(aliases) > 1 else aliases[0]
        return best if best.name else None


def _rank(ordered: vec[i64], value: i64) -> int:
    """bisect_left, on machine integers."""
    low: i64 = 0
    high: i64 = len(ordered)
    while low < high:
        middle = (low + high) >> 1
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


def _nearest(aliases: list[Symbol] | None, symbol: Symbol) -> list[Symbol]:
    if aliases is None or symbol.start > aliases[0].start:
        return [symbol]
    if symbol.start == aliases[0].start and len(aliases) < _MAX_ALIASES:
        aliases.append(symbol)
    return aliases


def alias_rank(symbol: Symbol) -> tuple[bool, bool, int, int, str]:
    """Puts first the name that people write: `read`, not `__read` or `__GI___libc_read`."""
    name = symbol.name
    return not name, symbol.is_local, len(name) - len(name.lstrip("_")), len(name), name
