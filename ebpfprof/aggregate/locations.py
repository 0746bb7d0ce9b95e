"""Turns addresses in an image into a profile's named locations and mappings."""

from ebpfprof.binary.elf import PF_X, PT_LOAD, Segment
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.symbols import native

UNMAPPED = Function("[unknown]", "")

_PAGE_BYTES = 4096
_ADDRESS_MASK = (1 << 64) - 1


def locate(image: Image | None, addresses: list[int], with_lines: bool) -> list[Location]:
    """Sites are shared by processes. Their addresses are given as in the first one seen."""
    if image is None:
        return [Location(UNMAPPED, None, address & _ADDRESS_MASK) for address in addresses]
    functions = native.name_addresses(image, addresses)
    bias = image.first_load_bias()
    mappings = _mappings_of(image, addresses)
    locations = []
    for address in addresses:
        loaded = address + bias & _ADDRESS_MASK
        holders = [mapping for mapping in mappings if mapping.start <= loaded < mapping.end]
        locations.append(Location(functions[address], holders[0] if holders else None, loaded))
    return locations


def _mappings_of(image: Image, addresses: list[int]) -> list[Mapping]:
    """Whole segments, however mprotect has cut them up.

    `go tool pprof` takes a mapping to start where its segment's alignment does.
    """
    bias, elf = image.first_load_bias(), image.elf
    if elf is None:
        low = min(addresses)
        segments = [Segment(PT_LOAD, PF_X, low, low, max(addresses) + 1 - low, _PAGE_BYTES)]
    else:
        segments = elf.code_segments()
    mappings = []
    for segment in segments:
        margin = min(segment.address % max(segment.alignment, _PAGE_BYTES), segment.offset)
        start, end = segment.address + bias, segment.address + segment.size + bias
        mappings.append(
            Mapping(
                path=image.path,
                start=start - margin & _ADDRESS_MASK,
                end=end + -end % _PAGE_BYTES & _ADDRESS_MASK,
                file_offset=segment.offset - margin & _ADDRESS_MASK,
                build_id=elf.build_id if elf else "",
            )
        )
    return mappings
