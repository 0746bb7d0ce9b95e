"""DWARF sections, the compilation units in them, and references between units."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from ebpfprof.binary.compression import debug_section
from ebpfprof.binary.debug_files import DebugFiles, has_dwarf
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.reader import SectionData, SectionReader
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes, entries
from ebpfprof.symbolize.dwarf.entries import (
    Abbreviations,
    Attributes,
    AttributeValue,
    UnitEncoding,
    number_of,
)

if TYPE_CHECKING:
    from ebpfprof.binary.cache import DiskCache

_UT_TYPE: Final = 2
_UT_SKELETON: Final = 4
_UT_SPLIT_COMPILE: Final = 5
_UT_SPLIT_TYPE: Final = 6

_MAX_SCOPE_DEPTH: Final = 1 << 12
_MAX_SCOPE_CHANGES: Final = 1 << 22

MAX_UNITS: Final = 1 << 20

_MAX_CACHED_UNITS: Final = 256
_MAX_CACHED_BYTES: Final = 16 << 20


class DwarfSections:
    """The debug sections of one file, each opened on first use."""

    def __init__(
        self,
        elf: Elf,
        parse_budget: ParseBudget,
        is_split: bool = False,
        find_supplement: Callable[[Elf], Elf | None] | None = None,
        cache: "DiskCache | None" = None,
    ) -> None:
        self.elf = elf
        self.parse_budget = parse_budget
        self.is_split = is_split
        self._find_supplement = find_supplement
        self._cache = cache
        self._supplement: DwarfSections | None = None
        self._contents: dict[str, SectionData] = {}

    def content(self, name: str) -> SectionData:
        """The section .debug_NAME."""
        content = self._contents.get(name)
        if content is None:
            has_suffix = self.is_split and name != "cu_index"
            section = debug_section(self.elf, f"{name}.dwo" if has_suffix else name)
            content = SectionData(self.elf, section, self.parse_budget, self._cache)
            self._contents[name] = content
        return content

    def reader(self, name: str, position: i64) -> SectionReader:
        return SectionReader(self.content(name), position)

    def supplement(self) -> "DwarfSections | None":
        find, self._find_supplement = self._find_supplement, None
        elf = find(self.elf) if find is not None else None
        if elf is not None:
            self._supplement = DwarfSections(elf, self.parse_budget, cache=self._cache)
        return self._supplement

    def close(self) -> None:
        while self._contents:
            self._contents.popitem()[1].close()
        if self._supplement:
            self._supplement.close()


def dwarf_of(
    debug_files: DebugFiles, debug: Elf | None, parse_budget: ParseBudget
) -> DwarfSections | None:
    """From the debug file, or else from the file itself."""
    holder = debug if debug and has_dwarf(debug) else debug_files.elf
    if not has_dwarf(holder):
        return None
    return DwarfSections(holder, parse_budget, False, debug_files.supplement, debug_files.cache)


class UnitHeader:
    def __init__(self, sections: DwarfSections, start: i64) -> None:
        reader = sections.reader("info", start)
        end, offset_size = reader.length()
        version = reader.number(2)
        kind: i64 = 0
        if version >= 5:
            kind, address_size = reader.byte(), reader.byte()
            abbreviations = reader.number(offset_size)
        else:
            abbreviations, address_size = reader.number(offset_size), reader.byte()
        self.split_id: i64 = (
            reader.number(8) if kind in (_UT_SKELETON, _UT_SPLIT_COMPILE) else i64(0)
        )
        if kind in (_UT_TYPE, _UT_SPLIT_TYPE):
            reader.skip(8 + offset_size)
        self.start = start
        self.end = end
        self.encoding = UnitEncoding(version, address_size, offset_size)
        self.abbreviations = abbreviations
        self.root = reader.position()


class Unit:
    """A compilation unit. It resolves the addresses and strings that attributes refer to."""

    def __init__(
        self, sections: DwarfSections, header: UnitHeader, abbreviations: Abbreviations
    ) -> None:
        self.sections = sections
        self.start = header.start
        self.end = header.end
        self.encoding = header.encoding
        self.abbreviations = abbreviations
        self.info = sections.content("info")

        reader = SectionReader(self.info, header.root)
        abbreviation = abbreviations.of(reader.uleb())
        root = abbreviation.read(reader)
        self.root = root
        self.first_child = reader.position() if abbreviation.has_children else header.end
        self.split_id = header.split_id or number_of(root, codes.GNU_DWO_ID)

        # A split unit has no attributes for these. Its tables start right after their headers.
        length_size: i64 = 4 if header.encoding.offset_size == 4 else 12
        has_headers = sections.is_split and header.encoding.version >= 5
        self.text_base = length_size + 4 if has_headers else number_of(root, codes.STR_OFFSETS_BASE)
        self.lists_base = length_size + 8 if has_headers else number_of(root, codes.RNGLISTS_BASE)
        self.lists_start: i64 = 0  # the base of offsets of range lists
        self.skeleton: Unit | None = None  # has the addresses of a split unit

    def entry_at(self, offset: i64) -> tuple[i64, Attributes]:
        """The tag and the attributes of the DIE at an offset."""
        reader = SectionReader(self.info, offset)
        abbreviation = self.abbreviations.of(reader.uleb())
        return abbreviation.tag, abbreviation.read(reader)

    def address(self, value: AttributeValue) -> i64:
        is_index = value.meaning == entries.ADDRESS_INDEX
        return self.address_by_index(value.number) if is_index else value.number

    def address_by_index(self, index: i64) -> i64:
        unit, size = self.skeleton or self, self.encoding.address_size
        position = number_of(unit.root, codes.ADDR_BASE) + index * size
        return unit.sections.reader("addr", position).number(size)

    def base_address(self) -> i64:
        unit = self.skeleton or self
        low = unit.root.get(codes.LOW_PC)
        return unit.address(low) if low else i64(0)

    def text(self, value: AttributeValue | None, read_from: str = "info") -> str:
        return self.string(value, read_from).decode("utf-8", "backslashreplace")

    def string(self, value: AttributeValue | None, read_from: str = "info") -> bytes:
        """Empty if there is none, or if it is in a supplementary file that was not found."""
        if value is None:
            return b""
        meaning, number, sections = value.meaning, value.number, self.sections
        if meaning == entries.TEXT_HERE:
            return sections.reader(read_from, number).string()
        if meaning == entries.TEXT_OFFSET:
            return sections.reader("str", number).string()
        if meaning == entries.LINE_TEXT_OFFSET:
            return sections.reader("line_str", number).string()
        if meaning == entries.TEXT_INDEX:
            size = self.encoding.offset_size
            offset = sections.reader("str_offsets", self.text_base + number * size).number(size)
            return sections.reader("str", offset).string()
        supplement = sections.supplement() if meaning == entries.SUPPLEMENT_TEXT_OFFSET else None
        return supplement.reader("str", number).string() if supplement else b""


def line_number(number: i64) -> i64:
    """Replaces an implausible line number by 0, which means unknown."""
    return number if 0 < number < 1 << 31 else i64(0)


class ScopeIndex:
    """Finds the namespace, class or function around a DIE, which has no link to its parent.

    It reads the unit once, and only as far as necessary.
    """

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._reader = SectionReader(unit.info, unit.first_child)
        self._open: list[int] = [0]  # the scope at each depth
        # DIEs after each of these offsets lie in the scope with the same index.
        self._offsets = array("q", [0])
        self._scopes = array("q", [0])

    def around(self, offset: i64) -> i64:
        """The offset of the scope's DIE, or 0 at the top level."""
        self._read_up_to(min(offset, self._unit.end))
        return self._scopes[bisect_left(self._offsets, offset) - 1]

    def footprint(self) -> i64:
        return 16 * len(self._offsets)

    def _read_up_to(self, end: i64) -> None:
        reader, opened, abbreviations = self._reader, self._open, self._unit.abbreviations
        while opened and reader.position() < end:
            offset, before = reader.position(), opened[-1]
            code = reader.uleb()
            if code == 0:
                opened.pop()
            else:
                abbreviation = abbreviations.of(code)
                abbreviation.skip(reader)
                if not abbreviation.has_children:
                    continue
                opened.append(int(offset) if _is_scope(abbreviation.tag) else before)
            if len(opened) > _MAX_SCOPE_DEPTH or (opened and opened[-1] != before):
                self._change(offset)

    def _change(self, offset: i64) -> None:
        if len(self._open) > _MAX_SCOPE_DEPTH or len(self._offsets) > _MAX_SCOPE_CHANGES:
            raise BadFileError("a unit has too many scopes")
        self._offsets.append(offset)
        self._scopes.append(self._open[-1])


