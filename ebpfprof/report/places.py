"""Where a profile's weight lies."""

# Compiled with mypyc.

from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Function, Location, Mapping, Profile
from ebpfprof.report.unique_names import UniqueNames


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
    by_function: dict[tuple[Function, Mapping | None], int] = {}
    for leaf, weight in by_leaf.items():
        key = leaf.innermost(), leaf.mapping
        by_function[key] = by_function.get(key, 0) + weight
    by_location = {Location(key[0], key[1], 0): weight for key, weight in by_function.items()}
    names = UniqueNames()
    names.learn(by_location)
    renamed = names.renamed(by_location)
    weights: Counter[Place] = Counter()
    for location, weight in by_location.items():
        weights[place_of(renamed.get(location, location))] += weight
    return weights
