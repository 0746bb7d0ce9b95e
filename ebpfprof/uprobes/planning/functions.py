"""Finds the functions of an ELF file, by name or by address. Bad input raises BadFileError."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cached_property
from os.path import basename
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.binary.dynamic import dependencies_of
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import Symbol, Symbols, alias_rank, own_symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.runtimes.go.pclntab import GoTable, go_table
from ebpfprof.runtimes.registry import is_go_program
from ebpfprof.symbolize.demangle import demangle_all, may_demangle
from ebpfprof.symbolize.symbol_names import source_file_of
from ebpfprof.uprobes.planning.code import FileCode
from ebpfprof.uprobes.planning.copied_code import CopiedCode
from ebpfprof.uprobes.planning.patterns import Globs, most_alike, uncloned_name

_COLD = re.compile(r"(.+)\.cold(\.\d+)?")
# Go gives the type of a function to its build id, and to the bounds of its code.
_NOT_FUNCTIONS = re.compile(r"go[.:](buildid|textfips\w+)|runtime\.e?text(\.\d+)?|.*\$plt(got)?")

_MAX_RESOLVER_BYTES = 4096
_MAX_HELPERS = 8

_MAX_COMPARED_NAMES = 200
_VDSO_IFUNCS = ("time", "gettimeofday")  # glibc's


class FunctionSymbol(NamedTuple):
    name: str
    start: int
    size: int
    is_global: bool = True
    is_thumb: bool = False
    is_typed: bool = True
    is_ifunc: bool = False


class CodeRange(NamedTuple):
    """A function's code and its symbols, the preferred one first. An FDE alone gives none."""

    start: int
    end: int
    aliases: tuple[FunctionSymbol, ...] = ()

    @property
    def is_cold(self) -> bool:
        return bool(self.aliases) and all(_is_cold(alias.name) for alias in self.aliases)


def _is_cold(name: str) -> bool:
    return ".cold" in name and _COLD.fullmatch(name) is not None


def _from_symbols(symbols: list[Symbol]) -> list[FunctionSymbol]:
    """Drops local labels without type and size, which are jump targets or tables."""
    return [
        FunctionSymbol(s.name, s.start, s.size, not s.is_local, s.is_thumb, s.is_typed, s.is_ifunc)
        for s in sorted(symbols, key=alias_rank)
        if s.is_typed or s.size or not s.is_local
    ]


class FunctionSymbols:
    """A file's function symbols by address, from any of its symbol tables."""

    def __init__(self, tables: ElfTables, aliases: Iterable[FunctionSymbol]) -> None:
        self._tables = tables
        self.aliases = [alias for alias in aliases if not _NOT_FUNCTIONS.fullmatch(alias.name)]
        self._by_start: dict[int, list[FunctionSymbol]] = {}
        for alias in self.aliases:
            self._by_start.setdefault(alias.start, []).append(alias)

    def starting_at(self, start: int) -> CodeRange | None:
        """The range is empty if the size is unknown."""
        aliases = tuple(self._by_start.get(start, ()))
        if size := max((alias.size for alias in aliases), default=0):
            return CodeRange(start, start + size, aliases)
        fde = self._tables.fde_if_valid(start)
        if fde and fde.start == start:
            return CodeRange(start, fde.end, aliases)
        return CodeRange(start, start, aliases) if aliases else None

    def covering(self, address: int) -> CodeRange | None:
        below = bisect_right(self._starts, address) - 1
        extent = self.starting_at(self._starts[below]) if below >= 0 else None
        if extent and (address < extent.end or address == extent.start):
            return extent
        fde = self._tables.fde_if_valid(address)
        if fde is None:
            return None
        return CodeRange(fde.start, fde.end, tuple(self._by_start.get(fde.start, ())))

    def cold_starts(self, start: int) -> list[int]:
        """The starts of a function's `.cold` parts, unless static functions share its name."""
        found = (self._cold_starts.get(alias.name, []) for alias in self._by_start.get(start, []))
        return [starts[0] for starts in found if len(starts) == 1]

    @cached_property
    def _cold_starts(self) -> dict[str, list[int]]:
        starts: dict[str, list[int]] = {}
        for alias in self.aliases:
            if _is_cold(alias.name):
                starts.setdefault(alias.name.rpartition(".cold")[0], []).append(alias.start)
        return starts

    @cached_property
    def _starts(self) -> list[int]:
        return sorted(self._by_start)


