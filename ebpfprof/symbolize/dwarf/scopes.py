"""Which namespace, class or function an entry lies in. Entries do not name their parents."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.reader import Reader
from ebpfprof.symbolize.dwarf.unit import Unit

_MAX_DEPTH: Final = 1 << 12
_MAX_CHANGES: Final = 1 << 22


class Scopes:
    """Goes through a unit once, and only as far as it is asked."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._reader = Reader(unit.info, unit.first_child)
        self._open: list[int] = [0]  # the scope at each depth
        # From just past each of these offsets on, entries lie in the scope beside it.
        self._offsets = array("q", [0])
        self._scopes = array("q", [0])

    def around(self, offset: i64) -> i64:
        """The offset of the scope's entry, or 0 at the top."""
        self._read_up_to(min(offset, self._unit.end))
        return self._scopes[bisect_left(self._offsets, offset) - 1]

    def footprint(self) -> i64:
        return 16 * len(self._offsets)

    def _read_up_to(self, end: i64) -> None:
        reader, opened, abbreviations = self._reader, self._open, self._unit.abbreviations
        while opened and reader.position() < end:
            offset, before = reader.position(), opened[-1]
            code = reader.uleb()
            if code == 0:
                opened.pop()
            else:
                abbreviation = abbreviations.of(code)
                abbreviation.skip(reader)
                if not abbreviation.has_children:
                    continue
                opened.append(int(offset) if _is_scope(abbreviation.tag) else before)
            if len(opened) > _MAX_DEPTH or (opened and opened[-1] != before):
                self._change(offset)

    def _change(self, offset: i64) -> None:
        if len(self._open) > _MAX_DEPTH or len(self._offsets) > _MAX_CHANGES:
            raise BadFileError("a unit has too many scopes")
        self._offsets.append(offset)
        self._scopes.append(self._open[-1])


def _is_scope(tag: i64) -> bool:
    return tag in (
        codes.NAMESPACE,
        codes.CLASS_TYPE,
        codes.STRUCTURE_TYPE,
        codes.UNION_TYPE,
        codes.SUBPROGRAM,
    )
