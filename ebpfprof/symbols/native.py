"""Function names for addresses in an image."""

import os

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.debug_file import debug_file
from ebpfprof.binary.frame_table import Fde
from ebpfprof.binary.plt import plt_section_at, plt_target
from ebpfprof.binary.symtab import Symbol, SymbolTable, best_symbol_table
from ebpfprof.binary.tables import Tables
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function
from ebpfprof.symbols.demangle import demangle


def name_addresses(image: Image, addresses: list[int]) -> dict[int, Function]:
    """Takes link addresses, and gives each a function."""
    tables = image.tables
    if tables is None or tables.elf.is_rewritten():
        # With no function bounds, a name for each address would only scatter the weight.
        return dict.fromkeys(addresses, Function(os.path.basename(image.path), ""))
    return name_in_file(image.path, tables, addresses)


def name_in_file(path: str, tables: Tables, addresses: list[int]) -> dict[int, Function]:
    with debug_file(tables.elf.build_id, tables.debug_dirs) as debug:
        namer = _Namer(path, tables, best_symbol_table(tables.elf, debug))
        return namer.name(sorted(set(addresses)))


class _Namer:
    def __init__(self, path: str, tables: Tables, table: SymbolTable | None) -> None:
        self._tables = tables
        self._elf = tables.elf
        self._table = table
        self._file_name = os.path.basename(path)
        self._functions: dict[str, Function] = {}
        self._unnamed_at: dict[int, Function] = {}

    def name(self, addresses: list[int]) -> dict[int, Function]:
        return {
            address: self._function_at(address, symbol)
            for address, symbol in zip(addresses, self._lookup(addresses), strict=True)
        }

    def _lookup(self, addresses: list[int]) -> list[Symbol | None]:
        return self._table.lookup(addresses) if self._table else [None] * len(addresses)

    def _function_at(self, address: int, symbol: Symbol | None) -> Function:
        if symbol and symbol.size and not symbol.name.endswith(("$plt", "$pltgot")):
            return self._function(symbol.name)
        if plt := plt_section_at(self._elf, address):
            return self._plt_function(plt.address, address)
        fde = self._tables.sound_dwarf_entry(address)
        if symbol and self._label_covers(symbol, address, fde):
            return self._function(symbol.name)
        return self._unnamed(fde.start if fde else address)

    def _label_covers(self, label: Symbol, address: int, fde: Fde | None) -> bool:
        """A label has no size, and may be all that stripping has left for some way around."""
        if fde is not None:
            return fde.start <= label.start
        return label.start == address or (
            self._table is not None
            and self._table.is_complete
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
            resolver = self._lookup([target.resolver])[0]
            is_exact = resolver and resolver.start | resolver.is_thumb == target.resolver
            name = resolver.name if resolver and is_exact else ""
        return self._function(name, "@plt") if name else self._unnamed(stub.start)

    def _function(self, symbol: str, suffix: str = "") -> Function:
        system_name = symbol + suffix
        if system_name not in self._functions:
            self._functions[system_name] = Function(demangle(symbol) + suffix, system_name)
        return self._functions[system_name]

    def _unnamed(self, start: int) -> Function:
        if start not in self._unnamed_at:
            self._unnamed_at[start] = Function(f"{self._file_name}+{start:#x}", "")
        return self._unnamed_at[start]