def _ifunc_implementations(
    resolver: CodeRange, index: FunctionSymbols, code: FileCode
) -> list[CodeRange]:
    """The functions whose addresses an ifunc's resolver computes, or else its callees do."""
    if any(alias.is_thumb for alias in resolver.aliases):
        return []
    if found := _functions_referenced_by(resolver, index, code):
        return found
    transfers = code.transfers(resolver.start, _end(resolver))
    helpers = [index.starting_at(each.target) for each in transfers if each.target]
    return [
        function
        for helper in [*filter(None, helpers)][:_MAX_HELPERS]
        for function in _functions_referenced_by(helper, index, code)
    ]


def _functions_referenced_by(
    extent: CodeRange, index: FunctionSymbols, code: FileCode
) -> list[CodeRange]:
    found = {}
    for address in code.addresses(code.instructions(extent.start, _end(extent))):
        # An address outside the code may be a slot of the GOT, which holds the function's.
        start = address if code.is_executable(address) else code.pointer_at(address)
        start &= ~code.arch.instruction_set_mask
        function = index.starting_at(start) if code.is_executable(start) else None
        if function and start != extent.start and not code.stub_at(start):
            found[start] = function
    return list(found.values())


def _end(extent: CodeRange) -> int:
    return min(extent.end, extent.start + _MAX_RESOLVER_BYTES)


class ElfFunction(NamedTuple):
    name: str  # as profiles show it; for an ifunc's implementation, the ifunc's
    aliases: tuple[str, ...]  # mangled and demangled
    start: int
    end: int  # equal to the start if the size is unknown
    is_global: bool
    is_thumb: bool
    is_go: bool
    is_typed: bool = True  # otherwise it may be data, or of another instruction set
    is_unresolved: bool = False  # an ifunc whose implementations were not found
    is_in_vdso: bool = False  # an ifunc that chooses the kernel's code over this
    is_implementation: bool = False  # of an ifunc
    symbol: str = ""  # the symbol that the name comes from


class _Candidate(NamedTuple):
    extent: CodeRange
    alias: FunctionSymbol | None  # that gives the name
    ifunc_aliases: tuple[FunctionSymbol, ...] = ()


