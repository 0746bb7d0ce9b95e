"""The ways in which an attribute's value is stored."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes

# What a value's number means.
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

# Sizes that are no number of bytes.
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


class AttributeValue:
    def __init__(self, meaning: i64, number: i64) -> None:
        self.meaning = meaning
        self.number = number


class UnitEncoding:
    """What the sizes of forms depend on."""

    def __init__(self, version: i64, address_size: i64, offset_size: i64) -> None:
        if not 2 <= version <= 5 or address_size not in (4, 8):
            raise BadFileError(f"it has DWARF {version} with addresses of {address_size} bytes")
        self.version = version
        self.address_size = address_size
        self.offset_size = offset_size


class AttributeSpec:
    """An attribute, and how it is stored."""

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
        field = self._direct(reader) if self.size == _INDIRECT else self
        return AttributeValue(field._meaning, field.number(reader))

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
            reader.skip_text()
        elif size == _BLOCK:
            reader.skip(reader.uleb())
        else:
            reader.skip(size if size > 0 else reader.number(1 << _BLOCK1 - size))
        return position

    def _direct(self, reader: SectionReader) -> "AttributeSpec":
        field = AttributeSpec(self.name, reader.uleb(), self._encoding)
        if field.size == _INDIRECT:
            raise BadFileError("an indirect form leads to another")
        return field


# MERGED: The layouts of a unit's entries.


_MAX_FIELDS: Final = 128
_MAX_CODE: Final = 1 << 16
_MAX_TABLE_BYTES: Final = 1 << 20

Attributes = dict[int, AttributeValue]  # by attribute


class Abbreviation:
    def __init__(self, reader: SectionReader, encoding: UnitEncoding) -> None:
        self.tag = reader.uleb()
        self.has_children = reader.byte() != 0
        self.has_code = False
        self._fields: list[AttributeSpec] = []
        self._size: i64 = 0  # of an entry; negative if its fields have to be looked at
        while True:
            name, form = reader.uleb(), reader.uleb()
            if form == 0:
                break
            field = AttributeSpec(
                codes.STANDARD_NAMES.get(name, name) if name > 0xFF else name, form, encoding
            )
            if form == IMPLICIT_CONST:
                field.constant = reader.sleb()
            self._add(field)

    def read(self, reader: SectionReader) -> Attributes:
        return {field.name: field.value(reader) for field in self._fields}

    def skip(self, reader: SectionReader) -> i64:
        """Gives the offset in the unit of the entry's next sibling, or 0 if it does not say."""
        sibling: i64 = 0
        if self._size >= 0:
            reader.skip(self._size)
            return sibling
        for field in self._fields:
            if field.name == codes.SIBLING:
                sibling = field.number(reader)
            elif field.size >= 0:
                reader.skip(field.size)
            else:
                field.number(reader)
        return sibling

    def _add(self, field: AttributeSpec) -> None:
        if len(self._fields) == _MAX_FIELDS:
            raise BadFileError("an entry has too many attributes")
        self._fields.append(field)
        self.has_code = self.has_code or field.name in (codes.LOW_PC, codes.RANGES)
        is_plain = self._size >= 0 and field.size >= 0 and field.name != codes.SIBLING
        self._size = self._size + field.size if is_plain else -1


class Abbreviations:
    """A table, read only as far as it is needed."""

    def __init__(self, reader: SectionReader, encoding: UnitEncoding) -> None:
        self._reader = reader
        self._encoding = encoding
        self._start = reader.position()
        self._by_code: list[Abbreviation | None] = []
        self._is_whole = False

    def of(self, code: i64) -> Abbreviation:
        while True:
            found = self._by_code[code] if code < len(self._by_code) else None
            if found is not None:
                return found
            self._read_next()

    def footprint(self) -> i64:
        """Roughly, in bytes of memory."""
        return 48 * (self._reader.position() - self._start) + 8 * len(self._by_code)

    def _read_next(self) -> None:
        code = 0 if self._is_whole else self._reader.uleb()
        self._is_whole = True  # also if this one turns out to be damaged
        if not 0 < code < _MAX_CODE or self._reader.position() - self._start > _MAX_TABLE_BYTES:
            raise BadFileError("an entry has no abbreviation")
        while len(self._by_code) <= code:
            self._by_code.append(None)
        self._by_code[code] = Abbreviation(self._reader, self._encoding)
        self._is_whole = False


Value = AttributeValue  # FORWARD  # noqa  # fmt: skip
Field = AttributeSpec  # FORWARD  # noqa  # fmt: skip
Encoding = UnitEncoding  # FORWARD  # noqa  # fmt: skip
Entry = Attributes  # FORWARD  # noqa  # fmt: skip
