"""Where GCC's inlined copies begin, by the line table.

Unrolling and the like repeat a copy's code. Its entry in .debug_info gives only the first
beginning, but each has a row with the place of the function's name in the source.
"""

from io import BytesIO
from itertools import pairwise

from elftools.common.exceptions import DWARFError, ELFError
from elftools.construct import ConstructError
from elftools.dwarf.lineprogram import LineProgram
from elftools.dwarf.structs import DWARFStructs

from ebpfprof.binary.elf import BadFileError
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.units import Unit

# All that pyelftools raises on damaged input.
PARSE_ERRORS = (
    DWARFError,
    ELFError,
    ConstructError,
    LookupError,
    ArithmeticError,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
)

_MAX_TABLE_BYTES = 8 << 20

_Place = tuple[int, int, int]  # file, line and column


def structs_for(unit: Unit) -> DWARFStructs:
    encoding = unit.encoding
    return DWARFStructs(True, 8 * encoding.offset_size, encoding.address_size, encoding.version)


class InlineMarkers:
    def __init__(self, unit: Unit) -> None:
        self._at: dict[int, list[_Place]] = {}
        self._addresses: dict[_Place, list[int]] = {}
        for address, place in _statements(unit.skeleton or unit):
            self._at.setdefault(address, []).append(place)
            self._addresses.setdefault(place, []).append(address)

    def like(self, entry: int, line: int, column: int) -> list[int]:
        """The addresses of all rows like the one for a function's name at this entry."""
        places = self._at.get(entry, [])
        for place, following in pairwise(places):
            # In a function that a macro defines, every statement has that same place.
            if place[1:] == (line, column):
                return self._addresses[place] if following != place else []
        return []


def _statements(unit: Unit) -> list[tuple[int, _Place]]:
    if (offset := unit.root.get(codes.STMT_LIST)) is None:
        return []
    reader = unit.sections.reader("line", offset.number)
    size = reader.length()[0] - offset.number
    if size > _MAX_TABLE_BYTES:
        raise BadFileError("a line table is too large")
    reader.seek(offset.number)
    stream, structs = BytesIO(reader.take(size)), structs_for(unit)
    try:
        header = structs.Dwarf_lineprog_header.parse_stream(stream)
        entries = LineProgram(header, stream, structs, stream.tell(), size).get_entries()
    except PARSE_ERRORS as error:
        raise BadFileError("a line table is damaged") from error
    rows = (entry.state for entry in entries if entry.state)
    return [
        (row.address, (row.file, row.line, row.column))
        for row in rows
        if row.is_stmt and not row.end_sequence
    ]


Markers = InlineMarkers  # FORWARD  # noqa  # fmt: skip
