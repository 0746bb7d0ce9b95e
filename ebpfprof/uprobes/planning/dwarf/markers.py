"""Finds the entries of GCC's inlined copies in the line table.

Loop unrolling repeats a copy's code. DW_AT_entry_pc gives only the first entry, but each entry has
a row with the source position of the function's name.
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

# What pyelftools can raise on damaged input.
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

_Position = tuple[int, int, int]  # file, line and column


class InlineMarkers:
    def __init__(self, unit: Unit) -> None:
        self._at: dict[int, list[_Position]] = {}
        self._addresses: dict[_Position, list[int]] = {}
        for address, position in _statements(unit.skeleton or unit):
            self._at.setdefault(address, []).append(position)
            self._addresses.setdefault(position, []).append(address)

    def like(self, entry: int, line: int, column: int) -> list[int]:
        """The addresses of all rows with the same position as the function's name at `entry`."""
        positions = self._at.get(entry, [])
        for position, following in pairwise(positions):
            # In a function that a macro defines, every statement has that same position.
            if position[1:] == (line, column):
                return self._addresses[position] if following != position else []
        return []


def _statements(unit: Unit) -> list[tuple[int, _Position]]:
    if (offset := unit.root.get(codes.STMT_LIST)) is None:
        return []
    reader = unit.sections.reader("line", offset.number)
    size = reader.length()[0] - offset.number
    if size > _MAX_TABLE_BYTES:
        raise BadFileError("a line table is too large")
    reader.seek(offset.number)
    stream, encoding = BytesIO(reader.take(size)), unit.encoding
    structs = DWARFStructs(True, 8 * encoding.offset_size, encoding.address_size, encoding.version)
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
