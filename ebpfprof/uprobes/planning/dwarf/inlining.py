"""Finds the out-of-line and inlined instances of the traced functions in DWARF.

This package builds on the symbolizer's DWARF reader, not on pyelftools, which cannot read split
DWARF (.dwo, .dwp) and is too slow to search a file. In libc's 5.8 MB of .debug_info it takes 3 s of
CPU to open every unit, and 10 s to visit every entry. Here, finding one function with its inlined
copies and parameters takes 0.15 to 0.5 s, uncompiled. pyelftools does parse the location
expressions and line programs.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.runtimes.registry import is_go_program
from ebpfprof.symbolize.demangle import demangle_all, spell_as_demangled
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.entries import CONSTANT, Attributes, number_of
from ebpfprof.symbolize.dwarf.functions import Declaration, Declarations, FunctionInstance
from ebpfprof.symbolize.dwarf.lines import LineTable
from ebpfprof.symbolize.dwarf.ranges import NO_ADDRESS, AddressSet, UnitFinder, ranges_of
from ebpfprof.symbolize.dwarf.split import SplitUnits
from ebpfprof.symbolize.dwarf.units import DwarfSections, Unit, UnitCache, dwarf_of
from ebpfprof.uprobes.planning.dwarf.instances import instances_in
from ebpfprof.uprobes.planning.dwarf.parameters import Prototype, origins, prototype_of
from ebpfprof.uprobes.planning.dwarf.search import UnitSearch
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.patterns import Globs

if TYPE_CHECKING:
    from ebpfprof.uprobes.planning.dwarf.markers import InlineMarkers

_MAX_MARKER_DISTANCE = 64  # bytes, ahead of the copy's own code


class SourceFunction(NamedTuple):
    """A function in the source. All its instances share one."""

    name: str
    symbol: str  # mangled, if DWARF gives that
    file: str  # only of one that is private to its unit
    line: int
    column: int


class TracedInstance(NamedTuple):
    """An out-of-line or inlined copy of a traced function."""

    source: SourceFunction
    entries: list[int]  # several, where the compiler has repeated an inlined copy
    ranges: list[tuple[int, int]]
    prototype: Prototype | None
    file: str = ""  # that declares it
    has_entry: bool = True  # otherwise its first range is used, and repeats are unknown


class TracedInstances(NamedTuple):
    out_of_line: dict[int, TracedInstance]  # by its start
    inlined: list[TracedInstance]
    fault: str = ""  # why some instances may be missing


def find_instances(
    functions: FileFunctions,
    globs: Sequence[str],
    matched: list[ElfFunction],
    with_parameters: bool,
) -> TracedInstances:
    with functions.tables.debug_files(functions.path) as debug_files:
        debug = debug_files.debug_file(functions.may_download)
        if (sections := dwarf_of(debug_files, debug, ParseBudget())) is None:
            return TracedInstances({}, [])
        with closing(sections):
            search = _InstanceSearch(functions, Globs(globs), matched, with_parameters)
            return search.run(sections, debug_files)


class _InstanceSearch:
    def __init__(
        self,
        functions: FileFunctions,
        globs: Globs,
        matched: list[ElfFunction],
        with_parameters: bool,
    ) -> None:
        self._functions = functions
        self._globs = globs
        self._starts = {function.start for function in matched}
        self._with_parameters = with_parameters
        self._units = UnitCache()
        self._declarations = Declarations(self._units)
        self._sources: dict[Declaration, SourceFunction] = {}
        self._files: dict[SourceFunction, str] = {}
        self._names: dict[Declaration, str] = {}
        self._aliased: set[str] = set()  # DWARF's names for functions that matched by a symbol
        self._seen: set[int] = set()  # the linker keeps one of the units' copies of a function
        self._table: tuple[Unit, LineTable] | None = None
        self._found = TracedInstances({}, [])

    def run(self, sections: DwarfSections, debug_files: DebugFiles) -> TracedInstances:
        """A damaged unit is skipped, and the others are still read."""
        words = self._globs.name_parts
        search, fault = UnitSearch(sections, words, is_go_program(self._functions.tables.elf)), ""
        try:
            with closing(SplitUnits(debug_files, self._units, sections.parse_budget)) as split:
                starts = sorted(start for start in self._starts if start < NO_ADDRESS)
                coverage = UnitFinder(sections, self._units, AddressSet(starts, 1, -1))
                if starts:
                    coverage.find()
                others = [s for s in search.starts(self._units) if s not in coverage.by_unit]
                for start in [*coverage.by_unit, *others]:
                    sections.parse_budget.tick()
                    try:
                        with split.full_unit(self._units.at(sections, start)) as unit:
                            is_certain = start in coverage.by_unit or not unit.skeleton
                            if is_certain or search.may_be_in_split(unit):
                                self._read(unit)
                    except BadFileError as error:
                        fault = fault or str(error)
        except (BadFileError, OSError, OverflowError, ValueError) as error:
            fault = str(error)
        return self._found._replace(fault=fault)

    def _read(self, unit: Unit) -> None:
        entries = dict(instances_in(unit))
        declared = {
            die: self._declarations.of(unit, die, True) for die in self._live(unit, entries)
        }
        self._name(set(declared.values()) - self._names.keys())

        def instance(
            die: FunctionInstance, at: int, ranges: list[tuple[int, int]]
        ) -> TracedInstance:
            source, prototype = self._source(unit, die, declared[die]), None
            if self._with_parameters:
                outermost = die
                while outermost.caller:
                    outermost = outermost.caller
                prototype = prototype_of(self._units, unit, die.offset, entries[outermost])
            has_entry = die.caller is None or codes.ENTRY_PC in entries[die]
            return TracedInstance(source, [at], ranges, prototype, self._files[source], has_entry)

        for die, declaration in declared.items():
            if die.caller is None:
                ranges = ranges_of(unit, entries[die])
                for start in self._starts.intersection(start for start, _ in ranges):
                    self._aliased.add(declaration.symbol or self._names[declaration])
                    self._found.out_of_line[start] = instance(die, start, ranges)
        wanted = set(filter(self._is_wanted, set(declared.values())))
        copies: dict[FunctionInstance, TracedInstance] = {}
        for die, declaration in declared.items():
            if die.caller and declaration in wanted:
                ranges = ranges_of(unit, entries[die])
                if (first := _entry_of(unit, entries[die], ranges)) is not None:
                    copies[die] = instance(die, first, ranges)
        self._add_repeats(unit, [copy for copy in copies.values() if copy.has_entry])
        for die, copy in copies.items():
            assert die.caller
            around = declared[die.caller]
            # GCC splits a part off a function, and may inline it again, as if called by its name.
            place = die.line, number_of(entries[die], codes.CALL_COLUMN)
            is_at_name = place in ((0, 0), (copy.source.line, copy.source.column))
            if not (is_at_name and self._source(unit, die.caller, around) == copy.source):
                self._found.inlined.append(copy)

    def _live(
        self, unit: Unit, entries: dict[FunctionInstance, Attributes]
    ) -> list[FunctionInstance]:
        """Drops the functions that the linker has discarded."""
        live: dict[FunctionInstance, None] = {}
        for die, entry in entries.items():
            if die.caller is None:
                start = next((start for start, _ in ranges_of(unit, entry)), 0)
                is_new = start > 0 and start not in self._seen
                if is_new and self._functions.code.is_executable(start):
                    self._seen.add(start)
                    live[die] = None
            elif die.caller in live:
                live[die] = None
        return list(live)

    def _name(self, declarations: set[Declaration]) -> None:
        """A symbol that cannot match stays mangled."""
        symbols = {each.symbol for each in declarations}
        plain = demangle_all(filter(self._globs.may_match_demangled, symbols))
        for each in declarations:
            outer = [plain.get(each.symbol, each.symbol)] if each.symbol else []
            self._names[each] = "::".join([*outer, *map(spell_as_demangled, each.path)])

    def _is_wanted(self, declaration: Declaration) -> bool:
        name = self._names[declaration]
        symbol = "" if declaration.path else declaration.symbol
        is_alias = (symbol or name) in self._aliased
        return bool(name) and (
            is_alias or any(map(self._globs.match, filter(None, (name, symbol))))
        )

    def _source(
        self, unit: Unit, die: FunctionInstance, declaration: Declaration
    ) -> SourceFunction:
        if declaration not in self._sources:
            chain = origins(self._units, unit, die.offset)
            column = next(filter(None, (number_of(e[2], codes.DECL_COLUMN) for e in chain)), 0)
            files = ((u, e[codes.DECL_FILE]) for u, _, e in chain if codes.DECL_FILE in e)
            is_private = not any(codes.EXTERNAL in entry for _, _, entry in chain)
            holder, index = next(files, (unit, None))
            file = self._file_name(holder, index.number) if index else ""
            symbol = "" if declaration.path else declaration.symbol
            name = self._names[declaration]
            if name == symbol:
                name = demangle_all([symbol])[symbol]
            source = SourceFunction(
                name, symbol, file if is_private else "", declaration.line, column
            )
            self._sources[declaration], self._files[source] = source, file
        return self._sources[declaration]

    def _file_name(self, unit: Unit, index: int) -> str:
        unit = unit.skeleton or unit
        if self._table is None or self._table[0] is not unit:
            if (offset := unit.root.get(codes.STMT_LIST)) is None:
                return ""
            self._table = unit, LineTable(unit, offset.number, {})
        return self._table[1].file(index)

    def _add_repeats(self, unit: Unit, copies: list[TracedInstance]) -> None:
        """Adds the entries of unrolled copies. Each belongs to the copy whose code comes next."""
        by_source: dict[SourceFunction, list[TracedInstance]] = {}
        for copy in copies:
            if copy.source.column:
                by_source.setdefault(copy.source, []).append(copy)
        if not by_source:
            return
        from ebpfprof.uprobes.planning.dwarf.markers import InlineMarkers  # noqa: PLC0415 - pyelftools is slow

        markers = InlineMarkers(unit)
        for source, alike in by_source.items():
            unit.sections.parse_budget.tick()
            others = [c for c in copies if c.source[2:] == source[2:]]  # a template's instances
            known = Counter(copy.entries[0] for copy in others)
            for address in (_marked(markers, alike) - known).elements():
                distance, owner = min((_distance(address, c), n) for n, c in enumerate(others))
                is_ours = distance <= _MAX_MARKER_DISTANCE and others[owner].source == source
                if is_ours and address not in self._seen:
                    others[owner].entries.append(address)


def _marked(markers: "InlineMarkers", copies: list[TracedInstance]) -> Counter[int]:
    found = (markers.like(c.entries[0], c.source.line, c.source.column) for c in copies)
    return Counter(next(filter(None, found), []))


def _distance(address: int, copy: TracedInstance) -> int:
    ahead = (max(start - address, 0) for start, end in copy.ranges if address < max(end, start + 1))
    return min(ahead, default=NO_ADDRESS)


def _entry_of(unit: Unit, entry: Attributes, ranges: list[tuple[int, int]]) -> int | None:
    given, first = entry.get(codes.ENTRY_PC), ranges[0][0] if ranges else None
    if given is None:
        return first
    if given.meaning == CONSTANT:
        return None if first is None else first + given.number
    return unit.address(given)