def _is_scope(tag: i64) -> bool:
    is_type = tag in (codes.CLASS_TYPE, codes.STRUCTURE_TYPE, codes.UNION_TYPE)
    return is_type or tag in (codes.NAMESPACE, codes.SUBPROGRAM)


class UnitCache:
    """Units by offset. After LTO or dwz they often refer to each other, so some are cached."""

    def __init__(self) -> None:
        self._units: dict[tuple[DwarfSections, int], Unit] = {}
        self._tables: dict[tuple[DwarfSections, int, int, int, int], Abbreviations] = {}
        self._scopes: dict[Unit, ScopeIndex] = {}
        self._bounds: dict[DwarfSections, array[int]] = {}  # the offsets of the units found so far

    def at(self, sections: DwarfSections, start: i64, abbreviations_base: i64 = 0) -> Unit:
        unit = self._units.get((sections, start))
        if unit is None:
            self._evict()
            header = UnitHeader(sections, start)
            table = self._abbreviations(sections, header, abbreviations_base)
            unit = self._units[sections, start] = Unit(sections, header, table)
        return unit

    def follow(self, unit: Unit, reference: AttributeValue) -> tuple[Unit | None, i64]:
        """The unit and offset that a reference leads to. No unit if its file was not found."""
        meaning, offset = reference.meaning, reference.number
        if meaning == entries.UNIT_REFERENCE:
            return unit, unit.start + offset
        if meaning == entries.FILE_REFERENCE:
            if unit.start <= offset < unit.end:
                return unit, offset
            return self._containing(unit.sections, offset), offset
        supplement = unit.sections.supplement() if meaning == entries.SUPPLEMENT_REFERENCE else None
        return self._containing(supplement, offset) if supplement else None, offset

    def scopes(self, unit: Unit) -> ScopeIndex:
        if unit not in self._scopes:
            self._evict()
            self._scopes[unit] = ScopeIndex(unit)
        return self._scopes[unit]

    def _containing(self, sections: DwarfSections, offset: i64) -> Unit:
        bounds = self._bounds.get(sections)
        if bounds is None:
            bounds = self._bounds[sections] = array("q", [0])
        while bounds[-1] <= offset and len(bounds) <= MAX_UNITS:
            bounds.append(sections.reader("info", bounds[-1]).length()[0])
        if not 0 <= offset < bounds[-1]:
            raise BadFileError("a reference leads to no unit")
        return self.at(sections, bounds[bisect_right(bounds, offset) - 1])

    def _abbreviations(
        self, sections: DwarfSections, header: UnitHeader, base: i64
    ) -> Abbreviations:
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

    def _evict(self) -> None:
        size: i64 = 0
        for table in self._tables.values():
            size += table.footprint()
        for scopes in self._scopes.values():
            size += scopes.footprint()
        if size > _MAX_CACHED_BYTES or len(self._units) >= _MAX_CACHED_UNITS:
            self._units.clear()
            self._tables.clear()
            self._scopes.clear()
