"""Turns addresses in an image into a profile's named locations and mappings."""

from bisect import bisect_right
from contextlib import closing

from ebpfprof.binary.elf import PF_X, PT_LOAD, Segment
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line, Location, Mapping
from ebpfprof.symbols.frames import FrameFinder

UNMAPPED = Function("[unknown]", "")

_PAGE_BYTES = 4096
_ADDRESS_MASK = (1 << 64) - 1


def unmapped(address: int) -> Location:
    return Location(UNMAPPED, None, address & _ADDRESS_MASK)


def locate(image: Image, addresses: list[int], with_lines: bool) -> list[Location]:
    if not addresses:
        return []
    with closing(FrameFinder(image, with_lines)) as finder:
        return locations_of(image, addresses, finder.frames_at(addresses))


def locations_of(
    image: Image, addresses: list[int], frames: dict[int, list[Line]]
) -> list[Location]:
    """An ELF file's locations have link addresses, which are the same in every process."""
    bias = 0 if image.elf else image.first_load_bias()
    segments = _segments_of(image, addresses)
    starts = [segment.address for segment in segments]
    mappings = [_mapping_of(image, segment, bias) for segment in segments]
    locations = []
    for address in addresses:
        shown = address + bias & _ADDRESS_MASK
        index = bisect_right(starts, address) - 1
        mapping = (
            mappings[index]
            if index >= 0 and mappings[index].start <= shown < mappings[index].end
            else None
        )
        lines = frames[address]
        outer = lines[-1]
        locations.append(Location(outer.function, mapping, shown, outer.number, tuple(lines[:-1])))
    return locations


def _segments_of(image: Image, addresses: list[int]) -> list[Segment]:
    """Whole ones, however mprotect has cut them up."""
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
