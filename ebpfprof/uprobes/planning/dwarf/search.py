"""Finds the units that may describe a function of a given name, without decoding them."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.units import MAX_UNITS, DwarfSections, Unit, UnitCache, UnitHeader
from ebpfprof.uprobes.planning.patterns import NamePart

_PIECE_BYTES = 4 << 20
_SMALL_INFO_BYTES = 1 << 20
_LONGEST_INLINE_NAME = 3  # GCC puts longer ones in .debug_str
_FEW_OFFSETS = 32
# In abbreviations: an origin, a specification or a name, with a form that leads out of the unit.
_FOREIGN = re.compile(rb"[\x31\x47](\x10|\x1c|\xa0\x3e)|\x03(\x1d|\xa1\x3e)")


class UnitSearch:
    """May return too many units, but never too few."""

    def __init__(
        self, sections: DwarfSections, words: Sequence[NamePart], has_inline_names: bool
    ) -> None:
        self._sections = sections
        self._words = words
        self._takes_all = not all(word.text for word in words)
        inline = [w for w in words if has_inline_names or len(w.text) <= _LONGEST_INLINE_NAME]
        tail = rb"" if has_inline_names else rb"\w{0,2}\0"
        self._inline = [re.compile(re.escape(word.text.encode()) + tail) for word in inline]
        self._offsets: dict[DwarfSections, set[int]] = {}

    def starts(self, units: UnitCache) -> list[int]:
        """The offsets of units that mention a name, are skeletons, or refer to other units."""
        sections = self._sections
        supplement = sections.supplement()
        is_mentioned = self.has_strings(sections) or bool(
            supplement and self.has_strings(supplement)
        )
        if not (is_mentioned or self._inline or self._is_split(units)):
            return []
        starts = [each.start for each in self._headers if self._mentions(units, each)]
        if starts or is_mentioned or supplement:
            foreign = self._tables_with_foreign_references()
            starts += [each.start for each in self._headers if each.abbreviations in foreign]
        return sorted(set(starts))

    def has_strings(self, sections: DwarfSections) -> bool:
        return self._takes_all or bool(self._offsets_in(sections))

    def may_be_in_split(self, unit: Unit) -> bool:
        return bool(self._inline) or self.has_strings(unit.sections)

    def _is_split(self, units: UnitCache) -> bool:
        has_addresses = self._sections.content("addr").size > 0
        return has_addresses and any(
            codes.DWO_NAME in units.at(self._sections, each.start).root for each in self._headers
        )

    def _mentions(self, units: UnitCache, header: UnitHeader) -> bool:
        sections = self._sections
        if self._takes_all or header.encoding.offset_size != 4:
            return True
        data = sections.reader("info", header.start).take(header.end - header.start)
        if any(pattern.search(data) for pattern in self._inline):
            return True
        if sections.content("addr").size or sections.content("str_offsets").size:
            unit = units.at(sections, header.start)
            if codes.DWO_NAME in unit.root:
                return True
            if unit.text_base:  # its entries give strings by their indexes in this table
                reader = sections.reader("str_offsets", unit.text_base - 8)
                data = reader.take(reader.length()[0] - reader.position())
        return _contains_any(data, self._offsets_in(sections))

    def _offsets_in(self, sections: DwarfSections) -> set[int]:
        if sections not in self._offsets:
            self._offsets[sections] = set(self._strings(sections))
        return self._offsets[sections]

    def _strings(self, sections: DwarfSections) -> Iterator[int]:
        """A linker lets a string be the tail of another, so one may start anywhere."""
        is_small = sections.content("info").size <= _SMALL_INFO_BYTES
        start, size = 0, sections.content("str").size
        while start < size:
            piece = sections.reader("str", start).take(min(_PIECE_BYTES, size - start))
            piece = piece[: piece.rfind(b"\0") + 1] or piece
            for word in self._words:
                # Tails that start with a short word would be found in every unit.
                takes_tails = is_small or word.is_suffix or len(word.text) > _LONGEST_INLINE_NAME
                pattern = re.escape(word.text.encode()) + rb"(?!\w)" * word.is_suffix
                for match in re.finditer(pattern, piece):
                    sections.parse_budget.tick()
                    at = match.start()
                    first = piece.rfind(b"\0", 0, at) + 1
                    if not word.is_prefix:
                        yield from range(start + first, start + at + 1)
                    elif not re.match(rb"[A-Za-z_]", piece[max(at - 1, 0) : at]):
                        yield from (start + first, start + at)
                    elif takes_tails:
                        yield start + at
            start += len(piece)

    def _tables_with_foreign_references(self) -> set[int]:
        """After LTO or dwz, a function's name is in one unit and its code in others."""
        size = self._sections.content("abbrev").size
        starts = sorted({each.abbreviations for each in self._headers if each.abbreviations < size})
        return {
            start
            for start, end in pairwise([*starts, size])
            if _FOREIGN.search(self._sections.reader("abbrev", start).take(end - start))
        }

    @cached_property
    def _headers(self) -> list[UnitHeader]:
        headers: list[UnitHeader] = []
        start = 0
        while start < self._sections.content("info").size and len(headers) < MAX_UNITS:
            headers.append(UnitHeader(self._sections, start))
            start = headers[-1].end
        return headers


def _contains_any(data: bytes, offsets: set[int]) -> bool:
    if len(offsets) <= _FEW_OFFSETS:
        return any((offset & 0xFFFFFFFF).to_bytes(4, "little") in data for offset in offsets)
    shifted = (memoryview(data)[shift:] for shift in range(4))
    return any(not offsets.isdisjoint(each[: len(each) & ~3].cast("I")) for each in shifted)
