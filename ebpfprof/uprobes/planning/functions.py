"""The functions of one file, by name or by address. Raises only BadFileError."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property
from os.path import basename
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.binary.dynamic import needs_of
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import Symbols
from ebpfprof.binary.symtab import Symbol, own_symbols
from ebpfprof.binary.tables import Tables
from ebpfprof.runtimes.go.pclntab import GoTable, go_table, is_go_program
from ebpfprof.symbolize.demangle import demangle_all
from ebpfprof.symbolize.native import source_file_of
from ebpfprof.uprobes.planning.catalog import (
    Alias,
    Catalog,
    Extent,
    from_go_table,
    from_symbols,
    is_cold,
)
from ebpfprof.uprobes.planning.clones import original
from ebpfprof.uprobes.planning.code import Code
from ebpfprof.uprobes.planning.copied import CopiedCode
from ebpfprof.uprobes.planning.globs import Globs, most_alike
from ebpfprof.uprobes.planning.ifuncs import implementations

_MAX_COMPARED_NAMES = 200
_VDSO_IFUNCS = ("time", "gettimeofday")  # glibc's


class Function(NamedTuple):
    name: str  # as profiles show it; for an ifunc's implementation, the ifunc's
    aliases: tuple[str, ...]  # mangled and demangled
    start: int
    end: int  # equal to the start if the size is unknown
    is_global: bool
    is_thumb: bool
    is_go: bool
    is_typed: bool = True  # else nothing says that it is code, or of which instruction set
    is_unresolved: bool = False  # an ifunc whose implementations were not found
    is_in_vdso: bool = False  # an ifunc that chooses the kernel's code over this
    is_implementation: bool = False  # of an ifunc
    symbol: str = ""  # that the name comes from


class _Choice(NamedTuple):
    extent: Extent
    alias: Alias | None  # to go by
    ifunc_aliases: tuple[Alias, ...] = ()


class Functions:
    def __init__(self, tables: Tables, path: str, may_download: bool = False) -> None:
        """A debug file that debuginfod has fetched before is used in any case."""
        self.may_download = may_download and tables.elf.section(".symtab") is None
        self.tables = tables
        self.path = path
        self._demangled: dict[str, str] = {}
        self._named: list[Symbol] | None = None

    def keep_open(self) -> None:
        """Its descriptor was only lent."""
        self.tables.elf.fd = fs.copy_for(self, self.tables.elf.fd)

    def matching(self, globs: Sequence[str]) -> list[Function]:
        """In order of address, with their clones."""
        wanted = Globs(globs)
        with self._symbols(ParseBudget()) as symbols:
            if not (self._go_table or symbols.mention_any(wanted.clues)):
                return []
        aliases = self.catalog.aliases
        self._demangle([alias.name for alias in aliases if wanted.may_match_demangled(alias.name)])

        def is_wanted(alias: Alias) -> bool:
            plain = self._demangled.get(alias.name)
            if wanted.match(alias.name) or (plain is not None and wanted.match(plain)):
                return True
            names = (alias.name, plain or alias.name)
            return "." in alias.name and any(wanted.match(original(name)) for name in names)

        choices = self._choose(self.catalog, is_wanted)
        self._demangle([alias.name for choice in choices for alias in choice.extent.aliases])
        return [self._function(choice) for choice in choices]

    def named(self, symbols: Collection[str]) -> dict[str, list[Function]]:
        """Cheaply, so without the debug file, unless a static program has only that.

        Linkers make hidden symbols local, so those count. A name that it lacks is left out.
        """
        elf = self.tables.elf
        table = own_symbols(elf)
        if table and (elf.section(".symtab") or needs_of(elf).libraries):
            found = table.named_symbols(ParseBudget(), list(symbols))
            catalog = Catalog(self.tables, from_symbols(found))
        else:
            catalog = self.catalog
        present = {alias.name for alias in catalog.aliases}
        return {name: self._called(catalog, name) for name in symbols if name in present}

    def source_files(self, starts: list[int]) -> dict[int, str]:
        """As far as the symbols tell. `starts` are in order."""
        with self._symbols(ParseBudget()) as symbols:
            found = zip(starts, symbols.lookup(starts), strict=True)
            return {start: source_file_of(symbol) for start, symbol in found if symbol}

    def near(self, glob: str, count: int) -> list[str]:
        symbols = [alias.name for alias in self.catalog.aliases if not is_cold(alias.name)]
        alike = most_alike(glob, symbols, _MAX_COMPARED_NAMES)
        names = sorted(set(demangle_all(alike).values()))
        word = glob.strip("*").lower()
        holding = sorted((name for name in names if word in name.lower()), key=len)
        close = get_close_matches(glob.replace("*", ""), names, max(count, 1))
        return list(dict.fromkeys([*close[:1], *holding, *close]))[:count]

    def covering(self, address: int) -> Function | None:
        extent = self.catalog.covering(address)
        if extent is None or self.code.stub_at(address):
            return None
        self._demangle([alias.name for alias in extent.aliases])
        # A resolver does not go by the name of its ifunc.
        alias = next((alias for alias in extent.aliases if not alias.is_ifunc), None)
        return self._function(_Choice(extent, alias))

    @cached_property
    def code(self) -> Code:
        return Code(self.tables)

    @cached_property
    def catalog(self) -> Catalog:
        parse_budget = ParseBudget()
        with self._symbols(parse_budget) as symbols:
            aliases = from_symbols(self._named_in(symbols))
        if self._go_table and not symbols.is_complete:
            aliases += from_go_table(self._go_table, parse_budget)
        return Catalog(self.tables, aliases)

    @cached_property
    def copied(self) -> CopiedCode:
        with self._symbols(ParseBudget()) as symbols:
            return CopiedCode(self.tables.elf, symbols, lambda: self._named_in(symbols))

    def _named_in(self, symbols: Symbols) -> list[Symbol]:
        if self._named is None:
            self._named = symbols.named()
        return self._named

    @contextmanager
    def _symbols(self, parse_budget: ParseBudget) -> Iterator[Symbols]:
        with self.tables.debug_files(self.path) as debug_files:
            debug = debug_files.debug_file(self.may_download)
            yield Symbols(self.tables.elf, debug, debug_files, parse_budget)

    @cached_property
    def _go_table(self) -> GoTable | None:
        with suppress(BadFileError):
            return go_table(self.tables.elf)
        return None

    def _called(self, catalog: Catalog, name: str) -> list[Function]:
        choices = self._choose(catalog, lambda alias: alias.name == name)
        return [self._function(choice) for choice in choices]

    def _choose(self, catalog: Catalog, is_wanted: Callable[[Alias], bool]) -> list[_Choice]:
        """The catalog has the usual names first, and so the first choice for a start stands."""
        parse_budget = ParseBudget()
        chosen: dict[int, _Choice] = {}
        seen = set()
        for alias in sorted(filter(is_wanted, catalog.aliases), key=lambda each: not each.is_ifunc):
            parse_budget.tick()
            if (alias.start, alias.is_ifunc) in seen:
                continue
            seen.add((alias.start, alias.is_ifunc))
            extent = catalog.starting_at(alias.start)
            if extent is None or (extent.is_cold and not self._is_go(extent)):
                continue
            found = implementations(extent, self.catalog, self.code) if alias.is_ifunc else []
            names = tuple(each for each in extent.aliases if each.is_ifunc)
            for choice in [_Choice(each, alias, names) for each in found] or [
                _Choice(extent, alias)
            ]:
                chosen.setdefault(choice.extent.start, choice)
        return [chosen[start] for start in sorted(chosen)]

    def _function(self, choice: _Choice) -> Function:
        extent, alias, ifunc_aliases = choice
        symbols = [each.name for each in (*ifunc_aliases, *extent.aliases)]
        plain = [self._demangled.get(symbol, symbol) for symbol in symbols]
        return Function(
            name=self._demangled.get(alias.name, alias.name)
            if alias
            else f"{basename(self.path)}+{extent.start:#x}",
            aliases=tuple(dict.fromkeys(symbols + plain)),
            start=extent.start,
            end=extent.end,
            is_global=any(each.is_global for each in (*ifunc_aliases, *extent.aliases)),
            is_thumb=any(each.is_thumb for each in extent.aliases),
            is_go=self._is_go(extent),
            is_typed=any(each.is_typed for each in extent.aliases),
            is_unresolved=bool(alias and alias.is_ifunc and not ifunc_aliases),
            is_in_vdso=any(each.name in _VDSO_IFUNCS for each in ifunc_aliases),
            is_implementation=bool(ifunc_aliases),
            symbol=alias.name if alias else "",
        )

    def _is_go(self, extent: Extent) -> bool:
        if self._go_table:
            return extent.start in self._go_table.starts
        return is_go_program(self.tables.elf) and any("." in each.name for each in extent.aliases)

    def _demangle(self, symbols: list[str]) -> None:
        mangled = (symbol for symbol in symbols if symbol.startswith(("_Z", "_R")))
        self._demangled |= demangle_all(each for each in mangled if each not in self._demangled)
