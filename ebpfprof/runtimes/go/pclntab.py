"""Finds and indexes Go's function table (pclntab), which even stripped programs have."""

from collections.abc import Iterator
from functools import cached_property
from struct import Struct, unpack_from
from typing import NamedTuple

from ebpfprof.binary.elf import SHT_RELA, BadFileError, Elf, Section
from ebpfprof.binary.function_index import ROW_BYTES, FunctionIndex
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.runtimes.registry import is_go_program

_MAGIC_1_18 = b"\xf0\xff\xff\xff\0\0"
_MAGIC_1_20 = b"\xf1\xff\xff\xff\0\0"
# By word size: the magic, the unit of code addresses, the number of functions, the start of their
# code, and the offsets of the table's five parts.
_HEADERS = {4: Struct("<6sBxI4xI5I"), 8: Struct("<6sBxQ8xQ5Q")}
_TABLE_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_MAX_FUNCTIONS = 1 << 21
_MAX_PART_BYTES = 128 << 20
_MAX_NAME_BYTES = 1 << 16

# `runtime.firstmoduledata` starts with the addresses of the table and of its names. Its other
# fields move between releases, and are recognised by their values.
_MODULE_WORDS = 64
_MODULE_SECTIONS = (".go.module", ".noptrdata", ".data")  # the first exists from Go 1.26
_RELOCATION = Struct("<Q8xQ")  # r_offset and r_addend
_ADDEND = 16
_CHUNK_BYTES = 256 << 10
_MAX_SEARCHED_BYTES = 512 << 20


class ModuleData(NamedTuple):
    """The addresses that only `runtime.firstmoduledata` has."""

    text: int  # the base of the table's code addresses
    code_end: int
    later_words: list[int]  # one is go:func.*, the base of the trees of inlined calls


class GoTable:
    """A function ends where the next begins, so its bounds include the padding."""

    def __init__(self, elf: Elf, address: int) -> None:
        self._elf = elf
        self._address = address
        layout = _HEADERS[elf.word_size]
        header = layout.unpack(self._read(address, layout.size))
        magic, quantum, count, text, names, units, files, values, index = header
        self.has_start_lines: bool = magic == _MAGIC_1_20
        self.quantum: int = quantum
        self.names: int = address + names
        self.units: int = address + units  # the files of each compilation unit
        self.files: int = address + files
        self.values: int = address + values  # the PC-value tables
        self._index: int = address + index
        self.count: int = min(count, _MAX_FUNCTIONS)
        rows = self._read(self._index, ROW_BYTES * (self.count + 1))  # the last has only the end
        self._first_offset = int.from_bytes(rows[:4], "little")
        self.index = FunctionIndex(rows, text or self.module.text, self._index)
        self.end = self.index.start(self.count)

    @cached_property
    def module(self) -> ModuleData:
        """Found by searching for its first fields, because the file may have no symbols."""
        elf = self._elf
        words = _module_from_data(elf, self._address, self.names)
        words = words or _module_from_relocations(elf, self._address)
        for at in range(len(words) - 3):
            first, code_end, text, text_end = words[at : at + 4]  # minpc, maxpc, text and etext
            if 0 < text == first - self._first_offset < code_end <= text_end:
                return ModuleData(text, code_end, words[at + 4 :])
        raise BadFileError("Go's function table does not say where its code starts")

    @cached_property
    def starts(self) -> frozenset[int]:
        return frozenset(map(self.index.start, range(self.count)))

    def functions(self, parse_budget: ParseBudget) -> list[tuple[str, int, int]]:
        """The name, start and end of every function."""
        names = self._elf.read_at(self.names, min(self._index - self.names, _MAX_PART_BYTES))
        index = self.index
        offsets = [index.entry(row) - self._index for row in range(self.count)]
        records = self._elf.read_at(self._index, min(max(offsets, default=0) + 8, _MAX_PART_BYTES))
        functions = []
        for row, record in enumerate(offsets):
            parse_budget.tick()
            start, end, at = index.start(row), index.start(row + 1), ROW_BYTES * row
            if end < start or record < 0 or records[record : record + 4] != index.rows[at : at + 4]:
                raise BadFileError("Go's function table is inconsistent")
            offset = int.from_bytes(records[record + 4 : record + 8], "little")
            name = names[offset : max(names.find(b"\0", offset, offset + _MAX_NAME_BYTES), 0)]
            parse_budget.keep(len(name))
            text = name.decode(errors="backslashreplace")
            functions.append((text, start, end))
        return functions

    def _read(self, address: int, size: int) -> bytes:
        data = self._elf.read_at(address, size)
        if len(data) < size:
            raise BadFileError("Go's function table is truncated")
        return data


def go_table(elf: Elf) -> GoTable | None:
    magics = (_MAGIC_1_20, _MAGIC_1_18)
    for name in _TABLE_SECTIONS:
        if (section := elf.section(name)) and elf.read_at(section.address, 6) in magics:
            return GoTable(elf, section.address)
    # The system's linker merges the table of a position-independent program into other data.
    if is_go_program(elf) and (section := elf.section(".data.rel.ro")):
        heads = [magic + bytes((unit, elf.word_size)) for magic in magics for unit in (1, 2, 4)]
        for offset in _search(elf, section, heads):
            return GoTable(elf, section.address + offset)
    return None


def _module_from_data(elf: Elf, table: int, names: int) -> list[int]:
    head = _word(table, elf.word_size) + _word(names, elf.word_size)
    for section in filter(None, map(elf.section, _MODULE_SECTIONS)):
        for offset in _search(elf, section, [head]):
            data = elf.read(section.offset + offset, _MODULE_WORDS * elf.word_size)
            layout = f"<{len(data) // elf.word_size}{'Q' if elf.word_size == 8 else 'I'}"
            return list(unpack_from(layout, data))
    return []


def _module_from_relocations(elf: Elf, table: int) -> list[int]:
    """Some linkers leave zeros in the data, and the addresses only in the sorted relocations."""
    sections = [s for s in elf.sections if s.kind == SHT_RELA and elf.word_size == 8]
    section, size = max(sections, key=lambda section: section.size, default=None), _RELOCATION.size
    if section is None:
        return []
    for offset in _search(elf, section, [_word(table, 8)]):
        rows = elf.read(section.offset + offset - _ADDEND, _MODULE_WORDS * size)
        if offset % size == _ADDEND and len(rows) >= size:
            addends = dict(_RELOCATION.iter_unpack(rows[: len(rows) - len(rows) % size]))
            module = next(iter(addends))
            return [addends.get(module + 8 * index, 0) for index in range(_MODULE_WORDS)]
    return []


def _search(elf: Elf, section: Section, needles: list[bytes]) -> Iterator[int]:
    """The offset of each needle's first match in each chunk. Sections can be large."""
    overlap, size = max(map(len, needles)) - 1, min(section.size, elf.size, _MAX_SEARCHED_BYTES)
    for start in range(0, size, _CHUNK_BYTES):
        chunk = elf.read(section.offset + start, min(_CHUNK_BYTES + overlap, size - start))
        for needle in needles:
            if (offset := chunk.find(needle)) >= 0:
                yield start + offset


def _word(address: int, size: int) -> bytes:
    return (address % (1 << 8 * size)).to_bytes(size, "little")
