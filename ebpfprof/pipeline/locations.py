"""Turns addresses in an image into the profile's locations and mappings.

No location has a run-time address, which would undo address randomisation. It has the link address
in an ELF file, the offset in any other file, and its site's number in anonymous memory.
"""

# Compiled with mypyc.

import os
from typing import Final
from zlib import crc32

from ebpfprof.binary.elf import PF_X, PT_LOAD, Segment
from ebpfprof.events import UPROBES_PAGE
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line, Location, Mapping
from ebpfprof.unwind.sites import Site

UNMAPPED = Function("[unknown]", "")

_PAGE_BYTES = 4096
_ADDRESS_MASK = (1 << 64) - 1
_SMALL_LIMIT: Final = 1 << 60  # masking takes long integers
_NONE: Final[tuple[Line, ...]] = ()
_IN_NO_FILE: Final = ("[anonymous]", UPROBES_PAGE)
# pprof's -disasm adds up all samples at one address, so these lie far from any link address.
_NOT_ELF_BASE: Final = 1 << 58
_UNMAPPED_BASE: Final = 1 << 59


def unmapped(site_number: int) -> Location:
    return Location(UNMAPPED, None, _UNMAPPED_BASE + site_number & _ADDRESS_MASK)


def addresses_of(image: Image, sites: list[Site]) -> list[int]:
    """The addresses to show. In anonymous memory, a site's address is a run-time address."""
    if image.path in _IN_NO_FILE:
        return [int(site.number) for site in sites]
    return [site.address for site in sites]


def locations_of(
    image: Image, addresses: list[int], frames: dict[int, list[Line]]
) -> list[Location]:
    bias = 0 if image.elf else _NOT_ELF_BASE + (crc32(os.fsencode(image.path)) >> 12 << 36)
    segments = _segments_of(image, addresses)
    mappings = [_mapping_of(image, segment, bias) for segment in segments]
    # An address can only be in the last segment that starts at or before it.
    pairs = zip(segments[::-1], mappings[::-1], strict=True)
    reaches = [(segment.address, mapping.start, mapping.end, mapping) for segment, mapping in pairs]
    locations = []
    for address in addresses:
        shown = address + bias
        if not 0 <= shown < _SMALL_LIMIT:
            shown &= _ADDRESS_MASK
        found: Mapping | None = None
        for link_start, start, end, mapping in reaches:
            if link_start <= address:
                found = mapping if start <= shown < end else None
                break
        lines = frames[address]
        outer, inlined = lines[-1], tuple(lines[:-1]) if len(lines) > 1 else _NONE
        locations.append(Location(outer.function, found, shown, outer.number, inlined))
    return locations


def _segments_of(image: Image, addresses: list[int]) -> list[Segment]:
    """Whole segments, even where mprotect has split their mappings."""
    if image.elf:
        return sorted(image.elf.code_segments(), key=lambda segment: segment.address)
    low = min(addresses)
    return [Segment(PT_LOAD, PF_X, low, low, max(addresses) + 1 - low, _PAGE_BYTES)]


def _mapping_of(image: Image, segment: Segment, bias: int) -> Mapping:
    """`go tool pprof` takes a mapping to start where its segment's alignment does."""
    margin = min(segment.address % max(segment.alignment, _PAGE_BYTES), segment.offset)
    start, end = segment.address + bias, segment.address + segment.size + bias
    return Mapping(
        path=image.path,
        start=start - margin & _ADDRESS_MASK,
        end=end + -end % _PAGE_BYTES & _ADDRESS_MASK,
        file_offset=segment.offset - margin & _ADDRESS_MASK,
        build_id=image.elf.build_id if image.elf else "",
        is_linked=image.elf is not None,
    )
