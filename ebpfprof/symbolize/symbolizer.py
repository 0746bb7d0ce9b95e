"""Finds the frames at addresses in an image. Symbols name the outer one; DWARF adds the rest."""

# Compiled with mypyc.

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Final

from ebpfprof.binary.debug_files import has_dwarf
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import IndexedSymbols, Symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.symbolize.demangle import demangle_all, may_demangle, spell_as_demangled
from ebpfprof.symbolize.dwarf.functions import Declaration
from ebpfprof.symbolize.dwarf.resolver import SourceFrame, SourceResolver
from ebpfprof.symbolize.dwarf.units import DwarfSections, dwarf_of
from ebpfprof.symbolize.symbol_names import Demangler, SymbolNamer

if TYPE_CHECKING:
    from ebpfprof.symbolize.stored_names import StoredNames

_MIN_STORED_NAMES: Final = 64  # demangling fewer costs less than using the cache on disk
_DWARF_FOOTPRINT: Final = 4 << 20  # about what the blocks and inflated copies of open sections take
_MAX_CACHE_BYTES: Final = 48 << 20


class SymbolizeResult:
    def __init__(self, frames: dict[int, list[Line]], failure: str = "") -> None:
        self.frames = frames  # by link address: at least one frame, innermost first
        self.failure = failure  # an Outcome's value, if the frames are only FILE+ADDRESS


class Symbolizer:
    """Symbolizes one image. The files that it opens stay open until `close`.

    `is_reused` builds an index of the symbols, which pays off over several calls.
    """

    def __init__(self, image: Image, with_lines: bool, is_reused: bool = False) -> None:
        self._image = image
        self._with_lines = with_lines
        self._is_reused = is_reused
        self._cleanup = ExitStack()
        self._native: _NativeSymbolizer | None = None
        self._runtime_budget = ParseBudget()

    def symbolize(self, addresses: list[int]) -> SymbolizeResult:
        """Takes link addresses. It does not raise: one bad file must not cost the profile."""
        try:
            return SymbolizeResult(self._frames_at(addresses))
        except StalledError:
            self._image.should_reopen = True
            return self._failed(addresses, "file-stalled", "its file system does not answer")
        except Exception as error:
            cause = f"internal error, please report: {error!r}"
            return self._failed(addresses, "internal-error", cause)

    def footprint(self) -> int:
        """The approximate memory use, in bytes."""
        return self._native.footprint() if self._native else 0

    def close(self) -> None:
        self._native = None
        self._cleanup.close()

    def _frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        tables = self._image.tables
        if tables is not None and not tables.elf.is_rewritten():
            frames = self._look_up(tables, _sorted_once_each(addresses))
            if not tables.elf.is_rewritten():  # it may have changed while we read it
                return frames
        # Without function bounds, a name for each address would only scatter the weight.
        whole_file = Function(os.path.basename(self._image.path), "")
        return _without_lines(addresses, [whole_file] * len(addresses))

    def _look_up(self, tables: ElfTables, addresses: list[int]) -> dict[int, list[Line]]:
        # A runtime's table is faster than DWARF, and has the names that its own tools show.
        frames = self._runtime_frames(tables, addresses)
        if others := [a for a in addresses if a not in frames] if frames else addresses:
            if self._native is None:
                self._native = _NativeSymbolizer(
                    self._image.path, tables, self._with_lines, self._is_reused, self._cleanup
                )
            native = self._native.frames_at(others)
            frames = frames | native if frames else native
        return frames

    def _runtime_frames(self, tables: ElfTables, addresses: list[int]) -> dict[int, list[Line]]:
        table = tables.runtime_table
        if table is None:
            return {}
        self._runtime_budget.renew()
        try:
            return table.frames_at(addresses, self._with_lines, self._runtime_budget)
        except BadFileError as error:
            self._warn(f"the names in its runtime's table were not used: {error}")
            return {}

    def _failed(self, addresses: list[int], failure: str, cause: str) -> SymbolizeResult:
        self.close()
        self._warn(f"some frames have no names: {cause}")
        name = os.path.basename(self._image.path)
        functions = [Function(f"{name}+{address:#x}", "") for address in addresses]
        return SymbolizeResult(_without_lines(addresses, functions), failure)

    def _warn(self, problem: str) -> None:
        if self._image.tables:
            with self._image.tables.debug_files(self._image.path) as debug_files:
                debug_files.warn(problem)


