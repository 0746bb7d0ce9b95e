"""Decodes debugging information entries (DIEs): attribute forms and abbreviations."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes

# The kinds of AttributeValue: what its number means.
CONSTANT: Final = 0
ADDRESS: Final = 1
ADDRESS_INDEX: Final = 2
TEXT_HERE: Final = 3  # its position, in the section that was being read
TEXT_OFFSET: Final = 4
TEXT_INDEX: Final = 5
LINE_TEXT_OFFSET: Final = 6
SUPPLEMENT_TEXT_OFFSET: Final = 7
UNIT_REFERENCE: Final = 8
FILE_REFERENCE: Final = 9
SUPPLEMENT_REFERENCE: Final = 10
LIST_INDEX: Final = 11
OTHER: Final = 12

# Sizes of forms that are not a fixed number of bytes.
_ULEB: Final = -1
_SLEB: Final = -2
_TEXT: Final = -3
_BLOCK: Final = -4
_BLOCK1: Final = -5
_BLOCK2: Final = -6
_BLOCK4: Final = -7
_INDIRECT: Final = -8
_ADDRESS_SIZE: Final = -9
_OFFSET_SIZE: Final = -10

IMPLICIT_CONST: Final = 0x21
_REF_ADDR: Final = 0x10

_FORMS: Final = {
    0x01: (ADDRESS, _ADDRESS_SIZE),  # addr
    0x03: (OTHER, _BLOCK2),
    0x04: (OTHER, _BLOCK4),
    0x05: (CONSTANT, 2),  # data2
    0x06: (CONSTANT, 4),
    0x07: (CONSTANT, 8),
    0x08: (TEXT_HERE, _TEXT),  # string
    0x09: (OTHER, _BLOCK),
    0x0A: (OTHER, _BLOCK1),
    0x0B: (CONSTANT, 1),  # data1
    0x0C: (CONSTANT, 1),  # flag
    0x0D: (CONSTANT, _SLEB),  # sdata
    0x0E: (TEXT_OFFSET, _OFFSET_SIZE),  # strp
    0x0F: (CONSTANT, _ULEB),  # udata
    _REF_ADDR: (FILE_REFERENCE, _OFFSET_SIZE),
    0x11: (UNIT_REFERENCE, 1),  # ref1
    0x12: (UNIT_REFERENCE, 2),
    0x13: (UNIT_REFERENCE, 4),
    0x14: (UNIT_REFERENCE, 8),
    0x15: (UNIT_REFERENCE, _ULEB),
    0x16: (OTHER, _INDIRECT),
    0x17: (CONSTANT, _OFFSET_SIZE),  # sec_offset
    0x18: (OTHER, _BLOCK),  # exprloc
    0x19: (OTHER, 0),  # flag_present
    0x1A: (TEXT_INDEX, _ULEB),  # strx
    0x1B: (ADDRESS_INDEX, _ULEB),  # addrx
    0x1C: (SUPPLEMENT_REFERENCE, 4),  # ref_sup4
    0x1D: (SUPPLEMENT_TEXT_OFFSET, _OFFSET_SIZE),  # strp_sup
    0x1E: (OTHER, 16),  # data16
    0x1F: (LINE_TEXT_OFFSET, _OFFSET_SIZE),  # line_strp
    0x20: (OTHER, 8),  # ref_sig8
    IMPLICIT_CONST: (CONSTANT, 0),
    0x22: (LIST_INDEX, _ULEB),  # loclistx
    0x23: (LIST_INDEX, _ULEB),  # rnglistx
    0x24: (SUPPLEMENT_REFERENCE, 8),  # ref_sup8
    0x25: (TEXT_INDEX, 1),  # strx1
    0x26: (TEXT_INDEX, 2),
    0x27: (TEXT_INDEX, 3),
    0x28: (TEXT_INDEX, 4),
    0x29: (ADDRESS_INDEX, 1),  # addrx1
    0x2A: (ADDRESS_INDEX, 2),
    0x2B: (ADDRESS_INDEX, 3),
    0x2C: (ADDRESS_INDEX, 4),
    0x1F01: (ADDRESS_INDEX, _ULEB),  # GNU_addr_index
    0x1F02: (TEXT_INDEX, _ULEB),  # GNU_str_index
    0x1F20: (SUPPLEMENT_REFERENCE, _OFFSET_SIZE),  # GNU_ref_alt
    0x1F21: (SUPPLEMENT_TEXT_OFFSET, _OFFSET_SIZE),  # GNU_strp_alt
}


_MAX_ATTRIBUTES: Final = 128
_MAX_CODE: Final = 1 << 16
_MAX_TABLE_BYTES: Final = 1 << 20


@mypyc_attr(acyclic=True)
class AttributeValue:
    def __init__(self, meaning: i64, number: i64) -> None:
        self.meaning = meaning
        self.number = number


class UnitEncoding:
    """The parts of a unit's header that the sizes of forms depend on."""

    def __init__(self, version: i64, address_size: i64, offset_size: i64) -> None:
        if not 2 <= version <= 5 or address_size not in (4, 8):
            raise BadFileError(f"it has DWARF {version} with addresses of {address_size} bytes")
        self.version = version
        self.address_size = address_size
        self.offset_size = offset_size


