"""The frames at addresses in an image: symbols name the outer one, and DWARF adds the rest."""

# Compiled with mypyc.

import os
from contextlib import ExitStack
from typing import Final

from ebpfprof.binary.debug_files import DebugFiles, has_dwarf
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import IndexedSymbols, Symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.symbolize.demangle import demangle_all, spell_as_demangled
from ebpfprof.symbolize.dwarf.functions import Declaration
from ebpfprof.symbolize.dwarf.resolver import SourceFrame, SourceResolver
from ebpfprof.symbolize.dwarf.units import DwarfSections
from ebpfprof.symbolize.symbol_names import SymbolNamer, name_addresses

_DWARF_FOOTPRINT: Final = 4 << 20  # about what the blocks and spools of open sections take


class Symbolizer:
    """For one image. What it opens stays open until it is closed."""

    def __init__(self, image: Image, with_lines: bool, is_lasting: bool = False) -> None:
        self._image = image
        self._with_lines = with_lines
        self._is_lasting = is_lasting  # so an index is worth making
        self._cleanup = ExitStack()
        self._sources: _Sources | None = None
        self._go_parse_budget = ParseBudget()

    def frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        """Takes link addresses, and gives each at least one frame, innermost first."""
        try:
            return self._frames_at(addresses)
        except StalledError:
            self._image.should_reopen, self._image.naming_failure = True, "file-stalled"
            return self._by_address(addresses, "its file system does not answer")
        except Exception as error:  # whatever one file sets off, the others keep their profile
            self._image.naming_failure = "internal-error"
            return self._by_address(addresses, f"internal error, please report: {error!r}")

    def _frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        image, tables = self._image, self._image.tables
        if tables is None or tables.elf.is_rewritten():
            return _without_lines(name_addresses(image, addresses))
        frames = self._look_up(tables, sorted(set(addresses)))
        # What was read while the file was being replaced cannot be trusted.
        return self._frames_at(addresses) if tables.elf.is_rewritten() else frames

    def _by_address(self, addresses: list[int], cause: str) -> dict[int, list[Line]]:
        self.close()
        path, tables = self._image.path, self._image.tables
        if tables:
            with tables.debug_files(path) as debug_files:
                debug_files.note(f"some frames have no names: {cause}")
        name = os.path.basename(path)
        return _without_lines({a: Function(f"{name}+{a:#x}", "") for a in addresses})

    def footprint(self) -> int:
        """Roughly, in bytes."""
        return self._sources.footprint() if self._sources else 0

    def close(self) -> None:
        self._sources = None
        self._cleanup.close()

    def _look_up(self, tables: ElfTables, addresses: list[int]) -> dict[int, list[Line]]:
        """Go's table comes first: it is quicker than DWARF, and names as Go's own tools do."""
        frames = self._go_frames(tables, addresses)
        if others := [address for address in addresses if address not in frames]:
            if self._sources is None:
                self._sources = _Sources(
                    self._image.path, tables, self._with_lines, self._is_lasting, self._cleanup
                )
            frames.update(self._sources.frames_at(others))
        return frames

    def _go_frames(self, tables: ElfTables, addresses: list[int]) -> dict[int, list[Line]]:
        if tables.go is None:
            return {}
        from ebpfprof.runtimes.go.symbolize import GoNamer  # noqa: PLC0415

        self._go_parse_budget.renew()
        try:
            return GoNamer(tables.go, self._with_lines, self._go_parse_budget).frames_at(addresses)
        except BadFileError as error:
            with tables.debug_files(self._image.path) as debug_files:
                debug_files.note(f"Go's names were not used: {error}")
            return {}


