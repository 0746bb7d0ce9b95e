"""Address ranges: which addresses a DIE covers, and which unit covers each address."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.int_map import bisect_left_i64
from ebpfprof.native import i64, vec
from ebpfprof.symbolize.dwarf import entries
from ebpfprof.symbolize.dwarf.entries import Attributes, AttributeValue, Extent, extent_of
from ebpfprof.symbolize.dwarf.units import MAX_UNITS, DwarfSections, Unit, UnitCache

NO_ADDRESS: Final = (1 << 63) - 1

_MAX_REPEATS: Final = 1 << 16  # identical code folding gives many functions one range

_END_OF_LIST: Final = 0
_BASE_ADDRESSX: Final = 1
_STARTX_ENDX: Final = 2
_OFFSET_PAIR: Final = 4
_BASE_ADDRESS: Final = 5
_START_END: Final = 6
_START_LENGTH: Final = 7


class AddressSet:
    """The sorted link addresses that are being resolved. Results refer to them by index."""

    def __init__(self, addresses: list[int], code_start: i64, address_mask: i64) -> None:
        self.addresses = addresses
        self.count: i64 = len(addresses)
        self.code_start = code_start
        self.address_mask = address_mask  # clears the Thumb bit
        terminated = [*addresses, NO_ADDRESS]
        self._packed = vec[i64](terminated)

    def at(self, index: i64) -> i64:
        """NO_ADDRESS for the index after the last."""
        return self._packed[index]

    def first_from(self, address: i64) -> i64:
        """The index of the first address that is not below this one."""
        return bisect_left_i64(self._packed, address)

    def collect(self, start: i64, end: i64, indexes: list[int]) -> None:
        """Appends the indexes of the addresses in a range."""
        # The linker leaves the DIEs of discarded functions at or near address 0.
        if start < self.code_start:
            return
        index = self.first_from(start & self.address_mask)
        end &= self.address_mask
        while index < self.count and self._packed[index] < end:
            indexes.append(index)
            index += 1
        if len(indexes) > 4 * self.count + _MAX_REPEATS:
            raise BadFileError("an entry's ranges overlap")


class _RangeRecorder(AddressSet):
    """Collects the ranges themselves."""

    def __init__(self) -> None:
        super().__init__([], 0, -1)
        self.ranges: list[tuple[int, int]] = []

    def collect(self, start: i64, end: i64, indexes: list[int]) -> None:
        if len(self.ranges) == _MAX_REPEATS:
            raise BadFileError("an entry has too many ranges")
        self.ranges.append((int(start), int(end)))


def ranges_of(unit: Unit, entry: Attributes) -> list[tuple[int, int]]:
    """A DIE's ranges in their listed order, including empty ones."""
    covered(unit, extent_of(entry), found := _RangeRecorder())
    return found.ranges


def covered(unit: Unit, extent: Extent, wanted: AddressSet) -> list[int]:
    """The indexes of the addresses that a DIE covers."""
    indexes: list[int] = []
    ranges, low, high = extent.ranges, extent.low, extent.high
    if ranges and unit.encoding.version >= 5:
        _read_rnglist(unit, ranges, wanted, indexes)
    elif ranges:
        _read_ranges(unit, ranges.number, wanted, indexes)
    elif low and high:
        start = unit.address(low)
        is_length = high.meaning == entries.CONSTANT
        wanted.collect(start, start + high.number if is_length else unit.address(high), indexes)
    if indexes:
        unit.sections.parse_budget.tick()
    return indexes


def _read_ranges(unit: Unit, offset: i64, wanted: AddressSet, indexes: list[int]) -> None:
    reader = (unit.skeleton or unit).sections.reader("ranges", unit.lists_start + offset)
    base, size = unit.base_address(), unit.encoding.address_size
    sets_base: i64 = -1 if size == 8 else 0xFFFFFFFF
    while True:
        start, end = reader.number(size), reader.number(size)
        if start == sets_base:
            base = end
        elif start or end:
            wanted.collect(base + start, base + end, indexes)
        else:
            return


def _read_rnglist(
    unit: Unit, ranges: AttributeValue, wanted: AddressSet, indexes: list[int]
) -> None:
    reader = unit.sections.reader("rnglists", unit.lists_start + ranges.number)
    if ranges.meaning == entries.LIST_INDEX:
        table, offset_size = unit.lists_start + unit.lists_base, unit.encoding.offset_size
        reader.seek(table + ranges.number * offset_size)
        reader.seek(table + reader.number(offset_size))
    base, size = unit.base_address(), unit.encoding.address_size
    while True:
        kind = reader.byte()
        if kind == _END_OF_LIST:
            return
        if kind == _OFFSET_PAIR:
            start = base + reader.uleb()
            wanted.collect(start, base + reader.uleb(), indexes)
            continue
        if kind > _START_LENGTH:
            raise BadFileError(f"a range list has the unknown entry {kind:#x}")
        start = unit.address_by_index(reader.uleb()) if kind < _OFFSET_PAIR else reader.number(size)
        if kind in (_BASE_ADDRESS, _BASE_ADDRESSX):
            base = start
        elif kind == _START_END:
            wanted.collect(start, reader.number(size), indexes)
        elif kind == _STARTX_ENDX:
            wanted.collect(start, unit.address_by_index(reader.uleb()), indexes)
        else:
            wanted.collect(start, start + reader.uleb(), indexes)


class UnitFinder:
    """Reads .debug_aranges, and then the units that it omits. clang lists none there."""

    def __init__(self, sections: DwarfSections, units: UnitCache, wanted: AddressSet) -> None:
        self.by_unit: dict[int, list[int]] = {}  # addresses, by the unit's start
        self.error = ""
        self._sections = sections
        self._units = units
        self._wanted = wanted
        self._unassigned = set(range(len(wanted.addresses)))
        self._listed: set[int] = set()

    def find(self) -> None:
        with suppress(BadFileError):  # the units have the same information
            self._read_aranges()
        try:
            self._read_units()
        except BadFileError as error:
            self.error = str(error)

    def _read_aranges(self) -> None:
        reader = self._sections.reader("aranges", 0)
        while self._unassigned and reader.position() < reader.content.size:
            if len(self._listed) > MAX_UNITS:
                return
            self._read_set(reader)

    def _read_set(self, reader: SectionReader) -> None:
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
        self._assign(unit, indexes)

    def _read_units(self) -> None:
        reader = self._sections.reader("info", 0)
        while self._unassigned and reader.position() < reader.content.size:
            start = reader.position()
            reader.seek(reader.length()[0])
            if start not in self._listed:
                self._sections.parse_budget.tick()
                self._read_unit(start)

    def _read_unit(self, start: i64) -> None:
        try:
            unit = self._units.at(self._sections, start)
            self._assign(start, covered(unit, extent_of(unit.root), self._wanted))
        except BadFileError as error:
            self.error = str(error)

    def _assign(self, unit: i64, indexes: list[int]) -> None:
        """If several units have a copy of an inline function, the linker kept the first."""
        for index in indexes:
            if index in self._unassigned:
                self._unassigned.remove(index)
                self.by_unit.setdefault(unit, []).append(self._wanted.addresses[index])
