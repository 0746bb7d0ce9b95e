"""The header of a unit's line table, which lists its source files."""

# Compiled with mypyc.

from posixpath import join, normpath
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes, forms
from ebpfprof.symbolize.dwarf.forms import Encoding, Field, Value
from ebpfprof.symbolize.dwarf.reader import Reader
from ebpfprof.symbolize.dwarf.unit import Unit

_MAX_PATHS: Final = 1 << 18
_PATH: Final = 1
_DIRECTORY_INDEX: Final = 2


class _Path:
    def __init__(self, name: Value | None, folder: i64) -> None:
        self.name = name
        self.folder = folder


class LineTable:
    """`paths` has one string for each file, however many units include it."""

    def __init__(self, unit: Unit, offset: i64, paths: dict[str, str]) -> None:
        reader = unit.sections.reader("line", offset)
        end, offset_size = reader.length()
        version = reader.number(2)
        if version >= 5:
            reader.skip(2)  # the sizes of an address and of a segment
        encoding = Encoding(version, unit.encoding.address_size, offset_size)
        header_size = reader.number(offset_size)
        self.content = reader.content
        self.program_start = reader.position() + header_size
        self.program_end = end
        self.instruction_size = reader.byte()
        reader.skip(2 if version >= 4 else 1)  # operations in an instruction, and is_stmt
        self.line_base = (reader.byte() ^ 0x80) - 0x80
        self.line_range = reader.byte()
        self.operand_counts = [int(reader.byte()) for _ in range(reader.byte() - 1)]
        if self.line_range == 0:
            raise BadFileError("a line table has no range of lines")

        # Before DWARF 5 both lists count from 1, and folder 0 is the one of the build.
        self._folders = _described(reader, encoding) if version >= 5 else _listed(reader, 0)
        self._files = _described(reader, encoding) if version >= 5 else _listed(reader, 3)
        self._unit = unit
        self._paths = paths
        self._known: dict[int, str] = {}

    def file(self, index: i64) -> str:
        path = self._known.get(index)
        if path is None:
            path = self._path(index)
            if path not in self._paths:
                self.content.parse_budget.keep(len(path))
            path = self._known[index] = self._paths.setdefault(path, path)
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


def _listed(reader: Reader, numbers: i64) -> list[_Path]:
    """Names up to an empty one, each followed by some numbers, of which the first is a folder."""
    paths = [_Path(None, 0)]
    while len(paths) < _MAX_PATHS:
        name = Value(forms.TEXT_HERE, reader.position())
        if reader.byte() == 0:
            return paths
        reader.skip_text()
        paths.append(_Path(name, reader.uleb() if numbers else 0))
        for _ in range(numbers - 1):
            reader.uleb()
    raise BadFileError("a line table has too many files")


def _described(reader: Reader, encoding: Encoding) -> list[_Path]:
    fields = [Field(reader.uleb(), reader.uleb(), encoding) for _ in range(reader.byte())]
    count = reader.uleb()
    if count > _MAX_PATHS:
        raise BadFileError("a line table has too many files")
    paths = []
    for _ in range(count):
        reader.content.parse_budget.tick()
        path = _Path(None, 0)
        for field in fields:
            value = field.value(reader)
            if field.name == _PATH:
                path.name = value
            elif field.name == _DIRECTORY_INDEX:
                path.folder = value.number
        paths.append(path)
    return paths
