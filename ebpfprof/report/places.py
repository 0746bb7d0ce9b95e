"""Where a profile's weight lies."""

from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Location, Profile


class Place(NamedTuple):
    function: str
    file: str


def place_of(location: Location) -> Place:
    """By the function that has the frame."""
    return Place(location.function.name, location.mapping.path if location.mapping else "")


def innermost_place(location: Location) -> Place:
    return Place(location.innermost().name, place_of(location).file)


def self_weights(profile: Profile) -> Counter[Place]:
    """An inlined function keeps its own weight, as in pprof."""
    by_leaf: dict[Location, int] = {}
    column = profile.default_type
    for sample in profile.samples:
        if leaf := sample.leaf():
            by_leaf[leaf] = by_leaf.get(leaf, 0) + sample.values[column]
    weights: dict[tuple[str, str], int] = {}
    for leaf, weight in by_leaf.items():
        place = leaf.innermost().name, leaf.mapping.path if leaf.mapping else ""
        weights[place] = weights.get(place, 0) + weight
    return Counter({Place(*place): weight for place, weight in weights.items()})
