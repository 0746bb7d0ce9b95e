"""Which of the wanted addresses lie in an entry's code."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.native import i64, vec
from ebpfprof.symbolize.dwarf import codes, entries
from ebpfprof.symbolize.dwarf.entries import Attributes, AttributeValue
from ebpfprof.symbolize.dwarf.units import MAX_UNITS, DwarfSections, Unit, UnitCache

NO_ADDRESS: Final = (1 << 63) - 1

_MAX_REPEATS: Final = 1 << 16  # a linker that folds functions leaves each of them its range

_END_OF_LIST: Final = 0
_BASE_ADDRESSX: Final = 1
_STARTX_ENDX: Final = 2
_OFFSET_PAIR: Final = 4
_BASE_ADDRESS: Final = 5
_START_END: Final = 6
_START_LENGTH: Final = 7


class AddressSet:
    """Sorted link addresses, which go by their index."""

    def __init__(self, addresses: list[int], code_start: i64, address_mask: i64) -> None:
        self.addresses = addresses
        self.count: i64 = len(addresses)
        self.code_start = code_start
        self.address_mask = address_mask  # clears the Thumb bit
        closed = [*addresses, NO_ADDRESS]
        self._native = vec[i64](closed)

    def at(self, index: i64) -> i64:
        """Past the last one stands NO_ADDRESS."""
        return self._native[index]

    def first_from(self, address: i64) -> i64:
        low: i64 = 0
        high = self.count
        while low < high:
            middle = low + high >> 1
            if self._native[middle] < address:
                low = middle + 1
            else:
                high = middle
        return low

    def collect(self, start: i64, end: i64, indexes: list[int]) -> None:
        # The linker leaves the entries of the functions that it drops, at or near address 0.
        if start < self.code_start:
            return
        index = self.first_from(start & self.address_mask)
        end &= self.address_mask
        while index < self.count and self._native[index] < end:
            indexes.append(index)
            index += 1
        if len(indexes) > 4 * self.count + _MAX_REPEATS:
            raise BadFileError("an entry's ranges overlap")


class _All(AddressSet):
    """Keeps the ranges themselves."""

    def __init__(self) -> None:
        super().__init__([], 0, -1)
        self.ranges: list[tuple[int, int]] = []

    def collect(self, start: i64, end: i64, indexes: list[int]) -> None:
        if len(self.ranges) == _MAX_REPEATS:
            raise BadFileError("an entry has too many ranges")
        self.ranges.append((int(start), int(end)))


def ranges_of(unit: Unit, entry: Attributes) -> list[tuple[int, int]]:
    """As they are listed, the empty ones too."""
    covered(unit, entry, found := _All())
    return found.ranges


def covered(unit: Unit, entry: Attributes, wanted: AddressSet) -> list[int]:
    indexes: list[int] = []
    ranges, low, high = entry.get(codes.RANGES), entry.get(codes.LOW_PC), entry.get(codes.HIGH_PC)
    if ranges and unit.encoding.version >= 5:
        _in_range_list(unit, ranges, wanted, indexes)
    elif ranges:
        _in_pairs(unit, ranges.number, wanted, indexes)
    elif low and high:
        start = unit.address(low)
        is_length = high.meaning == entries.CONSTANT
        wanted.collect(start, start + high.number if is_length else unit.address(high), indexes)
    if indexes:
        unit.sections.parse_budget.tick()
    return indexes


def _in_pairs(unit: Unit, offset: i64, wanted: AddressSet, indexes: list[int]) -> None:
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


def _in_range_list(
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


# MERGED: Which unit holds each address.


class UnitFinder:
    """Asks .debug_aranges, and then the units that it leaves out: clang lists none there."""

    def __init__(self, sections: DwarfSections, units: UnitCache, wanted: AddressSet) -> None:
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


Wanted = AddressSet  # FORWARD  # noqa  # fmt: skip
Coverage = UnitFinder  # FORWARD  # noqa  # fmt: skip