@mypyc_attr(acyclic=True)
class AttributeSpec:
    """An attribute of an abbreviation, with its form."""

    def __init__(self, name: i64, form: i64, encoding: UnitEncoding) -> None:
        known = _FORMS.get(form)
        if known is None:
            raise BadFileError(f"it has the unknown form {form:#x}")
        meaning, size = known
        if size == _ADDRESS_SIZE or (form == _REF_ADDR and encoding.version == 2):
            size = encoding.address_size
        elif size == _OFFSET_SIZE:
            size = encoding.offset_size
        self.name = name
        self.size: i64 = size  # negative if it varies
        self.constant: i64 = 0  # the value, if it takes no bytes
        self._meaning: i64 = meaning
        self._encoding = encoding

    def value(self, reader: SectionReader) -> AttributeValue:
        spec = self._direct(reader) if self.size == _INDIRECT else self
        return AttributeValue(spec._meaning, spec.number(reader))

    def number(self, reader: SectionReader) -> i64:
        size = self.size
        if size == 0:
            return self.constant
        if 0 < size <= 8:
            return reader.number(size)
        if size == _ULEB:
            return reader.uleb()
        if size == _SLEB:
            return reader.sleb()
        if size == _INDIRECT:
            return self._direct(reader).number(reader)
        position = reader.position()
        if size == _TEXT:
            reader.skip_string()
        elif size == _BLOCK:
            reader.skip(reader.uleb())
        else:
            reader.skip(size if size > 0 else reader.number(1 << _BLOCK1 - size))
        return position

    def _direct(self, reader: SectionReader) -> "AttributeSpec":
        spec = AttributeSpec(self.name, reader.uleb(), self._encoding)
        if spec.size == _INDIRECT:
            raise BadFileError("an indirect form refers to another")
        return spec


Attributes = dict[int, AttributeValue]  # by attribute

_STANDARD_SPECS: Final[IntMap[AttributeSpec]] = IntMap()


def _read_spec(
    name: i64, form: i64, reader: SectionReader, encoding: UnitEncoding
) -> AttributeSpec:
    """All tables share the specs of the standard attributes and forms."""
    if name > 0xFF or form > 0xFF or form == IMPLICIT_CONST:
        spec = AttributeSpec(codes.STANDARD_NAMES.get(name, name), form, encoding)
        spec.constant = reader.sleb() if form == IMPLICIT_CONST else i64(0)
        return spec
    sizes = encoding.version << 8 | encoding.address_size << 4 | encoding.offset_size
    key = sizes << 16 | name << 8 | form
    shared = _STANDARD_SPECS.get(key)
    if shared is None:
        shared = AttributeSpec(name, form, encoding)
        _STANDARD_SPECS.put(key, shared)
    return shared


@mypyc_attr(acyclic=True)
class Extent:
    """The attributes of a DIE that say where its code is, what it inlines, and where it ends."""

    def __init__(self) -> None:
        self.ranges: AttributeValue | None = None
        self.low: AttributeValue | None = None
        self.high: AttributeValue | None = None
        self.sibling: i64 = 0
        self.origin: AttributeValue | None = None
        self.call_file: i64 = 0
        self.call_line: i64 = 0


