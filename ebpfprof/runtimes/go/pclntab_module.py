"""What Go's table leaves to `runtime.firstmoduledata`, found without symbols."""

from collections.abc import Iterator
from struct import Struct, calcsize, unpack
from typing import NamedTuple

from ebpfprof.binary.elf import SHT_RELA, BadFileError, Elf, Section

# In words. The structure starts with the addresses of the table and of its names.
_CODE_END = 21
_TEXT = 22
_FUNCTION_DATA_1_18 = 38
_FUNCTION_DATA_1_20 = 40

_HOMES = (".go.module", ".noptrdata", ".data")  # the first from Go 1.26
_RELOCATION = Struct("<Q8xQ")  # the place, and what goes there
_CHUNK_BYTES = 256 << 10
_MAX_SEARCHED_BYTES = 512 << 20


class Module(NamedTuple):
    text: int  # what the table's code addresses count from
    code_end: int
    function_data: int  # the symbol go:func.*, from which the trees of inlined calls count


def find_module(elf: Elf, table: int, names: int, is_1_20: bool) -> Module:
    wanted = (_TEXT, _CODE_END, _FUNCTION_DATA_1_20 if is_1_20 else _FUNCTION_DATA_1_18)
    words = _as_linked(elf, table, names, wanted) or _as_relocated(elf, table, wanted)
    if not words or not all(words):
        raise BadFileError("Go's function table does not say where its code starts")
    return Module(*words)


def find_in(elf: Elf, section: Section, needles: list[bytes]) -> Iterator[int]:
    """The offsets of the first in each chunk. Sections can be large, and what we seek is rare."""
    overlap, size = max(map(len, needles)) - 1, min(section.size, elf.size, _MAX_SEARCHED_BYTES)
    for start in range(0, size, _CHUNK_BYTES):
        chunk = elf.read(section.offset + start, min(_CHUNK_BYTES + overlap, size - start))
        for needle in needles:
            if (offset := chunk.find(needle)) >= 0:
                yield start + offset


def _as_linked(elf: Elf, table: int, names: int, wanted: tuple[int, ...]) -> list[int]:
    layout = f"<{max(wanted) + 1}{'Q' if elf.word_size == 8 else 'I'}"
    head = b"".join(_word(address, elf.word_size) for address in (table, names))
    for section in filter(None, map(elf.section, _HOMES)):
        for offset in find_in(elf, section, [head]):
            data = elf.read(section.offset + offset, calcsize(layout))
            if len(data) == calcsize(layout):
                return [unpack(layout, data)[index] for index in wanted]
    return []


def _as_relocated(elf: Elf, table: int, wanted: tuple[int, ...]) -> list[int]:
    """Some linkers leave zeros where the loader is to put addresses."""
    sections = [s for s in elf.sections if s.kind == SHT_RELA and elf.word_size == 8]
    for section in sorted(sections, key=lambda section: -section.size)[:1]:
        if module := _relocation(elf, section, table, by_place=False)[0]:
            return [_relocation(elf, section, module + 8 * n, by_place=True)[1] for n in wanted]
    return []


def _relocation(elf: Elf, section: Section, address: int, by_place: bool) -> tuple[int, ...]:
    field = 0 if by_place else 16
    for offset in find_in(elf, section, [_word(address, 8)]):
        row = elf.read(section.offset + offset - field, _RELOCATION.size)
        if offset % _RELOCATION.size == field and len(row) == _RELOCATION.size:
            return _RELOCATION.unpack(row)
    return 0, 0


def _word(address: int, size: int) -> bytes:
    return (address % (1 << 8 * size)).to_bytes(size, "little")
