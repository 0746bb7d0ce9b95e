"""Resolves addresses to source frames, one unit at a time."""

# Compiled with mypyc.

from typing import Final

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
from ebpfprof.symbolize.dwarf.lines import LineRow, LineTable, rows_at
from ebpfprof.symbolize.dwarf.ranges import NO_ADDRESS, AddressSet, UnitFinder
from ebpfprof.symbolize.dwarf.split import SplitUnits
from ebpfprof.symbolize.dwarf.units import DwarfSections, Unit, UnitCache, line_number

_FRAME_BYTES: Final = 64
_UNDECLARED: Final = Declaration("", [], 0)


class SourceFrame:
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
            for index, address in enumerate(wanted.addresses):
                row = rows[index] if rows else None
                frames = self._frames(whole, table, row, calls[index], address in nameless)
                self._parse_budget.keep(_FRAME_BYTES * len(frames))
                self.frames[address] = frames

    def _frames(
        self,
        unit: Unit,
        table: LineTable | None,
        row: LineRow | None,
        call: FunctionInstance | None,
        is_nameless: bool,
    ) -> list[SourceFrame]:
        file = table.file(row.file) if table and row else ""
        line: i64 = row.line if row else 0
        frames: list[SourceFrame] = []
        while call and call.caller:
            function = self._declarations.of(unit, call, True)
            if function.symbol or function.path:
                frames.append(SourceFrame(function, file, line))
            file, line, call = table.file(call.file) if table else "", call.line, call.caller
        function = self._declarations.of(unit, call, is_nameless) if call else _UNDECLARED
        frames.append(SourceFrame(function, file, line))
        return frames
