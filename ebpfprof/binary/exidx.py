"""ARM's exception tables, .ARM.exidx and .ARM.extab (EHABI, sections 6 and 7).

pyelftools decodes their opcodes only to text, and has no search by address.
"""

from array import array
from bisect import bisect_right
from typing import NamedTuple

from ebpfprof.binary.elf import BadFileError, Elf, Segment
from ebpfprof.binary.reader import ByteReader

_EM_ARM = 40
_PT_ARM_EXIDX = 0x70000001
_ROW_BYTES = 8
_MEMORY_PER_ROW = 44
_MAX_ROWS = 1 << 20
_CANNOT_UNWIND = 1
_COMPACT = 1 << 31
_LONGEST_ENTRY_BYTES = 4 * (2 + 255)

GENERIC = -1


class ExidxEntry(NamedTuple):
    """Covers everything up to the next entry, which may include functions that have none."""

    start: int
    personality: int | None  # a compact model's index, or GENERIC; None if it cannot unwind
    opcodes: bytes | None  # None too for a compact model that EHABI does not define


class Exidx:
    def __init__(self, elf: Elf, segment: Segment) -> None:
        self._elf = elf
        self._address = segment.address
        table = elf.read_at(segment.address, segment.size)
        words = array("I", table[: len(table) - len(table) % _ROW_BYTES])
        self._words = words[1::2]
        self.starts = [
            _prel31(function, segment.address + _ROW_BYTES * row) & ~1
            for row, function in enumerate(words[::2])
        ]

    def footprint(self) -> int:
        return _MEMORY_PER_ROW * len(self.starts)

    def find(self, address: int) -> ExidxEntry | None:
        row = bisect_right(self.starts, address) - 1
        return self.entry(row) if row >= 0 else None

    def entry(self, row: int) -> ExidxEntry:
        start, word = self.starts[row], self._words[row]
        if word == _CANNOT_UNWIND:
            return ExidxEntry(start, None, None)
        if word & _COMPACT:
            return _parse(start, ByteReader(word.to_bytes(4, "little")))
        address = _prel31(word, self._address + _ROW_BYTES * row + 4)
        return _parse(start, ByteReader(self._elf.read_at(address, _LONGEST_ENTRY_BYTES)))


def _parse(start: int, words: ByteReader) -> ExidxEntry:
    """Opcodes run from the top byte of each word down."""
    first = words.take(4)[::-1]
    if first[0] < 0x80:
        # A personality routine's address. For gcc, clang and Rust, a count and opcodes follow.
        personality, head = GENERIC, words.take(4)[::-1]
    else:
        personality = first[0] & 0x7F
        if personality > 0xF:
            raise BadFileError("an entry has reserved bits set")
        if personality > 2:
            return ExidxEntry(start, personality, None)
        head = b"\0" + first[1:] if personality == 0 else first[1:]
    more = [words.take(4)[::-1] for _ in range(head[0])]
    return ExidxEntry(start, personality, head[1:] + b"".join(more))


def _prel31(word: int, place: int) -> int:
    return place + (word & 0x3FFFFFFF) - (word & 0x40000000) & 0xFFFFFFFF


def exidx(elf: Elf) -> Exidx | None:
    segment = elf.segment(_PT_ARM_EXIDX) if elf.machine == _EM_ARM else None
    return Exidx(elf, segment) if segment and segment.size <= _MAX_ROWS * _ROW_BYTES else None
