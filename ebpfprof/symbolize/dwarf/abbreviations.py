"""The layouts of a unit's entries."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.forms import IMPLICIT_CONST, Encoding, Field, Value
from ebpfprof.symbolize.dwarf.reader import Reader

_MAX_FIELDS: Final = 128
_MAX_CODE: Final = 1 << 16
_MAX_TABLE_BYTES: Final = 1 << 20

Entry = dict[int, Value]  # by attribute


class Abbreviation:
    def __init__(self, reader: Reader, encoding: Encoding) -> None:
        self.tag = reader.uleb()
        self.has_children = reader.byte() != 0
        self.has_code = False
        self._fields: list[Field] = []
        self._size: i64 = 0  # of an entry; negative if its fields have to be looked at
        while True:
            name, form = reader.uleb(), reader.uleb()
            if form == 0:
                break
            field = Field(
                codes.STANDARD_NAMES.get(name, name) if name > 0xFF else name, form, encoding
            )
            if form == IMPLICIT_CONST:
                field.constant = reader.sleb()
            self._add(field)

    def read(self, reader: Reader) -> Entry:
        return {field.name: field.value(reader) for field in self._fields}

    def skip(self, reader: Reader) -> i64:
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

    def _add(self, field: Field) -> None:
        if len(self._fields) == _MAX_FIELDS:
            raise BadFileError("an entry has too many attributes")
        self._fields.append(field)
        self.has_code = self.has_code or field.name in (codes.LOW_PC, codes.RANGES)
        is_plain = self._size >= 0 and field.size >= 0 and field.name != codes.SIBLING
        self._size = self._size + field.size if is_plain else -1


class Abbreviations:
    """A table, read only as far as it is needed."""

    def __init__(self, reader: Reader, encoding: Encoding) -> None:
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