class FileFunctions:
    """The functions of one file, from its symbols, its debug file and Go's table."""

    def __init__(self, tables: ElfTables, path: str, may_download: bool = False) -> None:
        """A debug file in debuginfod's cache is used even without `may_download`."""
        self.may_download = may_download and tables.elf.section(".symtab") is None
        self.tables = tables
        self.path = path
        self._demangled: dict[str, str] = {}
        self._named: list[Symbol] | None = None

    def keep_open(self) -> None:
        """Duplicates the descriptor, so that the caller may close its own."""
        self.tables.elf.fd = fs.copy_for(self, self.tables.elf.fd)

    def matching(self, globs: Sequence[str]) -> list[ElfFunction]:
        """The matching functions and their clones, in order of address."""
        wanted = Globs(globs)
        with self._symbols() as symbols:
            if not (self._go_table or symbols.may_contain_any(wanted.required_words)):
                return []
        aliases = self.index.aliases
        self._demangle([alias.name for alias in aliases if wanted.may_match_demangled(alias.name)])

        def is_wanted(alias: FunctionSymbol) -> bool:
            plain = self._demangled.get(alias.name)
            if wanted.match(alias.name) or (plain is not None and wanted.match(plain)):
                return True
            names = (alias.name, plain or alias.name)
            return "." in alias.name and any(wanted.match(uncloned_name(name)) for name in names)

        candidates = self._choose(self.index, is_wanted)
        self._demangle([alias.name for each in candidates for alias in each.extent.aliases])
        return [self._function(candidate) for candidate in candidates]

    def named(self, symbols: Collection[str]) -> dict[str, list[ElfFunction]]:
        """Looks up exact names, and omits those that are missing.

        For speed, only a stripped static program's debug file is read. Local symbols count, since
        linkers make hidden symbols local.
        """
        elf = self.tables.elf
        table = own_symbols(elf)
        if table and (elf.section(".symtab") or dependencies_of(elf).libraries):
            found = table.named_symbols(ParseBudget(), list(symbols))
            index = FunctionSymbols(self.tables, _from_symbols(found))
        else:
            index = self.index
        present = {alias.name for alias in index.aliases}
        return {name: self._with_name(index, name) for name in symbols if name in present}

    def source_files(self, starts: list[int]) -> dict[int, str]:
        """The source files that the symbol table gives. `starts` must be sorted."""
        with self._symbols() as symbols:
            found = zip(starts, symbols.lookup(starts), strict=True)
            return {start: source_file_of(symbol) for start, symbol in found if symbol}

    def similar_names(self, glob: str, count: int) -> list[str]:
        symbols = [alias.name for alias in self.index.aliases if not _is_cold(alias.name)]
        alike = most_alike(glob, symbols, _MAX_COMPARED_NAMES)
        names = sorted(set(demangle_all(alike).values()))
        word = glob.strip("*").lower()
        containing = sorted((name for name in names if word in name.lower()), key=len)
        close = get_close_matches(glob.replace("*", ""), names, max(count, 1))
        return list(dict.fromkeys([*close[:1], *containing, *close]))[:count]

    def covering(self, address: int) -> ElfFunction | None:
        extent = self.index.covering(address)
        if extent is None or self.code.stub_at(address):
            return None
        self._demangle([alias.name for alias in extent.aliases])
        # A resolver is not named after its ifunc.
        alias = next((alias for alias in extent.aliases if not alias.is_ifunc), None)
        return self._function(_Candidate(extent, alias))

    @cached_property
    def code(self) -> FileCode:
        return FileCode(self.tables)

    @cached_property
    def index(self) -> FunctionSymbols:
        with self._symbols() as symbols:
            aliases = _from_symbols(self._named_in(symbols))
        if self._go_table and not symbols.is_complete:
            listed = self._go_table.functions(symbols.parse_budget)
            aliases += [FunctionSymbol(name, start, end - start) for name, start, end in listed]
        return FunctionSymbols(self.tables, aliases)

    @cached_property
    def copied(self) -> CopiedCode:
        with self._symbols() as symbols:
            return CopiedCode(self.tables.elf, symbols, lambda: self._named_in(symbols))

    def _named_in(self, symbols: Symbols) -> list[Symbol]:
        if self._named is None:
            self._named = symbols.named()
        return self._named

    @contextmanager
    def _symbols(self) -> Iterator[Symbols]:
        with self.tables.debug_files(self.path) as debug_files:
            yield Symbols(debug_files, self.may_download)

    @cached_property
    def _go_table(self) -> GoTable | None:
        with suppress(BadFileError):
            return go_table(self.tables.elf)
        return None

    def _with_name(self, index: FunctionSymbols, name: str) -> list[ElfFunction]:
        candidates = self._choose(index, lambda alias: alias.name == name)
        return [self._function(candidate) for candidate in candidates]

    def _choose(
        self, index: FunctionSymbols, is_wanted: Callable[[FunctionSymbol], bool]
    ) -> list[_Candidate]:
        """One candidate per start. Preferred names come first in the index, so the first wins."""
        parse_budget = ParseBudget()
        chosen: dict[int, _Candidate] = {}
        seen = set()
        for alias in sorted(filter(is_wanted, index.aliases), key=lambda each: not each.is_ifunc):
            parse_budget.tick()
            if (alias.start, alias.is_ifunc) in seen:
                continue
            seen.add((alias.start, alias.is_ifunc))
            extent = index.starting_at(alias.start)
            if extent is None or (extent.is_cold and not self._is_go(extent)):
                continue
            found = _ifunc_implementations(extent, self.index, self.code) if alias.is_ifunc else []
            names = tuple(each for each in extent.aliases if each.is_ifunc)
            candidates = [_Candidate(each, alias, names) for each in found]
            for candidate in candidates or [_Candidate(extent, alias)]:
                chosen.setdefault(candidate.extent.start, candidate)
        return [chosen[start] for start in sorted(chosen)]

    def _function(self, candidate: _Candidate) -> ElfFunction:
        extent, alias, ifunc_aliases = candidate
        symbols = [each.name for each in (*ifunc_aliases, *extent.aliases)]
        plain = [self._demangled.get(symbol, symbol) for symbol in symbols]
        symbol = alias.name if alias else ""
        return ElfFunction(
            name=self._demangled.get(symbol, symbol) or f"{basename(self.path)}+{extent.start:#x}",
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
            symbol=symbol,
        )

    def _is_go(self, extent: CodeRange) -> bool:
        if self._go_table:
            return extent.start in self._go_table.starts
        return is_go_program(self.tables.elf) and any("." in each.name for each in extent.aliases)

    def _demangle(self, symbols: list[str]) -> None:
        mangled = filter(may_demangle, symbols)
        self._demangled |= demangle_all(each for each in mangled if each not in self._demangled)
