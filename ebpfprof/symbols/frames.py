"""The frames at addresses in an image: symbols name the outer one, and DWARF adds the rest."""

import os

from ebpfprof.binary.allowance import Allowance
from ebpfprof.binary.companions import Companions, has_dwarf
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import Tables
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.symbols.demangle import demangle_all, spell_as_demangled
from ebpfprof.symbols.dwarf.declarations import Declaration
from ebpfprof.symbols.dwarf.resolver import Resolver, SourceFrame
from ebpfprof.symbols.native import name_addresses, name_by_symbols


def frames_at(image: Image, addresses: list[int], with_lines: bool) -> dict[int, list[Line]]:
    """Takes link addresses, and gives each at least one frame, innermost first."""
    tables = image.tables
    if tables is None:
        return _without_lines(name_addresses(image, addresses))
    try:
        if with_lines and not tables.elf.is_rewritten():
            frames = _with_lines(image.path, tables, sorted(set(addresses)))
        else:
            frames = _without_lines(name_addresses(image, addresses))
    except Exception as error:  # whatever one file sets off, the others keep their profile
        with tables.companions(image.path) as companions:
            companions.note(f"internal error in naming it, please report: {error!r}")
        name = os.path.basename(image.path)
        return _without_lines({a: Function(f"{name}+{a:#x}", "") for a in addresses})
    # What was read while the file was being replaced cannot be trusted.
    return _without_lines(name_addresses(image, addresses)) if tables.elf.is_rewritten() else frames


def _without_lines(functions: dict[int, Function]) -> dict[int, list[Line]]:
    return {address: [Line(function, 0)] for address, function in functions.items()}


def _with_lines(path: str, tables: Tables, addresses: list[int]) -> dict[int, list[Line]]:
    allowance = Allowance()
    with tables.companions(path) as companions:
        debug = companions.debug_file(may_download=not has_dwarf(tables.elf))
        outer = name_by_symbols(path, tables, debug, companions, addresses, allowance)
        source = debug if debug and has_dwarf(debug) else tables.elf
        if not has_dwarf(source):
            return _without_lines(outer)
        found = _source_frames(source, companions, outer, allowance)
        try:
            functions = _Functions(found, allowance)
        except BadFileError as error:
            companions.note(f"its source lines were not used: {error}")
            return _without_lines(outer)
    return {a: functions.lines(outer[a], found.pop(a, None)) for a in addresses}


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
    """Makes each function once for each file that it has lines in."""

    def __init__(self, found: dict[int, list[SourceFrame]], allowance: Allowance) -> None:
        declared = {frame.function for frames in found.values() for frame in frames}
        demangled = demangle_all({function.symbol for function in declared})
        self._named: dict[Declaration, Function] = {}
        for declaration in declared:
            if declaration.symbol or declaration.path:
                named = self._named[declaration] = _named(
                    declaration, demangled[declaration.symbol]
                )
                if declaration.path:  # each has its own copy of its scope's name
                    allowance.keep(len(named.name))
        self._known: dict[tuple[Function, str, int], Function] = {}

    def lines(self, by_symbol: Function, frames: list[SourceFrame] | None) -> list[Line]:
        if frames is None:
            return [Line(by_symbol, 0)]
        return [Line(self._function(frame, by_symbol), frame.line) for frame in frames]

    def _function(self, frame: SourceFrame, by_symbol: Function) -> Function:
        named = self._named.get(frame.function, by_symbol)
        key = (named, frame.file, int(frame.function.line))
        function = self._known.get(key)
        if function is None:
            function = self._known[key] = Function(named.name, named.system_name, key[1], key[2])
        return function


def _named(declared: Declaration, demangled: str) -> Function:
    if not declared.path:
        return Function(demangled, declared.symbol)
    name = spell_as_demangled("::".join(declared.path))
    if demangled:
        name = f"{demangled}::{name}"
    # In C the name is the symbol. pprof would cut the brackets out of a C++ name given as one.
    return Function(name, "" if "::" in name or "<" in name else name)
