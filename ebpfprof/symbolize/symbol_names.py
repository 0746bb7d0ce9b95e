"""Names addresses from ELF symbols, PLT stubs and, failing those, FDE bounds."""

# Compiled with mypyc.

import os
from collections.abc import Callable
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import Fde
from ebpfprof.binary.plt import plt_section_at, plt_target
from ebpfprof.binary.symbols import Symbol, Symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.profile.model import Function
from ebpfprof.symbolize.demangle import demangle, demangle_all

_MAX_CACHED_FUNCTIONS: Final = 2048  # kept from one call to the next
_SOURCE_ENDINGS: Final = (".c", ".cc", ".cpp", ".cxx")  # linkers add object files too
_NO_FUNCTION: Final = Function("", "")

Demangler = Callable[[set[str]], dict[str, str]]


def name_in_file(path: str, tables: ElfTables, addresses: list[int]) -> dict[int, Function]:
    """Names link addresses from symbols alone."""
    with tables.debug_files(path) as debug_files:
        symbols = Symbols(debug_files, may_download=tables.elf.section(".symtab") is None)
        ordered = sorted(set(addresses))
        return dict(zip(ordered, SymbolNamer(path, tables, symbols).name(ordered), strict=True))


def source_file_of(symbol: Symbol) -> str:
    """A static function's source file, which distinguishes functions of the same name."""
    file = symbol.table.file_name_at(symbol.file_offset)
    return file if file.endswith(_SOURCE_ENDINGS) else ""


def _is_plt_symbol(symbol: Symbol) -> bool:
    return symbol.name.endswith(("$plt", "$pltgot"))


class SymbolNamer:
    def __init__(
        self, path: str, tables: ElfTables, symbols: Symbols, demangler: Demangler = demangle_all
    ) -> None:
        self._demangler = demangler
        self._tables = tables
        self._elf = tables.elf
        self._symbols = symbols
        self._parse_budget = symbols.parse_budget
        self._file_name = os.path.basename(path)
        self._demangled: dict[str, str] = {}
        self._functions: dict[str, Function] = {}
        self._unnamed_at: dict[int, Function] = {}

    def name(self, addresses: list[int]) -> list[Function]:
        """Takes sorted link addresses. One without a name becomes FILE+ADDRESS."""
        if len(self._functions) + len(self._unnamed_at) > _MAX_CACHED_FUNCTIONS:
            self._functions, self._unnamed_at = {}, {}
        try:
            return self._name(addresses)
        except BadFileError as error:
            self._symbols.debug_files.warn(f"its symbols were not used: {error}")
            return [self._unnamed(address) for address in addresses]

    def _name(self, addresses: list[int]) -> list[Function]:
        symbols = self._symbols.lookup(addresses)
        self._demangled = self._demangler(
            {symbol.name for symbol in symbols if symbol and symbol.name not in self._functions}
        )
        functions: list[Function] = []
        last: Symbol | None = None  # the last with a size, which names all its addresses
        named = _NO_FUNCTION
        for index, address in enumerate(addresses):
            symbol = symbols[index]
            if symbol and symbol is not last and symbol.size and not _is_plt_symbol(symbol):
                last, named = symbol, self._of_symbol(symbol)
            is_named = symbol is not None and symbol is last
            functions.append(named if is_named else self._without_sized_symbol(address, symbol))
        return functions

    def _without_sized_symbol(self, address: int, symbol: Symbol | None) -> Function:
        self._parse_budget.tick()
        if plt := plt_section_at(self._elf, address):
            return self._plt_function(plt.address, address)
        fde = self._tables.fde_if_valid(address)
        if symbol and self._label_covers(symbol, address, fde):
            return self._of_symbol(symbol)
        return self._unnamed(fde.start if fde else address)

    def _label_covers(self, label: Symbol, address: int, fde: Fde | None) -> bool:
        """A label has no size, and in a stripped file it may be far below the address."""
        if fde is not None:
            return fde.start <= label.start
        return label.start == address or (
            self._symbols.is_complete
            and self._elf.code_section_at(label.start) == self._elf.code_section_at(address)
        )

    def _plt_function(self, section: int, address: int) -> Function:
        arch = BY_ELF_MACHINE.get(self._elf.machine)
        stub = arch.plt_stub(self._elf.read_at, section, address) if arch else None
        if stub is None:
            return self._unnamed(section)
        target = plt_target(self._elf, stub)
        name = target.name if target else ""
        if target and not name:
            resolver = self._symbols.lookup([target.resolver])[0]
            is_exact = resolver and resolver.start | resolver.is_thumb == target.resolver
            name = resolver.name if resolver and is_exact else ""
        return self._function(name, "@plt") if name else self._unnamed(stub.start)

    def _of_symbol(self, symbol: Symbol) -> Function:
        function = self._function(symbol.name)
        if not (file := source_file_of(symbol)):
            return function
        self._parse_budget.keep(len(file))
        return Function(function.name, function.system_name, file)

    def _function(self, symbol: str, suffix: str = "") -> Function:
        system_name = symbol + suffix
        if system_name not in self._functions:
            name = self._demangled.get(symbol) or demangle(symbol)
            self._functions[system_name] = Function(name + suffix, system_name)
        return self._functions[system_name]

    def _unnamed(self, start: int) -> Function:
        if start not in self._unnamed_at:
            self._unnamed_at[start] = Function(f"{self._file_name}+{start:#x}", "")
        return self._unnamed_at[start]
