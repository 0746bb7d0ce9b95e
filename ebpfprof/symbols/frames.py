"""The frames at addresses in an image: symbols name the outer one, and DWARF adds the rest."""

import os
from typing import Final

from ebpfprof.binary.allowance import Allowance
from ebpfprof.binary.companions import Companions, has_dwarf
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import Tables
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.symbols.demangle import demangle_all, spell_as_demangled
from ebpfprof.symbols.dwarf.declarations import Declaration
from ebpfprof.symbols.dwarf.resolver import Resolver, SourceFrame
from ebpfprof.symbols.native import name_by_symbols

_MAX_LINE: Final = (1 << 31) - 1


def frames_at(image: Image, addresses: list[int], with_lines: bool) -> dict[int, list[Line]]:
    """Takes link addresses, and gives each at least one frame, innermost first."""
    tables = image.tables
    if tables is not None and not tables.elf.is_rewritten():
        frames = _frames_in_file(image.path, tables, sorted(set(addresses)), with_lines)
        if not tables.elf.is_rewritten():
            return frames
    # With no function bounds, a name for each address would only scatter the weight.
    return dict.fromkeys(addresses, [Line(Function(os.path.basename(image.path), ""), 0)])  # noqa: RUF024


def _frames_in_file(
    path: str, tables: Tables, addresses: list[int], with_lines: bool
) -> dict[int, list[Line]]:
    elf, allowance = tables.elf, Allowance()
    with tables.companions(path) as companions:
        lacks_something = not has_dwarf(elf) if with_lines else elf.section(".symtab") is None
        debug = companions.debug_file(may_download=lacks_something)
        outer = name_by_symbols(path, tables, debug, companions, addresses, allowance)
        source = debug if debug and has_dwarf(debug) else elf
        found: dict[int, list[SourceFrame]] = {}
        if with_lines and has_dwarf(source):
            found = _source_frames(source, companions, outer, allowance)
    functions = _Functions(found)
    return {a: functions.lines(outer[a], found.get(a)) for a in addresses}


def _source_frames(
    source: Elf, companions: Companions, outer: dict[int, Function], allowance: Allowance
) -> dict[int, list[SourceFrame]]:
    # No unit covers a stub, and to learn that we would have to ask them all.
    addresses = [address for address in outer if not outer[address].name.endswith("@plt")]
    nameless = {address for address in addresses if not outer[address].system_name}
    resolver = Resolver(source, companions, allowance)
    resolver.resolve(addresses, nameless)
    if resolver.fault:
        companions.note(f"some source lines are missing: {resolver.fault}")
    return resolver.frames


class _Functions:
    """Makes each function once."""

    def __init__(self, found: dict[int, list[SourceFrame]]) -> None:
        symbols = {frame.function.symbol for frames in found.values() for frame in frames}
        self._demangled = demangle_all(symbols)
        self._known: dict[tuple[Declaration, str, str], Function] = {}

    def lines(self, by_symbol: Function, frames: list[SourceFrame] | None) -> list[Line]:
        if frames is None:
            return [Line(by_symbol, 0)]
        return [Line(self._function(frame, by_symbol), frame.line) for frame in frames]

    def _function(self, frame: SourceFrame, by_symbol: Function) -> Function:
        declared, file = frame.function, frame.file
        is_named = bool(declared.symbol or declared.path)
        key = (declared, file, "" if is_named else by_symbol.system_name or by_symbol.name)
        function = self._known.get(key)
        if function is None:
            name, system_name = (
                self._names(declared) if is_named else (by_symbol.name, by_symbol.system_name)
            )
            start_line = declared.line if 0 < declared.line <= _MAX_LINE else 0
            function = self._known[key] = Function(name, system_name, file, start_line)
        return function

    def _names(self, declared: Declaration) -> tuple[str, str]:
        if not declared.path:
            return self._demangled[declared.symbol], declared.symbol
        name = spell_as_demangled("::".join(declared.path))
        if declared.symbol:
            name = f"{self._demangled[declared.symbol]}::{name}"
        # In C the name is the symbol. pprof would cut the brackets out of a C++ name given as one.
        return name, "" if "::" in name or "<" in name else name
