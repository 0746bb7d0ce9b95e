"""Resolves addresses to source frames, one unit at a time."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.elf import BadFileError
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.functions import (
    Declaration,
    Declarations,
    FunctionInstance,
    innermost_calls,
)
from ebpfprof.symbolize.dwarf.lines import LineTable, rows_at
from ebpfprof.symbolize.dwarf.ranges import NO_ADDRESS, AddressSet, UnitFinder
from ebpfprof.symbolize.dwarf.split import SplitUnits
from ebpfprof.symbolize.dwarf.units import DwarfSections, Unit, UnitCache, line_number

_FRAME_BYTES: Final = 64
_UNDECLARED: Final = Declaration("", [], 0)


@mypyc_attr(acyclic=True)
class SourceFrame:
    """The addresses in one inlined call share the frames of its callers."""

    def __init__(self, function: Declaration, file: str, line: i64) -> None:
        self.function = function
        self.file = file
        self.line: i64 = line_number(line)


class SourceResolver:
    """Fills `frames`. A damaged unit affects only its own addresses."""

    def __init__(self, sections: DwarfSections, debug_files: DebugFiles) -> None:
        elf, parse_budget = sections.elf, sections.parse_budget
        self.frames: dict[int, list[SourceFrame]] = {}  # innermost first
        self.error = ""  # the first problem found
        self._parse_budget = parse_budget
        self._sections = sections
        self._units = UnitCache()
        self._declarations = Declarations(self._units)
        self._split = SplitUnits(debug_files, self._units, parse_budget)
        self._paths: dict[str, str] = {}
        code = [section.address for section in elf.sections if section.is_code]
        self._code_start: i64 = min(max(min(code) if code else 0, 1), NO_ADDRESS)
        arch = BY_ELF_MACHINE.get(elf.machine)
        self._address_mask: i64 = ~arch.instruction_set_mask if arch else -1

    def resolve(self, addresses: list[int], nameless: set[int]) -> None:
        """The outermost function's name is read only for the addresses in `nameless`."""
        try:
            finder = UnitFinder(self._sections, self._units, self._address_set(addresses))
            finder.find()
            self.error = finder.error
            for start in sorted(finder.by_unit):
                try:
                    self._resolve_unit(start, self._address_set(finder.by_unit[start]), nameless)
                except BadFileError as error:
                    self.error = self.error or str(error)
        except StalledError:
            raise
        except (OSError, OverflowError, ValueError) as error:  # a full disk, or a huge number
            self.error = self.error or str(error)
        finally:
            self._split.close()

    def _address_set(self, addresses: list[int]) -> AddressSet:
        ordered = sorted([address for address in addresses if 0 <= address < NO_ADDRESS])
        return AddressSet(ordered, self._code_start, self._address_mask)

    def _resolve_unit(self, start: i64, wanted: AddressSet, nameless: set[int]) -> None:
        unit = self._units.at(self._sections, start)
        offset = unit.root.get(codes.STMT_LIST)
        table = LineTable(unit, offset.number, self._paths) if offset else None
        rows = rows_at(table, wanted) if table else []
        with self._split.full_unit(unit) as whole:
            calls = innermost_calls(whole, wanted)
            by_symbol = _UnitFrames(whole, table, self._declarations, False)
            by_dwarf = _UnitFrames(whole, table, self._declarations, True)
            for index, address in enumerate(wanted.addresses):
                row = rows[index] if rows else None
                maker = by_dwarf if address in nameless else by_symbol
                file = table.file(row.file) if table and row else ""
                frames = maker.frames(calls[index], file, row.line if row else i64(0))
                self._parse_budget.keep(_FRAME_BYTES * len(frames))
                self.frames[address] = frames


class _UnitFrames:
    """Reads the declaration and the callers of each function instance once."""

    def __init__(
        self, unit: Unit, table: LineTable | None, declarations: Declarations, names_outer: bool
    ) -> None:
        self._unit = unit
        self._table = table
        self._declarations = declarations
        self._names_outer = names_outer
        self._known: dict[FunctionInstance, tuple[Declaration, list[SourceFrame]]] = {}

    def frames(self, call: FunctionInstance | None, file: str, line: i64) -> list[SourceFrame]:
        if call is None:
            return [SourceFrame(_UNDECLARED, file, line)]
        if call not in self._known:
            self._known[call] = self._read(call)
        function, callers = self._known[call]
        if callers and not (function.symbol or function.path):
            return callers
        return [SourceFrame(function, file, line), *callers]

    def _read(self, call: FunctionInstance) -> tuple[Declaration, list[SourceFrame]]:
        if call.caller is None:
            return self._declarations.of(self._unit, call, self._names_outer), []
        function = self._declarations.of(self._unit, call, True)
        file = self._table.file(call.file) if self._table else ""
        return function, self.frames(call.caller, file, call.line)
