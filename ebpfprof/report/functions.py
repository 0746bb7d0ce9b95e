"""Each function's self and total weight. As in pprof, a name is a function, inlined or not."""

import os
from collections import Counter, defaultdict
from itertools import chain
from typing import NamedTuple

from ebpfprof.aggregate.kernel_locations import KERNEL_PATH
from ebpfprof.profile.model import Location, Profile

Files = dict[str, set[str]]  # the programs and libraries that have a function of each name


class FunctionWeights(NamedTuple):
    own: Counter[str]
    total: Counter[str]  # with all that it calls; recursion counts once
    files: Files


def total_weight(profile: Profile) -> int:
    return sum(sample.values[profile.default_type] for sample in profile.samples)


def function_weights(profile: Profile) -> FunctionWeights:
    # Few weights are distinct, and stacks that weigh the same can be counted in C.
    stacks_by_weight: dict[int, list[list[Location]]] = defaultdict(list)
    for sample in profile.samples:
        if sample.stack:
            stacks_by_weight[sample.values[profile.default_type]].append(sample.stack)

    names = _Names()
    flat, names_at = chain.from_iterable, names.__getitem__
    own: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for weight, stacks in stacks_by_weight.items():
        for stack in stacks:
            own[names[stack[0]][0]] += weight
        counts = Counter(flat(set(flat(map(names_at, stack))) for stack in stacks))
        for name, count in counts.items():
            total[name] += count * weight
    return FunctionWeights(own, total, names.files)


class _Names(dict[Location, tuple[str, ...]]):
    """Innermost first."""

    def __init__(self) -> None:
        self.files: Files = {}

    def __missing__(self, location: Location) -> tuple[str, ...]:
        names = (*[line.function.name for line in location.inlined], location.function.name)
        if location.mapping:
            path = location.mapping.path
            file = "[kernel]" if path == KERNEL_PATH else os.path.basename(path)
            for name in names:
                self.files.setdefault(name, set()).add(file)
        self[location] = names
        return names
