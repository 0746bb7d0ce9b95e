"""The weights by function and by program, for the summary after a recording and for `top`."""

# Compiled with mypyc.

import os
from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Function, Location, Mapping, Profile, label_runs
from ebpfprof.report.unique_names import UniqueNames

_SHORT_ID = 12  # as `docker ps` shows it


class FunctionKey(NamedTuple):
    function: str
    file: str


def function_key(location: Location) -> FunctionKey:
    """Uses the function that owns the frame, not one inlined into it."""
    return FunctionKey(location.function.name, location.mapping.path if location.mapping else "")


def innermost_key(location: Location) -> FunctionKey:
    return FunctionKey(location.innermost().name, function_key(location).file)


def self_weights(profile: Profile) -> Counter[FunctionKey]:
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
    renamed = UniqueNames.among(by_location).renamed(by_location)
    weights: dict[FunctionKey, int] = {}
    for location, weight in by_location.items():
        place = function_key(renamed.get(location, location))
        weights[place] = weights.get(place, 0) + weight
    return Counter(weights)


class Program(NamedTuple):
    name: str
    owner: str  # its container or systemd unit, if any


def program_weights(profile: Profile) -> Counter[Program]:
    weights: Counter[Program] = Counter()
    column = profile.default_type
    for samples in label_runs(profile.samples):
        program = _program_of({key: str(value) for key, value in samples[0].labels})
        weights[program] += sum(sample.values[column] for sample in samples)
    return weights


def _program_of(labels: dict[str, str]) -> Program:
    name = os.path.basename(labels.get("executable", "")) or labels.get("comm", "")
    if container := labels.get("container_id"):
        return Program(name, f"container {container[:_SHORT_ID]}")
    return Program(name, labels.get("systemd_unit", ""))