class SymbolizerCache:
    """Keeps symbolizers open from one window to the next, up to a limit on their memory."""

    def __init__(self, with_lines: bool) -> None:
        self._with_lines = with_lines
        self._symbolizers: dict[Image, Symbolizer] = {}  # the least recently used first

    def symbolize(self, image: Image, addresses: list[int]) -> SymbolizeResult:
        symbolizer = self._symbolizers.pop(image, None) or Symbolizer(image, self._with_lines, True)
        self._symbolizers[image] = symbolizer
        before = symbolizer.footprint()
        result = symbolizer.symbolize(addresses)
        if symbolizer.footprint() > before:
            self._evict()
        return result

    def remove(self, image: Image) -> None:
        if symbolizer := self._symbolizers.pop(image, None):
            symbolizer.close()

    def clear(self) -> None:
        for image in list(self._symbolizers):
            self.remove(image)

    def _evict(self) -> None:
        excess = sum(each.footprint() for each in self._symbolizers.values()) - _MAX_CACHE_BYTES
        for image, symbolizer in list(self._symbolizers.items())[:-1]:
            if excess > 0:
                excess -= symbolizer.footprint()
                self.remove(image)


class _NativeSymbolizer:
    """Uses the symbols and DWARF of a file and of its debug files."""

    def __init__(
        self, path: str, tables: ElfTables, with_lines: bool, is_reused: bool, cleanup: ExitStack
    ) -> None:
        elf = tables.elf
        self._debug_files = debug_files = cleanup.enter_context(tables.debug_files(path))
        is_complete = has_dwarf(elf) if with_lines else elf.section(".symtab") is not None
        if is_reused:
            symbols: Symbols = IndexedSymbols(debug_files, may_download=not is_complete)
        else:
            symbols = Symbols(debug_files, may_download=not is_complete)
        self._symbols, self._parse_budget = symbols, symbols.parse_budget
        self._stored: StoredNames | None = None
        self._is_first_call = True
        self._namer = SymbolNamer(path, tables, symbols, self._demangle)
        debug = symbols.debug_file
        self._dwarf = dwarf_of(debug_files, debug, self._parse_budget) if with_lines else None
        if self._dwarf is not None:
            cleanup.callback(self._dwarf.close)

    def footprint(self) -> int:
        return self._symbols.footprint() + (_DWARF_FOOTPRINT if self._dwarf else 0)

    def frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        self._parse_budget.renew()
        frames = self._frames_at(addresses)
        if self._stored:
            self._stored.save()
        # Later calls have few new names, and keeping all the stored ones would take memory.
        self._stored, self._is_first_call = None, False
        return frames

    def _demangle(self, symbols: set[str]) -> dict[str, str]:
        may_load = self._is_first_call and self._stored is None
        if may_load and len([s for s in symbols if may_demangle(s)]) >= _MIN_STORED_NAMES:
            from ebpfprof.symbolize.stored_names import stored_names  # noqa: PLC0415 - C needs none

            self._stored = stored_names(self._debug_files.elf, self._debug_files.cache)
        return self._stored.demangle_all(symbols) if self._stored else demangle_all(symbols)

    def _frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        outer = self._namer.name(addresses)
        if self._dwarf is None:
            return _without_lines(addresses, outer)
        found = self._source_frames(self._dwarf, addresses, outer)
        try:
            builder = _LineBuilder(found, self._parse_budget, self._demangle)
        except BadFileError as error:
            self._debug_files.warn(f"its source lines were not used: {error}")
            return _without_lines(addresses, outer)
        return {a: builder.lines(outer[n], found.pop(a, None)) for n, a in enumerate(addresses)}

    def _source_frames(
        self, dwarf: DwarfSections, addresses: list[int], outer: list[Function]
    ) -> dict[int, list[SourceFrame]]:
        # No unit covers a PLT stub, and a search for one would read every unit.
        wanted = [a for n, a in enumerate(addresses) if not outer[n].name.endswith("@plt")]
        nameless = {a for n, a in enumerate(addresses) if not outer[n].system_name}
        resolver = SourceResolver(dwarf, self._debug_files)
        resolver.resolve(wanted, nameless)
        if resolver.error:
            self._debug_files.warn(f"some source lines are missing: {resolver.error}")
        return resolver.frames


