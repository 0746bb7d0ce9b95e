"""Looks up a saved profile's addresses, in files that its host may have lacked."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from os.path import basename

from ebpfprof import fs
from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR, DebugPath, DebugSearch
from ebpfprof.binary.elf import PT_LOAD, SHT_NOBITS, BadFileError, Elf, Segment
from ebpfprof.binary.tables import ElfTables
from ebpfprof.events import Mapped
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Location, Mapping
from ebpfprof.profile.readers.common import is_nameless
from ebpfprof.profile.stacks import with_new_lines
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.symbolize.symbolizer import Symbolizer

_BUILD_ID = re.compile("([0-9a-f]{2}){2,64}")  # it goes into paths and URLs
_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)
_DELETED = " (deleted)"


class BinaryFinder:
    """Finds the file that a saved profile's mapping came from."""

    def __init__(self, search: DebugSearch, recorded_until_ns: int) -> None:
        self.search = search
        self._recorded_until_ns = recorded_until_ns  # 0 if unknown

    @contextmanager
    def open(self, mapping: Mapping, lacks_names: bool) -> Iterator[tuple[Elf, DebugPath] | None]:
        """Yields the binary or else its debug file, but never a file of another build."""
        rejected = ""
        for place in self._places(mapping):
            if (fd := place.open()) is None:
                continue
            try:
                try:
                    elf = Elf(fd)
                except (BadFileError, OSError):
                    continue
                if not (mismatch := self._mismatch(elf, place, mapping)):
                    yield elf, place
                    return
                # This host's libraries usually differ from another's, which needs no warning.
                if not rejected and (lacks_names or place.root):
                    rejected = f"{place.path} {mismatch}"
            finally:
                fs.close(fd)
        if rejected:
            self.search.warn(f"Warning: {rejected}: give --debug-dir the right one.")
        elif lacks_names and mapping.path:
            build = f" (build id {mapping.build_id})" if mapping.build_id else ""
            self.search.warn(f"Warning: no names for {mapping.path}{build}: give --debug-dir.")
        yield None

    def _places(self, mapping: Mapping) -> Iterator[DebugPath]:
        path, build_id = mapping.path.removesuffix(_DELETED), mapping.build_id.lower()
        yield from self.search.in_dirs(path, basename(path))
        if build_id or path == mapping.path:
            yield DebugPath(None, path)
        if _BUILD_ID.fullmatch(build_id):
            yield from self.search.by_build_id(build_id)
            if (client := self.search.debuginfod) and (fetched := client.fetch(build_id, path)):
                yield DebugPath(None, fetched)

    def _mismatch(self, elf: Elf, place: DebugPath, mapping: Mapping) -> str:
        if mapping.build_id:
            return "" if elf.build_id == mapping.build_id.lower() else "is of another build"
        # Without a build id, compare the layout, and also the age unless the user chose the file.
        if not any(_was_mapped_as(segment, mapping) for segment in elf.code_segments()):
            return "is not laid out as it was in the profile"
        status = fs.status_of(elf.fd)
        if not place.root and status and 0 < self._recorded_until_ns < status.st_mtime_ns:
            return "is newer than the profile"
        return ""

    def has_user_sources(self) -> bool:
        """Whether the user has offered debug files beyond the system's."""
        return self.search.may_download or any(d != SYSTEM_DEBUG_DIR for d in self.search.dirs)


def look_up(
    locations: Iterable[Location], binaries: BinaryFinder, with_lines: bool
) -> dict[Location, Location]:
    """Looks up bare addresses, and also frames without lines if the user offers debug files."""
    by_mapping: dict[Mapping, list[Location]] = {}
    for location in locations:
        if location.mapping and not location.mapping.path.startswith("["):
            by_mapping.setdefault(location.mapping, []).append(location)
    replacements: dict[Location, Location] = {}
    for mapping, group in sorted(by_mapping.items()):
        wanted = [at for at in group if is_nameless(at)]
        if mapping.build_id and binaries.has_user_sources():
            lineless = [at for at in group if not at.line]
            if not with_lines:
                wanted = list(filter(_has_placeholder_name, lineless))
            elif len(lineless) == len(group) or any(map(_has_placeholder_name, lineless)):
                wanted = lineless
        if wanted:
            replacements |= _looked_up(mapping, wanted, binaries, with_lines)
    return replacements


