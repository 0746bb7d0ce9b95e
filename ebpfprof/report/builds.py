"""The file behind a saved profile's mapping, and the link addresses that its addresses have."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import basename

from ebpfprof import fs
from ebpfprof.binary.debug_search import SYSTEM_DEBUG_DIR, DebugSearch, Place
from ebpfprof.binary.elf import PT_LOAD, SHT_NOBITS, BadFileError, Elf, Segment
from ebpfprof.profile.model import Mapping

_BUILD_ID = re.compile("([0-9a-f]{2}){2,64}")  # it goes into paths and URLs
_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)
_DELETED = " (deleted)"


class Builds:
    def __init__(self, search: DebugSearch, recorded_until_ns: int) -> None:
        self._search = search
        self._recorded_until_ns = recorded_until_ns  # 0 if unknown

    @contextmanager
    def open(self, mapping: Mapping, lacks_names: bool) -> Iterator[tuple[Elf, Place] | None]:
        """The program itself or else its debug file, and never one of another build."""
        refusal = ""
        for place in self._places(mapping):
            if (fd := place.open()) is None:
                continue
            try:
                try:
                    elf = Elf(fd)
                except (BadFileError, OSError):
                    continue
                if not (fault := self._fault(elf, place, mapping)):
                    yield elf, place
                    return
                # This host's own libraries are seldom those of another, and that is no news.
                if not refusal and (lacks_names or place.root):
                    refusal = f"{place.path} {fault}"
            finally:
                fs.close(fd)
        if refusal:
            self._search.warn(f"Warning: {refusal}: give --debug-dir the right one.")
        elif lacks_names and mapping.path:
            build = f" (build id {mapping.build_id})" if mapping.build_id else ""
            self._search.warn(f"Warning: no names for {mapping.path}{build}: give --debug-dir.")
        yield None

    def _places(self, mapping: Mapping) -> Iterator[Place]:
        path, build_id = mapping.path.removesuffix(_DELETED), mapping.build_id.lower()
        yield from self._search.in_dirs(path, basename(path))
        if build_id or path == mapping.path:
            yield Place(None, path)
        if _BUILD_ID.fullmatch(build_id):
            yield from self._search.by_build_id(build_id)
            if (client := self._search.debuginfod) and (fetched := client.fetch(build_id, path)):
                yield Place(None, fetched)

    def _fault(self, elf: Elf, place: Place, mapping: Mapping) -> str:
        if mapping.build_id:
            return "" if elf.build_id == mapping.build_id.lower() else "is of another build"
        # With no build id there is only the file's shape, and its age unless the user chose it.
        if not any(_was_mapped_as(segment, mapping) for segment in elf.code_segments()):
            return "is not laid out as it was in the profile"
        status = fs.status_of(elf.fd)
        if not place.root and status and 0 < self._recorded_until_ns < status.st_mtime_ns:
            return "is newer than the profile"
        return ""

    def is_eager(self) -> bool:
        """Whether the user has offered debug files, beyond the system's."""
        return self._search.may_download or any(d != SYSTEM_DEBUG_DIR for d in self._search.dirs)


def origin_of(place: Place) -> fs.Origin | None:
    with suppress(OSError):
        return fs.Origin(place.root or fs.Root("/"), place.path)
    return None


def link_addresses(elf: Elf, mapping: Mapping, addresses: set[int]) -> dict[int, int]:
    """Leaves out those whose place is in doubt."""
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
    """Whether they end on the same page of the file."""
    end = segment.offset + segment.size
    mapped_end = mapping.file_offset + mapping.end - mapping.start
    return any(end + -end % page == mapped_end for page in _PAGE_SIZES)
