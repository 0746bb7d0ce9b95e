"""Names a saved profile's addresses afterwards, from files that its host may have lacked."""

from contextlib import closing

from ebpfprof.binary.debug_search import DebugSearch
from ebpfprof.binary.tables import Tables
from ebpfprof.events import Mapped
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line, Location, Mapping, Profile
from ebpfprof.profile.readers.nameless import is_nameless
from ebpfprof.report.builds import Builds, link_addresses, origin_of
from ebpfprof.report.stacks import lines_of, locations_of, with_locations
from ebpfprof.symbolize.demangle import demangle_all
from ebpfprof.symbolize.frames import Symbolizer


def named(profile: Profile, search: DebugSearch, with_lines: bool = True) -> Profile:
    """Bare addresses are always looked up; frames without lines, if debug files are on offer."""
    builds = Builds(search, profile.time_ns and profile.time_ns + profile.duration_ns)
    locations = locations_of(profile)
    by_mapping: dict[Mapping, list[Location]] = {}
    for location in locations:
        if location.mapping and not location.mapping.path.startswith("["):
            by_mapping.setdefault(location.mapping, []).append(location)
    replacements = _demangled(locations)
    for mapping, its_locations in sorted(by_mapping.items()):
        wanted = [at for at in its_locations if is_nameless(at)]
        if mapping.build_id and builds.is_eager():
            lineless = [at for at in its_locations if not at.line]
            if not with_lines:
                wanted = list(filter(_is_made_up, lineless))
            elif len(lineless) == len(its_locations) or any(map(_is_made_up, lineless)):
                wanted = lineless
        if wanted:
            replacements |= _looked_up(mapping, wanted, builds, search, with_lines)
    return with_locations(profile, replacements)


def _looked_up(
    mapping: Mapping,
    locations: list[Location],
    builds: Builds,
    search: DebugSearch,
    with_lines: bool,
) -> dict[Location, Location]:
    with builds.open(mapping, lacks_names=any(map(_is_made_up, locations))) as found:
        if found is None:
            return {}
        elf, place = found
        links = link_addresses(elf, mapping, {at.address for at in locations})
        if not links:
            search.warn(
                f"Warning: {place.path} does not fit the profile's addresses, and was not used."
            )
            return {}
        mapped = Mapped(0, 0, mapping.start, mapping.end, mapping.file_offset, 0, mapping.path)
        image = Image(mapped, Tables(elf, search, origin_of(place)), is_unreadable=False)
        with closing(Symbolizer(image, with_lines)) as finder:
            frames = finder.frames_at(list(links.values()))
    renamed = {
        at: _with_lines(at, frames[links[at.address]]) for at in locations if at.address in links
    }
    return {old: new for old, new in renamed.items() if is_nameless(old) or not _is_made_up(new)}


def _is_made_up(location: Location) -> bool:
    function = location.function
    is_bare = not function.system_name and not function.file
    return is_bare and ("+0x" in function.name or is_nameless(location))


def _demangled(locations: set[Location]) -> dict[Location, Location]:
    """Some producers leave that to the reader."""
    functions = {at.function for at in locations}
    functions.update(line.function for at in locations for line in at.inlined)
    plain = demangle_all({each.name for each in functions if each.name == each.system_name})
    better: dict[Function, Function] = {
        each: each._replace(name=plain[each.name])
        for each in functions
        if plain.get(each.name, each.name) != each.name
    }
    replacements = {}
    for at in locations if better else ():
        lines = [Line(better.get(old.function, old.function), old.number) for old in lines_of(at)]
        replacements[at] = _with_lines(at, lines)
    return replacements


def _with_lines(location: Location, lines: list[Line]) -> Location:
    *inlined, outer = lines
    return Location(
        outer.function, location.mapping, location.address, outer.number, tuple(inlined)
    )
