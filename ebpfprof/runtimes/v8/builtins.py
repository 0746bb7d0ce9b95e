"""V8's builtins: precompiled code in the ELF file, which has no unwind table."""

# Compiled with mypyc.

import re
from array import array
from bisect import bisect_right
from struct import iter_unpack, pack, unpack_from
from typing import Final

from ebpfprof.binary.elf import SHT_SYMTAB, Elf, c_string
from ebpfprof.binary.frame_table import EhFrame
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import first_table

_MIN_BYTES: Final = 512 << 10
_MAX_COUNT: Final = 8192
_MAX_PADDING: Final = 128
_SIGNATURE_BYTES: Final = 256
_MAX_LEAD_BYTES: Final = 68 << 10  # they are aligned to a page
_METADATA_BYTES: Final = 24  # of each builtin; they start with a pointer to its name
_FIRST_NAME: Final = b"DeoptimizationEntry_Eager\0"
# The first row, from the second byte of its size, and the offset and size in the next.
_FIRST_ROWS: Final = re.compile(rb"[\1-\7]\0{6}(\0{16}|\0{4}|).[\1-\10]\0\0.[\1-\7]\0\0", re.DOTALL)
_MAX_SECTION_BYTES: Final = 64 << 20
_CHECKED_PADDINGS: Final = 64


def find_builtins(table: EhFrame) -> range:
    """Their link addresses: the widest gap in the unwind table. Distributions strip their symbols.

    It is empty in a program that only loads libnode.
    """
    index = table.index()
    starts = array("i", index.rows)[::2]
    if len(starts) < 2:
        return range(0)
    width, start = max(zip(map(int.__sub__, starts[1:], starts), starts, strict=False))
    before = table.find(index.function_base + start)
    gap = range(before.end, index.function_base + start + width) if before else range(0)
    return gap if len(gap) >= _MIN_BYTES else range(0)


def start_of_copy(elf: Elf, builtins: range, head: bytes) -> int:
    """The link address that a mapping was copied from, given its first bytes. 0 if it is no copy.

    V8 maps its builtins again next to the compiled code. It copies them if it cannot open the file.
    """
    found = elf.read_at(builtins.start, _MAX_LEAD_BYTES).find(head[:_SIGNATURE_BYTES])
    return builtins.start + found if found >= 0 and len(set(head)) > 2 else 0


class BuiltinNames:
    """For frames that the file's symbols cannot name: it is stripped, or they are in a copy."""

    def __init__(self, elf: Elf, builtins: range) -> None:
        self._rows = sorted(_from_symbols(elf, builtins) or _from_tables(elf, builtins))

    def name_at(self, address: int) -> str:
        index = bisect_right(self._rows, (address + 1,)) - 1
        return self._rows[index][2] if index >= 0 and address < self._rows[index][1] else ""


def _from_symbols(elf: Elf, builtins: range) -> list[tuple[int, int, str]]:
    table = first_table(elf, SHT_SYMTAB)
    if table is None:
        return []
    symbols = [each for each in table.code_symbols(ParseBudget()) if each.start in builtins]
    return [
        (each.start, each.start + (each.size or len(builtins)), name)
        for each in symbols[:_MAX_COUNT]
        if (name := table.name_at(each.name_offset)).startswith("Builtins_")
    ]


def _from_tables(elf: Elf, builtins: range) -> list[tuple[int, int, str]]:
    """V8 has a table of their bounds and one of their names. Both are found by their content."""
    start, constants = _content_of(elf, ".rodata")
    bounds = _find_bounds(constants, len(builtins))
    code = _find_code(elf, builtins, bounds) if bounds else 0
    pointer = pack("<Q", start + constants.find(_FIRST_NAME))
    pointers = _content_of(elf, ".data.rel.ro")[1] + _content_of(elf, ".data")[1]
    table = pointers.find(pointer)
    if not code or table < 0 or table + len(bounds) * _METADATA_BYTES > len(pointers):
        return []
    rows = []
    for index, (first, end) in enumerate(bounds):
        at = unpack_from("<Q", pointers, table + index * _METADATA_BYTES)[0] - start
        name = c_string(constants[at : at + 128]) if at >= 0 else ""
        if name.isidentifier():
            rows.append((code + first, code + end, f"Builtins_{name}"))
        elif at != -start:  # some compilers leave rows to be filled in at run time
            return []
    return rows


def _content_of(elf: Elf, name: str) -> tuple[int, bytes]:
    section = elf.section(name)
    if section is None or section.size > _MAX_SECTION_BYTES:
        return 0, b""
    return section.address, elf.read(section.offset, section.size)


def _find_bounds(constants: bytes, size: int) -> list[tuple[int, int]]:
    """Each row starts with an offset and a size. Together they must fill the gap."""
    for match in _FIRST_ROWS.finditer(constants):
        at, row_bytes = max(match.start() - 5, 0), 12 + len(match[1])
        bounds = _bounds_in(memoryview(constants)[at : at + row_bytes * _MAX_COUNT], row_bytes)
        if bounds and 0 <= size - bounds[-1][1] <= 2 * _MAX_LEAD_BYTES:
            return bounds
    return []


def _find_code(elf: Elf, builtins: range, bounds: list[tuple[int, int]]) -> int:
    """The address of the first builtin. Each ends with padding, and none starts with it."""
    starts = [start for start, _ in bounds[1:_CHECKED_PADDINGS]]
    code = elf.read_at(builtins.start, _MAX_LEAD_BYTES + bounds[:_CHECKED_PADDINGS][-1][1])
    for lead in range(-builtins.start % 32, _MAX_LEAD_BYTES, 32):
        if all(
            code[lead + at - 1 : lead + at] == b"\xcc" != code[lead + at : lead + at + 1]
            for at in starts
        ):
            return builtins.start + lead
    return 0


def _bounds_in(data: memoryview, row_bytes: int) -> list[tuple[int, int]]:
    """The rows for as long as each builtin follows the one before."""
    bounds, end = list[tuple[int, int]](), 0
    rows = data[: len(data) - len(data) % row_bytes]
    for start, size in iter_unpack(f"<II{row_bytes - 8}x", rows):
        if not (size and 0 <= start - end <= _MAX_PADDING):
            break
        end = start + size
        bounds.append((start, end))
    return bounds
