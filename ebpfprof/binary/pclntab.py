"""The function table that Go's runtime needs, so that stripping spares it. Go 1.18 and later."""

from itertools import pairwise
from struct import Struct, iter_unpack

from ebpfprof.binary.allowance import Allowance
from ebpfprof.binary.elf import BadFileError, Elf

_MAGICS = (b"\xf0\xff\xff\xff\0\0", b"\xf1\xff\xff\xff\0\0")  # from 1.18, and from 1.20
# The count of functions, where their code starts, and the offsets of their names and their index.
_HEADERS = {4: Struct("<8xI4xII12xI"), 8: Struct("<8xQ8xQQ24xQ")}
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
        count, text, names, index = layout.unpack(header)
        size = 8 * (min(count, _MAX_FUNCTIONS) + 1)
        rows = elf.read_at(address + index, size)
        if len(rows) < size:
            raise BadFileError("Go's function table is cut short")
        self._elf = elf
        self._names = address + names
        self._index = address + index
        self._rows = list(iter_unpack("<II", rows))
        self._text = text or self._text_by_entry_point()
        self.starts = frozenset(self._text + start for start, _ in self._rows[:-1])

    def functions(self, allowance: Allowance) -> list[tuple[str, int, int]]:
        """Each one's name, start and end."""
        names = self._elf.read_at(self._names, min(self._index - self._names, _MAX_PART_BYTES))
        last_record = max((record for _, record in self._rows[:-1]), default=0)
        records = self._elf.read_at(self._index, min(last_record + 8, _MAX_PART_BYTES))
        functions = []
        for (start, record), (end, _) in pairwise(self._rows):
            allowance.tick()
            if end < start or records[record : record + 4] != start.to_bytes(4, "little"):
                raise BadFileError("Go's function table contradicts itself")
            offset = int.from_bytes(records[record + 4 : record + 8], "little")
            name = names[offset : max(names.find(b"\0", offset, offset + _MAX_NAME_BYTES), 0)]
            allowance.keep(len(name))
            text = name.decode(errors="backslashreplace")
            functions.append((text, self._text + start, self._text + end))
        return functions

    def _text_by_entry_point(self) -> int:
        """Where the header leaves it out. Only Go's own linker puts Go's code first."""
        text = self._elf.section(".text")
        if text is None or all(text.address + at != self._elf.entry for at, _ in self._rows):
            raise BadFileError("Go's function table does not say where its code starts")
        return text.address


def is_go_program(elf: Elf) -> bool:
    return any(elf.section(name) for name in (".go.buildinfo", *_SECTIONS))


def go_table(elf: Elf) -> GoTable | None:
    for name in _SECTIONS:
        if (section := elf.section(name)) and elf.read_at(section.address, 6) in _MAGICS:
            return GoTable(elf, section.address)
    # The system's linker merges the table of a position-independent program into other data.
    if is_go_program(elf) and (section := elf.section(".data.rel.ro")):
        data = elf.read_at(section.address, min(section.size, _MAX_PART_BYTES))
        for magic in _MAGICS:
            for quantum in (1, 2, 4):
                if (offset := data.find(magic + bytes((quantum, elf.word_size)))) >= 0:
                    return GoTable(elf, section.address + offset)
    return None
