"""The function table that Go's runtime needs, so that stripping spares it. Go 1.18 and later."""

from array import array
from bisect import bisect_right
from functools import cached_property
from itertools import pairwise
from struct import Struct

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.runtimes.go.pclntab_module import Module, find_in, find_module

_MAGIC_1_18 = b"\xf0\xff\xff\xff\0\0"
_MAGIC_1_20 = b"\xf1\xff\xff\xff\0\0"
# After the unit of code addresses: the count of functions, where their code starts, and the
# offsets of the table's five parts.
_HEADERS = {4: Struct("<6sBxI4xI5I"), 8: Struct("<6sBxQ8xQ5Q")}
_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_MAX_FUNCTIONS = 1 << 21
_MAX_PART_BYTES = 128 << 20
_MAX_NAME_BYTES = 1 << 16


class GoTable:
    """A function ends where the next begins, so its bounds take in the padding."""

    def __init__(self, elf: Elf, address: int) -> None:
        layout = _HEADERS[elf.word_size]
        header = elf.read_at(address, layout.size)
        if len(header) < layout.size:
            raise BadFileError("Go's function table is cut short")
        magic, quantum, count, text, names, units, files, values, index = layout.unpack(header)
        self.has_start_lines: bool = magic == _MAGIC_1_20
        self.quantum: int = quantum
        self.names: int = address + names
        self.units: int = address + units  # the files of each compilation unit
        self.files: int = address + files
        self.values: int = address + values  # which change with the PC
        self._elf = elf
        self._address = address
        self._index: int = address + index
        size = 8 * (min(count, _MAX_FUNCTIONS) + 1)
        rows = elf.read_at(self._index, size)
        if len(rows) < size:
            raise BadFileError("Go's function table is cut short")
        words = array("I", rows)
        self._starts, self._records = words[::2], words[1:-1:2]
        self._text: int = text or self.module.text
        self.end: int = self._text + self._starts[-1]

    @cached_property
    def module(self) -> Module:
        return find_module(self._elf, self._address, self.names, self.has_start_lines)

    @cached_property
    def starts(self) -> frozenset[int]:
        return frozenset(self._text + start for start in self._starts[:-1])

    def find(self, address: int) -> tuple[int, int, int] | None:
        """The start and end of the function there, and the address of its record."""
        row = bisect_right(self._starts, address - self._text) - 1
        if not 0 <= row < len(self._records):
            return None
        start, end = self._starts[row : row + 2]
        return self._text + start, self._text + end, self._index + self._records[row]

    def functions(self, parse_budget: ParseBudget) -> list[tuple[str, int, int]]:
        """Each one's name, start and end."""
        names = self._elf.read_at(self.names, min(self._index - self.names, _MAX_PART_BYTES))
        last_record = max(self._records, default=0)
        records = self._elf.read_at(self._index, min(last_record + 8, _MAX_PART_BYTES))
        functions = []
        for record, (start, end) in zip(self._records, pairwise(self._starts), strict=True):
            parse_budget.tick()
            if end < start or records[record : record + 4] != start.to_bytes(4, "little"):
                raise BadFileError("Go's function table contradicts itself")
            offset = int.from_bytes(records[record + 4 : record + 8], "little")
            name = names[offset : max(names.find(b"\0", offset, offset + _MAX_NAME_BYTES), 0)]
            parse_budget.keep(len(name))
            text = name.decode(errors="backslashreplace")
            functions.append((text, self._text + start, self._text + end))
        return functions


def is_go_program(elf: Elf) -> bool:
    return any(elf.section(name) for name in (".go.buildinfo", *_SECTIONS))


def go_table(elf: Elf) -> GoTable | None:
    magics = (_MAGIC_1_20, _MAGIC_1_18)
    for name in _SECTIONS:
        if (section := elf.section(name)) and elf.read_at(section.address, 6) in magics:
            return GoTable(elf, section.address)
    # The system's linker merges the table of a position-independent program into other data.
    if is_go_program(elf) and (section := elf.section(".data.rel.ro")):
        heads = [magic + bytes((unit, elf.word_size)) for magic in magics for unit in (1, 2, 4)]
        for offset in find_in(elf, section, heads):
            return GoTable(elf, section.address + offset)
    return None
