"""V8's builtins: precompiled code in the ELF file, which has no unwind table."""

# Compiled with mypyc.

import re
from array import array
from bisect import bisect_right
from struct import iter_unpack
from typing import Final

from ebpfprof.binary.elf import SHT_SYMTAB, Elf, c_string
from ebpfprof.binary.frame_table import EhFrame
from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.binary.symbols import find_symbols, first_table

_MIN_BYTES: Final = 512 << 10
_MAX_COUNT: Final = 8192
_MAX_PADDING: Final = 128
_SIGNATURE_BYTES: Final = 256
_MAX_LEAD_BYTES: Final = 16 << 10
_ROW_BYTES: Final = (12, 16, 28)  # in the table of their bounds, by release
_METADATA_BYTES: Final = 24  # of each builtin; they start with a pointer to its name
_NAME_OF: Final = "_ZN2v88internal8Builtins4nameENS0_7BuiltinE"
_BLOB_CODE: Final = "_ZN2v88internal23DefaultEmbeddedBlobCodeEv"
_BLOB_DATA: Final = "_ZN2v88internal23DefaultEmbeddedBlobDataEv"
_LEA: Final = re.compile(rb"\x48\x8d[\x05\x0d\x15](....)(\x48\x8b\x00)?", re.DOTALL)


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
    """Up to Node 22, exported functions of a few instructions lead to V8's own tables."""
    found = find_symbols(elf, [_NAME_OF, _BLOB_CODE, _BLOB_DATA])
    targets = {name: _address_used_by(elf, start) for name, (start, _) in found.items()}
    names, code = targets.get(_NAME_OF, 0), targets.get(_BLOB_CODE, 0)
    if not names or code not in builtins:
        return []
    data = elf.read_at(targets.get(_BLOB_DATA, 0), max(_ROW_BYTES) * _MAX_COUNT)
    # Some hashes come first. Each row starts with an offset and a size.
    bounds = max([_bounds_in(data[at:], row) for at in (16, 24) for row in _ROW_BYTES], key=len)
    if not bounds or code + bounds[-1][1] < builtins.stop - _MAX_LEAD_BYTES:
        return []
    rows = []
    for index, (start, end) in enumerate(bounds):
        name = c_string(elf.read_at(_word_at(elf, names + index * _METADATA_BYTES), 128))
        if not name.isidentifier():
            return []
        rows.append((code + start, code + end, f"Builtins_{name}"))
    return rows


def _bounds_in(data: bytes, row_bytes: int) -> list[tuple[int, int]]:
    """The rows for as long as each builtin follows the one before."""
    bounds, end = list[tuple[int, int]](), 0
    rows = data[: len(data) - len(data) % row_bytes]
    for start, size in iter_unpack(f"<II{row_bytes - 8}x", rows):
        if not (size and 0 <= start - end <= _MAX_PADDING):
            break
        end = start + size
        bounds.append((start, end))
    return bounds


def _address_used_by(elf: Elf, function: int) -> int:
    """Of its first `lea`, on x86_64, and through the load that may follow it."""
    match = _LEA.search(elf.read_at(function, 24))
    if match is None:
        return 0
    address = function + match.end(1) + int.from_bytes(match[1], "little", signed=True)
    return _word_at(elf, address) if match[2] else address


def _word_at(elf: Elf, address: int) -> int:
    return int.from_bytes(elf.read_at(address, 8), "little")