class _LineBuilder:
    """Converts DWARF's frames to the profile's, with one Function for each name and file."""

    def __init__(
        self, found: dict[int, list[SourceFrame]], parse_budget: ParseBudget, demangler: Demangler
    ) -> None:
        declarations = {frame.function for frames in found.values() for frame in frames}
        demangled = demangler({declaration.symbol for declaration in declarations})
        self._named: dict[Declaration, Function] = {}
        for declaration in declarations:
            if declaration.symbol or declaration.path:
                function = _function_for(declaration, demangled[declaration.symbol])
                self._named[declaration] = function
                if declaration.path:  # each has its own copy of its scope's name
                    parse_budget.keep(len(function.name))
        self._functions: dict[tuple[Function, str, int], Function] = {}
        # What was made for the addresses since the outer function last changed.
        self._last_by_symbol: Function | None = None
        self._lines: dict[SourceFrame, Line] = {}
        self._in_file: dict[Declaration, Function] = {}

    def lines(self, by_symbol: Function, frames: list[SourceFrame] | None) -> list[Line]:
        if frames is None:
            return [Line(by_symbol, 0)]
        if by_symbol is not self._last_by_symbol:
            self._last_by_symbol, self._lines, self._in_file = by_symbol, {}, {}
        return [self._lines.get(frame) or self._line(frame, by_symbol) for frame in frames]

    def _line(self, frame: SourceFrame, by_symbol: Function) -> Line:
        function = self._in_file.get(frame.function)
        if function is None or function.file != frame.file:
            function = self._in_file[frame.function] = self._function(frame, by_symbol)
        line = self._lines[frame] = Line(function, frame.line)
        return line

    def _function(self, frame: SourceFrame, by_symbol: Function) -> Function:
        named = self._named.get(frame.function, by_symbol)
        key = (named, frame.file, int(frame.function.line))
        function = self._functions.get(key)
        if function is None:
            function = Function(named.name, named.system_name, key[1], key[2])
            self._functions[key] = function
        return function


def _sorted_once_each(addresses: list[int]) -> list[int]:
    """A set would take several times the memory of the list."""
    ordered = sorted(addresses)
    return [a for n, a in enumerate(ordered) if n == 0 or a != ordered[n - 1]]


def _function_for(declaration: Declaration, demangled: str) -> Function:
    if not declaration.path:
        return Function(demangled, declaration.symbol)
    name = spell_as_demangled("::".join(declaration.path))
    if demangled:
        name = f"{demangled}::{name}"
    # In C the name is the symbol. pprof would strip the brackets from a C++ name given as one.
    return Function(name, "" if "::" in name or "<" in name else name)


def _without_lines(addresses: list[int], functions: list[Function]) -> dict[int, list[Line]]:
    """Adjacent addresses in one function share their list."""
    frames: dict[int, list[Line]] = {}
    lines: list[Line] = []
    for index, address in enumerate(addresses):
        function = functions[index]
        if not lines or lines[0].function is not function:
            lines = [Line(function, 0)]
        frames[address] = lines
    return frames
