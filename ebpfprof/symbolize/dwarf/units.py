"""Units by their offset, in a file and in those that it refers to."""

# Compiled with mypyc.

from array import array
from bisect import bisect_right
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import forms
from ebpfprof.symbolize.dwarf.abbreviations import Abbreviations
from ebpfprof.symbolize.dwarf.forms import Value
from ebpfprof.symbolize.dwarf.scopes import Scopes
from ebpfprof.symbolize.dwarf.sections import Sections
from ebpfprof.symbolize.dwarf.unit import Header, Unit

MAX_UNITS: Final = 1 << 20

_MAX_CACHED_UNITS: Final = 256
_MAX_CACHED_BYTES: Final = 16 << 20


class Units:
    """Keeps the last few: after LTO or dwz, units refer to each other all the time."""

    def __init__(self) -> None:
        self._units: dict[tuple[Sections, int], Unit] = {}
        self._tables: dict[tuple[Sections, int, int, int, int], Abbreviations] = {}
        self._scopes: dict[Unit, Scopes] = {}
        self._bounds: dict[Sections, array[int]] = {}  # of the units, as far as they are known

    def at(self, sections: Sections, start: i64, abbreviations_base: i64 = 0) -> Unit:
        unit = self._units.get((sections, start))
        if unit is None:
            self._make_room()
            header = Header(sections, start)
            table = self._abbreviations(sections, header, abbreviations_base)
            unit = self._units[sections, start] = Unit(sections, header, table)
        return unit

    def follow(self, unit: Unit, reference: Value) -> tuple[Unit | None, i64]:
        """The unit and the offset of an entry. There is no unit if its file was not found."""
        meaning, offset = reference.meaning, reference.number
        if meaning == forms.UNIT_REFERENCE:
            return unit, unit.start + offset
        if meaning == forms.FILE_REFERENCE:
            if unit.start <= offset < unit.end:
                return unit, offset
            return self._holding(unit.sections, offset), offset
        supplement = unit.sections.supplement() if meaning == forms.SUPPLEMENT_REFERENCE else None
        return self._holding(supplement, offset) if supplement else None, offset

    def scopes(self, unit: Unit) -> Scopes:
        if unit not in self._scopes:
            self._make_room()
            self._scopes[unit] = Scopes(unit)
        return self._scopes[unit]

    def _holding(self, sections: Sections, offset: i64) -> Unit:
        bounds = self._bounds.get(sections)
        if bounds is None:
            bounds = self._bounds[sections] = array("q", [0])
        while bounds[-1] <= offset and len(bounds) <= MAX_UNITS:
            bounds.append(sections.reader("info", bounds[-1]).length()[0])
        if not 0 <= offset < bounds[-1]:
            raise BadFileError("a reference leads to no unit")
        return self.at(sections, bounds[bisect_right(bounds, offset) - 1])

    def _abbreviations(self, sections: Sections, header: Header, base: i64) -> Abbreviations:
        start, encoding = base + header.abbreviations, header.encoding
        key = (
            sections,
            int(start),
            int(encoding.version),
            int(encoding.address_size),
            int(encoding.offset_size),
        )
        if key not in self._tables:
            self._tables[key] = Abbreviations(sections.reader("abbrev", start), encoding)
        return self._tables[key]

    def _make_room(self) -> None:
        size: i64 = 0
        for table in self._tables.values():
            size += table.footprint()
        for scopes in self._scopes.values():
            size += scopes.footprint()
        if size > _MAX_CACHED_BYTES or len(self._units) >= _MAX_CACHED_UNITS:
            self._units.clear()
            self._tables.clear()
            self._scopes.clear()
