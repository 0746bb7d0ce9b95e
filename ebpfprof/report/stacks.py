"""Helpers that read and replace the locations of a profile's stacks."""

from collections.abc import Iterator, Mapping
from itertools import chain

from ebpfprof.profile.model import Line, Location, Profile, Sample


def locations_of(profile: Profile) -> set[Location]:
    return set(chain.from_iterable(sample.stack for sample in profile.samples))


def lines_of(location: Location) -> tuple[Line, ...]:
    """Innermost first."""
    return (*location.inlined, Line(location.function, location.line))


def names_of(location: Location) -> tuple[str, ...]:
    """Innermost first."""
    return (*[line.function.name for line in location.inlined], location.function.name)


def named_stacks(profile: Profile, through: str | None = None) -> Iterator[tuple[list[str], int]]:
    """Yields each sample's function names, leaf first, and its weight."""
    names_at = {location: names_of(location) for location in locations_of(profile)}
    wanted = {location for location, names in names_at.items() if through in names}
    for sample in profile.samples:
        weight = sample.values[profile.default_type]
        if weight and (through is None or not wanted.isdisjoint(sample.stack)):
            yield list(chain.from_iterable(map(names_at.__getitem__, sample.stack))), weight


def with_locations(profile: Profile, replacements: Mapping[Location, Location]) -> Profile:
    if not replacements:
        return profile
    samples = []
    for old in profile.samples:
        new = Sample(list(map(replacements.get, old.stack, old.stack)), old.values, old.labels)
        new.taken = old.taken
        samples.append(new)
    return profile._replace(samples=samples)


def without_inlined(profile: Profile) -> Profile:
    """Gives the weight of inlined calls to the function that owns the frame."""
    outer = {
        at: Location(at.function, at.mapping, at.address, at.line)
        for at in locations_of(profile)
        if at.inlined
    }
    return with_locations(profile, outer)
