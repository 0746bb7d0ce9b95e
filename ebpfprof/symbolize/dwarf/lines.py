"""Line tables: the header with its source files, and the program that produces the rows."""

# Compiled with mypyc.

from posixpath import join, normpath
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.native import i64, vec
from ebpfprof.symbolize.dwarf import codes, entries
from ebpfprof.symbolize.dwarf.entries import AttributeSpec, AttributeValue, UnitEncoding
from ebpfprof.symbolize.dwarf.ranges import NO_ADDRESS, AddressSet
from ebpfprof.symbolize.dwarf.units import Unit

_MAX_PATHS: Final = 1 << 18
_PATH: Final = 1
_DIRECTORY_INDEX: Final = 2


_EXTENDED: Final = 0
_COPY: Final = 1
_ADVANCE_PC: Final = 2
_ADVANCE_LINE: Final = 3
_SET_FILE: Final = 4
_CONST_ADD_PC: Final = 8
_FIXED_ADVANCE_PC: Final = 9

_END_SEQUENCE: Final = 1
_SET_ADDRESS: Final = 2


@mypyc_attr(acyclic=True)
class _PathEntry:
    def __init__(self, name: AttributeValue | None, folder: i64) -> None:
        self.name = name
        self.folder = folder


class LineTable:
    """A line table's header. `paths` interns file names across units."""

    def __init__(self, unit: Unit, offset: i64, paths: dict[str, str]) -> None:
        reader = unit.sections.reader("line", offset)
        end, offset_size = reader.length()
        version = reader.number(2)
        if version >= 5:
            reader.skip(2)  # the sizes of an address and of a segment
        encoding = UnitEncoding(version, unit.encoding.address_size, offset_size)
        header_size = reader.number(offset_size)
        self.content = reader.content
        self.program_start = reader.position() + header_size
        self.program_end = end
        self.instruction_size = reader.byte()
        reader.skip(2 if version >= 4 else 1)  # operations in an instruction, and is_stmt
        self.line_base = (reader.byte() ^ 0x80) - 0x80
        self.line_range = reader.byte()
        self.operand_counts = vec[i64]([reader.byte() for _ in range(reader.byte() - 1)])
        if self.line_range == 0:
            raise BadFileError("a line table has a line_range of 0")

        # Before DWARF 5 both lists count from 1, and folder 0 is the compilation directory.
        self._folders = _paths_v5(reader, encoding) if version >= 5 else _paths_before_v5(reader, 0)
        self._files = _paths_v5(reader, encoding) if version >= 5 else _paths_before_v5(reader, 3)
        self._unit = unit
        self._paths = paths
        self._by_index: dict[int, str] = {}

    def file(self, index: i64) -> str:
        path = self._by_index.get(index)
        if path is None:
            path = self._path(index)
            if path not in self._paths:
                self.content.parse_budget.keep(len(path))
            path = self._by_index[index] = self._paths.setdefault(path, path)
        return path

    def _path(self, index: i64) -> str:
        if not 0 <= index < len(self._files):
            return ""
        file = self._files[index]
        name = self._unit.text(file.name, "line")
        if not name:
            return ""
        build_folder = self._folder(0) or self._unit.text(self._unit.root.get(codes.COMP_DIR))
        return normpath(join(build_folder, self._folder(file.folder) if file.folder else "", name))

    def _folder(self, index: i64) -> str:
        is_listed = 0 <= index < len(self._folders)
        return self._unit.text(self._folders[index].name, "line") if is_listed else ""


def _paths_before_v5(reader: SectionReader, numbers: i64) -> list[_PathEntry]:
    """Names up to an empty one. `numbers` numbers follow each, starting with its folder."""
    paths = [_PathEntry(None, 0)]
    while len(paths) < _MAX_PATHS:
        name = AttributeValue(entries.TEXT_HERE, reader.position())
        if reader.byte() == 0:
            return paths
        reader.skip_string()
        paths.append(_PathEntry(name, reader.uleb() if numbers else i64(0)))
        for _ in range(numbers - 1):
            reader.uleb()
    raise BadFileError("a line table has too many files")


