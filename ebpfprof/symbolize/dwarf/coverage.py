"""Which unit holds each address."""

# Compiled with mypyc.

from contextlib import suppress

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf.ranges import Wanted, covered
from ebpfprof.symbolize.dwarf.reader import Reader
from ebpfprof.symbolize.dwarf.sections import Sections
from ebpfprof.symbolize.dwarf.units import MAX_UNITS, Units


class Coverage:
    """Asks .debug_aranges, and then the units that it leaves out: clang lists none there."""

    def __init__(self, sections: Sections, units: Units, wanted: Wanted) -> None:
        self.by_unit: dict[int, list[int]] = {}  # addresses, by the unit's start
        self.fault = ""
        self._sections = sections
        self._units = units
        self._wanted = wanted
        self._unclaimed = set(range(len(wanted.addresses)))
        self._listed: set[int] = set()

    def find(self) -> None:
        with suppress(BadFileError):  # the units themselves know as much
            self._read_index()
        try:
            self._ask_units()
        except BadFileError as error:
            self.fault = str(error)

    def _read_index(self) -> None:
        reader = self._sections.reader("aranges", 0)
        while self._unclaimed and reader.position() < reader.content.size:
            if len(self._listed) > MAX_UNITS:
                return
            self._read_set(reader)

    def _read_set(self, reader: Reader) -> None:
        start = reader.position()
        end, offset_size = reader.length()
        reader.skip(2)  # the version
        unit, size = reader.number(offset_size), reader.byte()
        if size not in (4, 8) or reader.byte():
            raise BadFileError("addresses have segments, or an odd size")
        reader.skip((start - reader.position()) % (2 * size))
        indexes: list[int] = []
        while reader.position() + 2 * size <= end:
            address = reader.number(size)
            self._wanted.collect(address, address + reader.number(size), indexes)
        reader.seek(end)
        self._listed.add(unit)
        self._claim(unit, indexes)

    def _ask_units(self) -> None:
        reader = self._sections.reader("info", 0)
        while self._unclaimed and reader.position() < reader.content.size:
            start = reader.position()
            reader.seek(reader.length()[0])
            if start not in self._listed:
                self._sections.parse_budget.tick()
                self._ask_unit(start)

    def _ask_unit(self, start: i64) -> None:
        try:
            unit = self._units.at(self._sections, start)
            self._claim(start, covered(unit, unit.root, self._wanted))
        except BadFileError as error:
            self.fault = str(error)

    def _claim(self, unit: i64, indexes: list[int]) -> None:
        """Of the units that have a copy of one inline function, the linker took the first's."""
        for index in indexes:
            if index in self._unclaimed:
                self._unclaimed.remove(index)
                self.by_unit.setdefault(unit, []).append(self._wanted.addresses[index])