def number_of(entry: Attributes, attribute: int) -> i64:
    value = entry.get(attribute)
    return value.number if value else i64(0)


def extent_of(entry: Attributes) -> Extent:
    extent = Extent()
    extent.ranges = entry.get(codes.RANGES)
    extent.low, extent.high = entry.get(codes.LOW_PC), entry.get(codes.HIGH_PC)
    extent.origin = entry.get(codes.ABSTRACT_ORIGIN)
    extent.call_file = number_of(entry, codes.CALL_FILE)
    extent.call_line = number_of(entry, codes.CALL_LINE)
    return extent


@mypyc_attr(acyclic=True)
class Abbreviation:
    """The layout of the DIEs with one abbreviation code."""

    def __init__(self, reader: SectionReader, encoding: UnitEncoding) -> None:
        self.tag = reader.uleb()
        self.has_children = reader.byte() != 0
        self.has_code = False
        self._specs: list[AttributeSpec] = []
        self._size: i64 = 0  # of a DIE; negative if its attributes have to be decoded
        while True:
            name, form = reader.uleb(), reader.uleb()
            if form == 0:
                break
            self._add(_read_spec(name, form, reader, encoding))

    def read(self, reader: SectionReader) -> Attributes:
        return {spec.name: spec.value(reader) for spec in self._specs}

    def read_extent(self, reader: SectionReader) -> Extent:
        """Cheaper than `read`, for the many DIEs of functions and inlined calls."""
        extent = Extent()
        for spec in self._specs:
            if spec.name == codes.RANGES:
                extent.ranges = spec.value(reader)
            elif spec.name == codes.LOW_PC:
                extent.low = spec.value(reader)
            elif spec.name == codes.HIGH_PC:
                extent.high = spec.value(reader)
            elif spec.name == codes.SIBLING:
                extent.sibling = spec.number(reader)
            elif spec.name == codes.ABSTRACT_ORIGIN:
                extent.origin = spec.value(reader)
            elif spec.name == codes.CALL_FILE:
                extent.call_file = spec.number(reader)
            elif spec.name == codes.CALL_LINE:
                extent.call_line = spec.number(reader)
            else:
                spec.number(reader)
        return extent

    def skip(self, reader: SectionReader) -> i64:
        """Skips a DIE. Returns its DW_AT_sibling, an offset in the unit, or else 0."""
        sibling: i64 = 0
        if self._size >= 0:
            reader.skip(self._size)
            return sibling
        for spec in self._specs:
            if spec.name == codes.SIBLING:
                sibling = spec.number(reader)
            elif spec.size >= 0:
                reader.skip(spec.size)
            else:
                spec.number(reader)
        return sibling

    def _add(self, spec: AttributeSpec) -> None:
        if len(self._specs) == _MAX_ATTRIBUTES:
            raise BadFileError("an entry has too many attributes")
        self._specs.append(spec)
        self.has_code = self.has_code or spec.name in (codes.LOW_PC, codes.RANGES)
        is_fixed = self._size >= 0 and spec.size >= 0 and spec.name != codes.SIBLING
        self._size = self._size + spec.size if is_fixed else i64(-1)


class Abbreviations:
    """An abbreviation table, read only as far as it is needed."""

    def __init__(self, reader: SectionReader, encoding: UnitEncoding) -> None:
        self._reader = reader
        self._encoding = encoding
        self._start = reader.position()
        self._by_code: list[Abbreviation | None] = []
        self._is_finished = False

    def of(self, code: i64) -> Abbreviation:
        while True:
            found = self._by_code[code] if code < len(self._by_code) else None
            if found is not None:
                return found
            self._read_next()

    def footprint(self) -> i64:
        """The approximate memory use, in bytes."""
        return 48 * (self._reader.position() - self._start) + 8 * len(self._by_code)

    def _read_next(self) -> None:
        code = i64(0) if self._is_finished else self._reader.uleb()
        self._is_finished = True  # stays set if this abbreviation is damaged
        if not 0 < code < _MAX_CODE or self._reader.position() - self._start > _MAX_TABLE_BYTES:
            raise BadFileError("an entry has no abbreviation")
        while len(self._by_code) <= code:
            self._by_code.append(None)
        self._by_code[code] = Abbreviation(self._reader, self._encoding)
        self._is_finished = False