class _Sources:
    def __init__(
        self, path: str, tables: ElfTables, with_lines: bool, is_lasting: bool, cleanup: ExitStack
    ) -> None:
        elf = tables.elf
        self._parse_budget = parse_budget = ParseBudget()
        self._debug_files = debug_files = cleanup.enter_context(tables.debug_files(path))
        is_complete = has_dwarf(elf) if with_lines else elf.section(".symtab") is not None
        debug = debug_files.debug_file(may_download=not is_complete)
        self._symbols = (
            IndexedSymbols(elf, debug, debug_files, parse_budget)
            if is_lasting
            else Symbols(elf, debug, debug_files, parse_budget)
        )
        self._namer = SymbolNamer(path, tables, self._symbols, debug_files, parse_budget)
        self._dwarf: DwarfSections | None = None
        source = debug if debug and has_dwarf(debug) else elf
        if with_lines and has_dwarf(source):
            self._dwarf = DwarfSections(
                source, parse_budget, find_supplement=debug_files.supplement
            )
            cleanup.callback(self._dwarf.close)

    def footprint(self) -> int:
        return self._symbols.footprint() + (_DWARF_FOOTPRINT if self._dwarf else 0)

    def frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        self._parse_budget.renew()
        outer = self._namer.name(addresses)
        if self._dwarf is None:
            return _without_lines(outer)
        found = _source_frames(self._dwarf, self._debug_files, outer)
        try:
            functions = _Functions(found, self._parse_budget)
        except BadFileError as error:
            self._debug_files.note(f"its source lines were not used: {error}")
            return _without_lines(outer)
        return {a: functions.lines(outer[a], found.pop(a, None)) for a in addresses}


def _without_lines(functions: dict[int, Function]) -> dict[int, list[Line]]:
    """Neighbours in one function share their list."""
    frames: dict[int, list[Line]] = {}
    lines: list[Line] = []
    for address, function in functions.items():
        if not lines or lines[0].function is not function:
            lines = [Line(function, 0)]
        frames[address] = lines
    return frames


def _source_frames(
    dwarf: DwarfSections, debug_files: DebugFiles, outer: dict[int, Function]
) -> dict[int, list[SourceFrame]]:
    # No unit covers a stub, and to learn that we would have to ask them all.
    addresses = [address for address in outer if not outer[address].name.endswith("@plt")]
    nameless = {address for address in addresses if not outer[address].system_name}
    resolver = SourceResolver(dwarf, debug_files)
    resolver.resolve(addresses, nameless)
    if resolver.fault:
        debug_files.note(f"some source lines are missing: {resolver.fault}")
    return resolver.frames


class _Functions:
    """Makes each function once for each file that it has lines in."""

    def __init__(self, found: dict[int, list[SourceFrame]], parse_budget: ParseBudget) -> None:
        declared = {frame.function for frames in found.values() for frame in frames}
        demangled = demangle_all({function.symbol for function in declared})
        self._named: dict[Declaration, Function] = {}
        for declaration in declared:
            if declaration.symbol or declaration.path:
                named = self._named[declaration] = _named(
                    declaration, demangled[declaration.symbol]
                )
                if declaration.path:  # each has its own copy of its scope's name
                    parse_budget.keep(len(named.name))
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


# MERGED: Keeps files open and indexed from one window to the next, as far as there is room.


_MAX_BYTES = 48 << 20


class SymbolizerCache:
    def __init__(self, with_lines: bool) -> None:
        self._with_lines = with_lines
        self._finders: dict[Image, Symbolizer] = {}  # the least lately used first

    def frames_at(self, image: Image, addresses: list[int]) -> dict[int, list[Line]]:
        finder = self._finders.pop(image, None)
        finder = self._finders[image] = finder or Symbolizer(image, self._with_lines, True)
        before = finder.footprint()
        frames = finder.frames_at(addresses)
        if finder.footprint() > before:
            self._make_room()
        return frames

    def remove(self, image: Image) -> None:
        if finder := self._finders.pop(image, None):
            finder.close()

    def clear(self) -> None:
        for image in list(self._finders):
            self.remove(image)

    def _make_room(self) -> None:
        excess = sum(finder.footprint() for finder in self._finders.values()) - _MAX_BYTES
        for image, finder in list(self._finders.items())[:-1]:
            if excess > 0:
                excess -= finder.footprint()
                self.remove(image)
