"""Split DWARF: the program has a skeleton of each unit, and a .dwo or .dwp file the rest."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ebpfprof.binary.debug_files import DebugFiles
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.entries import number_of
from ebpfprof.symbolize.dwarf.units import DwarfSections, Unit, UnitCache

# Columns of a package's index. GNU's and DWARF 5's agree on the first three.
_INFO, _ABBREV, _STR_OFFSETS, _RNGLISTS = 1, 3, 6, 8
_INDEX_HEADER_BYTES = 16
_MAX_COLUMNS = 16


class SplitUnits:
    def __init__(
        self, debug_files: DebugFiles, units: UnitCache, parse_budget: ParseBudget
    ) -> None:
        self._debug_files = debug_files
        self._units = units
        self._parse_budget = parse_budget
        self._packages: list[DwarfSections] | None = None

    @contextmanager
    def full_unit(self, unit: Unit) -> Iterator[Unit]:
        """The unit with the DIEs. If it is not found, the skeleton, which still has the lines."""
        if codes.DWO_NAME not in unit.root:
            yield unit
            return
        if packed := self._in_packages(unit):
            yield packed
            return
        name = os.fsdecode(unit.string(unit.root.get(codes.DWO_NAME)))
        folder = os.fsdecode(unit.string(unit.root.get(codes.COMP_DIR)))
        for elf in self._debug_files.split_files(name, folder):
            with closing(DwarfSections(elf, self._parse_budget, is_split=True)) as sections:
                if split := self._in_file(sections, unit):
                    yield split
                    return
        self._debug_files.warn(
            "some inlined frames are missing: give --debug-dir with this build's .dwo or .dwp"
        )
        yield unit

    def close(self) -> None:
        for package in self._packages or ():
            package.close()

    def _in_packages(self, skeleton: Unit) -> Unit | None:
        if self._packages is None:
            files = self._debug_files.packages()
            self._packages = [
                DwarfSections(elf, self._parse_budget, is_split=True, cache=self._debug_files.cache)
                for elf in files
            ]
        for package in self._packages:
            offsets = _contributions(package, skeleton.split_id)
            if _INFO in offsets:
                unit = self._units.at(package, offsets[_INFO], offsets.get(_ABBREV, 0))
                return _joined(unit, skeleton, offsets)
        return None

    def _in_file(self, sections: DwarfSections, skeleton: Unit) -> Unit | None:
        start = 0
        while start < sections.content("info").size:
            unit = self._units.at(sections, start)
            if unit.split_id == skeleton.split_id:  # otherwise it is stale, or a type unit
                return _joined(unit, skeleton, {})
            start = unit.end
        return None


def _joined(unit: Unit, skeleton: Unit, offsets: dict[int, int]) -> Unit:
    if unit.skeleton is None:
        unit.skeleton = skeleton
        unit.text_base += offsets.get(_STR_OFFSETS, 0)
        if unit.encoding.version >= 5:
            unit.lists_start = offsets.get(_RNGLISTS, 0)
        else:
            unit.lists_start = number_of(skeleton.root, codes.GNU_RANGES_BASE)
    return unit


def _contributions(package: DwarfSections, split_id: int) -> dict[int, int]:
    """The offset of a unit's contribution to each section, from the package's hash table."""
    index = package.reader("cu_index", 4)
    if index.content.size < _INDEX_HEADER_BYTES:
        return {}
    columns, _, slots = index.number(4), index.number(4), index.number(4)
    if columns > _MAX_COLUMNS or slots & slots - 1:
        raise BadFileError("the index of its .dwp is damaged")

    def number_at(position: int, size: int) -> int:
        package.parse_budget.tick()
        index.seek(_INDEX_HEADER_BYTES + position)
        return index.number(size)

    def row(number: int) -> list[int]:
        return [number_at(12 * slots + 4 * (number * columns + n), 4) for n in range(columns)]

    for probe in range(slots):
        slot = split_id + probe * (split_id >> 32 | 1) & slots - 1
        number = number_at(8 * slots + 4 * slot, 4)
        if number == 0:
            break
        if number_at(8 * slot, 8) == split_id:
            return dict(zip(row(0), row(number), strict=True))
    return {}