def _looked_up(
    mapping: Mapping, locations: list[Location], binaries: BinaryFinder, with_lines: bool
) -> dict[Location, Location]:
    with binaries.open(mapping, lacks_names=any(map(_has_placeholder_name, locations))) as found:
        if found is None:
            return {}
        elf, place = found
        links = _link_addresses(elf, mapping, {at.address for at in locations})
        if not links:
            problem = "does not fit the profile's addresses, and was not used"
            binaries.search.warn(f"Warning: {place.path} {problem}.")
            return {}
        mapped = Mapped(0, 0, mapping.start, mapping.end, mapping.file_offset, 0, mapping.path)
        tables = ElfTables(elf, binaries.search, _origin_of(place), read_runtime_table)
        image = Image(mapped, tables, is_unreadable=False)
        with closing(Symbolizer(image, with_lines)) as symbolizer:
            frames = symbolizer.symbolize(list(links.values())).frames
    renamed = {
        at: with_new_lines(at, frames[links[at.address]]) for at in locations if at.address in links
    }
    return {
        old: new
        for old, new in renamed.items()
        if is_nameless(old) or not _has_placeholder_name(new)
    }


def _has_placeholder_name(location: Location) -> bool:
    function = location.function
    is_bare = not function.system_name and not function.file
    return is_bare and ("+0x" in function.name or is_nameless(location))


def _origin_of(place: DebugPath) -> fs.Origin | None:
    with suppress(OSError):
        return fs.Origin(place.root or fs.Root("/"), place.path)
    return None


def _link_addresses(elf: Elf, mapping: Mapping, addresses: set[int]) -> dict[int, int]:
    """Maps run-time addresses to link addresses. Leaves out those that are ambiguous."""
    inside = [address for address in addresses if mapping.start <= address < mapping.end]
    if not any(section.is_code and section.kind == SHT_NOBITS for section in elf.sections):
        links = {a: elf.link_address(a - mapping.start + mapping.file_offset) for a in inside}
        return {address: link for address, link in links.items() if link is not None}
    starts = {_link_start(elf, segment, mapping) for segment in elf.code_segments()}
    fitting = [start for start in starts if start is not None]
    return {a: a - mapping.start + fitting[0] for a in inside} if len(fitting) == 1 else {}


def _link_start(debug: Elf, segment: Segment, mapping: Mapping) -> int | None:
    """The link address of the mapping's start, if it holds all of the segment's code.

    A debug file has lost the segments' offsets. But an offset and its address are congruent
    modulo the alignment, and a mapping starts less than that below its segment.
    """
    loads = sorted(each.address for each in debug.segments if each.kind == PT_LOAD)
    margin = (segment.address - mapping.file_offset) % max(segment.alignment, _PAGE_SIZES[0])
    # Offset 0 is the ELF header's: such a mapping has been joined with those before it.
    start = segment.address - margin if margin or mapping.file_offset else loads[0]
    limit = next((address for address in loads if address > segment.address), 1 << 64)
    ends = [s.address + s.size for s in debug.sections if s.is_code and start <= s.address < limit]
    end = start + mapping.end - mapping.start
    return start if ends and max(ends) <= end < limit + _PAGE_SIZES[-1] else None


def _was_mapped_as(segment: Segment, mapping: Mapping) -> bool:
    """Whether the segment and the mapping end on the same page of the file."""
    end = segment.offset + segment.size
    mapped_end = mapping.file_offset + mapping.end - mapping.start
    return any(end + -end % page == mapped_end for page in _PAGE_SIZES)
