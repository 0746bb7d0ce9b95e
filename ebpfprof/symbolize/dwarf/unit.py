"""A compilation unit: its header, its root entry, and what its values stand for."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes, forms
from ebpfprof.symbolize.dwarf.abbreviations import Abbreviations, Entry
from ebpfprof.symbolize.dwarf.forms import Encoding, Value
from ebpfprof.symbolize.dwarf.reader import Reader
from ebpfprof.symbolize.dwarf.sections import Sections

_TYPE: Final = 2
_SKELETON: Final = 4
_SPLIT_COMPILE: Final = 5
_SPLIT_TYPE: Final = 6


class Header:
    def __init__(self, sections: Sections, start: i64) -> None:
        reader = sections.reader("info", start)
        end, offset_size = reader.length()
        version = reader.number(2)
        kind: i64 = 0
        if version >= 5:
            kind, address_size = reader.byte(), reader.byte()
            abbreviations = reader.number(offset_size)
        else:
            abbreviations, address_size = reader.number(offset_size), reader.byte()
        self.split_id: i64 = reader.number(8) if kind in (_SKELETON, _SPLIT_COMPILE) else 0
        if kind in (_TYPE, _SPLIT_TYPE):
            reader.skip(8 + offset_size)
        self.start = start
        self.end = end
        self.encoding = Encoding(version, address_size, offset_size)
        self.abbreviations = abbreviations
        self.root = reader.position()


class Unit:
    def __init__(self, sections: Sections, header: Header, abbreviations: Abbreviations) -> None:
        self.sections = sections
        self.start = header.start
        self.end = header.end
        self.encoding = header.encoding
        self.abbreviations = abbreviations
        self.info = sections.content("info")

        reader = Reader(self.info, header.root)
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
        self.lists_start: i64 = 0  # what offsets of range lists count from
        self.skeleton: Unit | None = None  # has the addresses of a split unit

    def entry_at(self, offset: i64) -> tuple[i64, Entry]:
        """With its tag."""
        reader = Reader(self.info, offset)
        abbreviation = self.abbreviations.of(reader.uleb())
        return abbreviation.tag, abbreviation.read(reader)

    def address(self, value: Value) -> i64:
        is_index = value.meaning == forms.ADDRESS_INDEX
        return self.address_by_index(value.number) if is_index else value.number

    def address_by_index(self, index: i64) -> i64:
        unit, size = self.skeleton or self, self.encoding.address_size
        position = number_of(unit.root, codes.ADDR_BASE) + index * size
        return unit.sections.reader("addr", position).number(size)

    def base_address(self) -> i64:
        unit = self.skeleton or self
        low = unit.root.get(codes.LOW_PC)
        return unit.address(low) if low else 0

    def text(self, value: Value | None, read_from: str = "info") -> str:
        """Empty if there is none, or if it is in a supplement that was not found."""
        if value is None:
            return ""
        meaning, number, sections = value.meaning, value.number, self.sections
        if meaning == forms.TEXT_HERE:
            return sections.reader(read_from, number).text()
        if meaning == forms.TEXT_OFFSET:
            return sections.reader("str", number).text()
        if meaning == forms.LINE_TEXT_OFFSET:
            return sections.reader("line_str", number).text()
        if meaning == forms.TEXT_INDEX:
            size = self.encoding.offset_size
            offset = sections.reader("str_offsets", self.text_base + number * size).number(size)
            return sections.reader("str", offset).text()
        supplement = sections.supplement() if meaning == forms.SUPPLEMENT_TEXT_OFFSET else None
        return supplement.reader("str", number).text() if supplement else ""


def number_of(entry: Entry, attribute: int) -> i64:
    value = entry.get(attribute)
    return value.number if value else 0


def line_number(number: i64) -> i64:
    """0 stands for none, and so for one that no file has."""
    return number if 0 < number < 1 << 31 else 0