def _paths_v5(reader: SectionReader, encoding: UnitEncoding) -> list[_PathEntry]:
    fields = [AttributeSpec(reader.uleb(), reader.uleb(), encoding) for _ in range(reader.byte())]
    count = reader.uleb()
    if count > _MAX_PATHS:
        raise BadFileError("a line table has too many files")
    paths = []
    for _ in range(count):
        reader.content.parse_budget.tick()
        path = _PathEntry(None, 0)
        for field in fields:
            value = field.value(reader)
            if field.name == _PATH:
                path.name = value
            elif field.name == _DIRECTORY_INDEX:
                path.folder = value.number
        paths.append(path)
    return paths


@mypyc_attr(acyclic=True)
class LineRow:
    def __init__(self, file: i64, line: i64) -> None:
        self.file = file
        self.line = line


def rows_at(table: LineTable, wanted: AddressSet) -> list[LineRow | None]:
    """Runs the table's program, and keeps the row that covers each address."""
    program = _LineProgram(table, wanted)
    program.run()
    return program.rows


class _LineProgram:
    def __init__(self, table: LineTable, wanted: AddressSet) -> None:
        self.rows: list[LineRow | None] = [None] * len(wanted.addresses)
        self._table = table
        self._wanted = wanted
        self._missing = wanted.count
        self._reader = SectionReader(table.content, table.program_start)
        # The effects of each special opcode, since a division for each row is slow.
        size, line_range = table.instruction_size, table.line_range
        self._address_steps = vec[i64]([n // line_range * size for n in range(i64(256))])
        self._line_steps = vec[i64]([n % line_range + table.line_base for n in range(i64(256))])

    def run(self) -> None:
        while self._missing and self._reader.position() < self._table.program_end:
            self._run_sequence()

    def _run_sequence(self) -> None:
        """Addresses only increase in a sequence. A row applies up to the address of the next."""
        table, reader, wanted = self._table, self._reader, self._wanted
        address_steps, line_steps = self._address_steps, self._line_steps
        first_special = i64(len(table.operand_counts) + 1)
        address: i64 = 0
        file: i64 = 1
        line: i64 = 1
        last_file: i64 = 0  # of the row before
        last_line: i64 = 0
        index: i64 = -1  # of the next wanted address, once there is a row
        next_wanted: i64 = NO_ADDRESS
        has_ended = False
        while not has_ended and reader.position() < table.program_end:
            opcode = reader.byte()
            if opcode >= first_special:
                address += address_steps[opcode - first_special]
                line += line_steps[opcode - first_special]
            elif opcode == _EXTENDED:
                size = reader.uleb()
                opcode = reader.byte() if size else i64(0)
                if opcode == _SET_ADDRESS and size in (5, 9):
                    address = reader.number(size - 1) & wanted.address_mask
                elif size:
                    reader.skip(size - 1)
                has_ended = opcode == _END_SEQUENCE
                if not has_ended:
                    continue
            elif opcode != _COPY:
                if opcode == _ADVANCE_LINE:
                    line += reader.sleb()
                elif opcode == _SET_FILE:
                    file = reader.uleb()
                else:
                    address += self._advance(opcode)
                continue

            if index < 0:  # the sequences of discarded functions start at or near 0
                index = wanted.first_from(address) if address >= wanted.code_start else wanted.count
                next_wanted = wanted.at(index)
            while next_wanted < address and index < wanted.count:
                if self._record(index, LineRow(last_file, last_line)):
                    return
                index += 1
                next_wanted = wanted.at(index)
            last_file, last_line = file, line

    def _advance(self, opcode: i64) -> i64:
        """How far one of the remaining standard opcodes moves the address."""
        table, reader = self._table, self._reader
        if opcode == _ADVANCE_PC:
            return reader.uleb() * table.instruction_size
        if opcode == _CONST_ADD_PC:
            return self._address_steps[254 - len(table.operand_counts)]
        if opcode == _FIXED_ADVANCE_PC:
            return reader.number(2)
        for _ in range(table.operand_counts[opcode - 1]):
            reader.uleb()
        return 0

    def _record(self, index: i64, row: LineRow) -> bool:
        """Returns whether all addresses now have a row."""
        self._table.content.parse_budget.tick()
        if self.rows[index] is None:
            self.rows[index] = row
            self._missing -= 1
        return self._missing == 0
