"""Turns sites and kernel addresses into a profile's named locations and mappings."""

from ebpfprof.binary.elf import PF_X, PT_LOAD, Segment
from ebpfprof.events import FileSource
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.symbols import kernel, native
from ebpfprof.unwind.sites import Site

KERNEL_PATH = "[kernel.kallsyms]_stext"
UNNAMED_KERNEL = Function("[kernel]", "")
UNMAPPED = Function("[unknown]", "")

_PAGE_BYTES = 4096
_ADDRESS_MASK = (1 << 64) - 1


class UserLocations:
    """Sites are shared by processes. Their addresses are given as in the first one seen."""

    def __init__(self, sites: list[Site]) -> None:
        self.mappings: dict[Image, list[Mapping]] = {}
        by_image: dict[Image | None, list[Site]] = {}
        for site in sites:
            by_image.setdefault(site.image, []).append(site)
        located: dict[Site, Location] = {}
        for image, its_sites in by_image.items():
            addresses = [site.address for site in its_sites]
            locations = self._locate(image, addresses)
            located.update(zip(its_sites, locations, strict=True))
        self.by_site_number = [located[site] for site in sites]

    def _locate(self, image: Image | None, addresses: list[int]) -> list[Location]:
        if image is None:
            return [Location(UNMAPPED, None, address & _ADDRESS_MASK) for address in addresses]
        functions = native.name_addresses(image, addresses)
        bias = image.first_load_bias()
        mappings = self.mappings[image] = _mappings_of(image, addresses)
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


class KernelLocations:
    def __init__(self, stacks: set[bytes], files: FileSource) -> None:
        self.mappings: list[Mapping] = []
        self.by_stack: dict[bytes, list[Location]] = {b"": []}
        instructions = {stack: kernel.instructions(stack) for stack in stacks}
        addresses = list({address for stack in instructions.values() for address in stack})
        if not addresses:
            return
        lines = kernel.lines_for(files.kernel_symbols(), addresses)
        names, text_start = kernel.name_addresses(lines, addresses), kernel.text_start(lines)
        start = min(text_start, *addresses) if text_start else min(addresses)
        mapping = Mapping(
            KERNEL_PATH, start, min(max(addresses) + 1, _ADDRESS_MASK), 0, files.kernel_build_id()
        )
        self.mappings.append(mapping)
        locations = {
            a: Location(Function(names[a], names[a]) if a in names else UNNAMED_KERNEL, mapping, a)
            for a in addresses
        }
        for stack, its_addresses in instructions.items():
            self.by_stack[stack] = [locations[address] for address in its_addresses]
