"""A file's function symbols by address, whichever table they come from."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import alias_rank
from ebpfprof.binary.symtab import Symbol
from ebpfprof.binary.tables import Tables
from ebpfprof.runtimes.go.pclntab import GoTable

_COLD = re.compile(r"(.+)\.cold(\.\d+)?")
# Go gives the type of a function to its build id, and to the bounds of its code.
_NO_FUNCTIONS = re.compile(r"go[.:](buildid|textfips\w+)|runtime\.e?text(\.\d+)?|.*\$plt(got)?")


class Alias(NamedTuple):
    name: str
    start: int
    size: int
    is_global: bool = True
    is_thumb: bool = False
    is_typed: bool = True
    is_ifunc: bool = False


class Extent(NamedTuple):
    """A run of code, and its names with the usual one first. It has none if only an FDE tells."""

    start: int
    end: int
    aliases: tuple[Alias, ...] = ()

    @property
    def is_cold(self) -> bool:
        return bool(self.aliases) and all(is_cold(alias.name) for alias in self.aliases)


def is_cold(name: str) -> bool:
    return ".cold" in name and _COLD.fullmatch(name) is not None


def from_symbols(symbols: list[Symbol]) -> list[Alias]:
    """A local label with neither type nor size is a place in a function, or a table."""
    return [
        Alias(s.name, s.start, s.size, not s.is_local, s.is_thumb, s.is_typed, s.is_ifunc)
        for s in sorted(symbols, key=alias_rank)
        if s.is_typed or s.size or not s.is_local
    ]


def from_go_table(table: GoTable, parse_budget: ParseBudget) -> list[Alias]:
    return [Alias(name, start, end - start) for name, start, end in table.functions(parse_budget)]


class Catalog:
    def __init__(self, tables: Tables, aliases: Iterable[Alias]) -> None:
        self._tables = tables
        self.aliases = [alias for alias in aliases if not _NO_FUNCTIONS.fullmatch(alias.name)]
        self._by_start: dict[int, list[Alias]] = {}
        for alias in self.aliases:
            self._by_start.setdefault(alias.start, []).append(alias)

    def starting_at(self, start: int) -> Extent | None:
        """It ends where it starts if nothing gives its size."""
        aliases = tuple(self._by_start.get(start, ()))
        if size := max((alias.size for alias in aliases), default=0):
            return Extent(start, start + size, aliases)
        fde = self._tables.sound_dwarf_entry(start)
        if fde and fde.start == start:
            return Extent(start, fde.end, aliases)
        return Extent(start, start, aliases) if aliases else None

    def covering(self, address: int) -> Extent | None:
        below = bisect_right(self._starts, address) - 1
        extent = self.starting_at(self._starts[below]) if below >= 0 else None
        if extent and (address < extent.end or address == extent.start):
            return extent
        fde = self._tables.sound_dwarf_entry(address)
        return Extent(fde.start, fde.end, tuple(self._by_start.get(fde.start, ()))) if fde else None

    def cold_starts(self, start: int) -> list[int]:
        """Of the parts named after a function, unless static functions share its name."""
        found = (self._cold_starts.get(alias.name, []) for alias in self._by_start.get(start, []))
        return [starts[0] for starts in found if len(starts) == 1]

    @cached_property
    def _cold_starts(self) -> dict[str, list[int]]:
        starts: dict[str, list[int]] = {}
        for alias in self.aliases:
            if is_cold(alias.name):
                starts.setdefault(alias.name.rpartition(".cold")[0], []).append(alias.start)
        return starts

    @cached_property
    def _starts(self) -> list[int]:
        return sorted(self._by_start)
