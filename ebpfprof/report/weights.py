"""Self and total weights of functions and lines, and the weights of calls between functions."""

from collections import Counter
from collections.abc import Callable, Hashable, Set
from itertools import chain, pairwise
from typing import Generic, NamedTuple, TypeVar

from ebpfprof.profile.model import KERNEL_PATH, Location, Profile
from ebpfprof.report.stacks import locations_of, named_stacks, names_of

Key = TypeVar("Key", bound=Hashable)
FilesByFunction = dict[str, set[str]]  # the binaries that have a function of that name


class Weights(Generic[Key]):
    """Sums by any key of a frame. `keys_of` returns a location's keys, innermost first."""

    def __init__(self, profile: Profile, keys_of: Callable[[Location], tuple[Key, ...]]) -> None:
        column = profile.default_type
        samples = [sample for sample in profile.samples if sample.values[column] and sample.stack]
        self.keys_at = {at: keys_of(at) for at in locations_of(profile._replace(samples=samples))}
        self.own: Counter[Key] = Counter()
        # Most stacks have one of a few weights. Those with the same weight are counted in C.
        self._stacks_by_weight: dict[int, list[list[Location]]] = {}
        for sample in samples:
            self.own[self.keys_at[sample.stack[0]][0]] += sample.values[column]
            self._stacks_by_weight.setdefault(sample.values[column], []).append(sample.stack)

    def totals(self, wanted: Set[Key] | None = None) -> Counter[Key]:
        """Includes callees, and counts recursion once. A small `wanted` makes it much faster."""
        keys_at = {
            at: frozenset(keys if wanted is None else wanted & set(keys))
            for at, keys in self.keys_at.items()
        }
        relevant = {at for at, keys in keys_at.items() if keys}.intersection
        union, keys_of = frozenset[Key]().union, keys_at.__getitem__
        totals: dict[Key, int] = dict.fromkeys(chain.from_iterable(keys_at.values()), 0)
        for weight, stacks in self._stacks_by_weight.items():
            frames = stacks if wanted is None else map(relevant, stacks)
            counts = Counter(chain.from_iterable(union(*map(keys_of, each)) for each in frames))
            for key, count in counts.items():
                totals[key] += count * weight
        return Counter(totals)


def total_weight(profile: Profile) -> int:
    return sum(sample.values[profile.default_type] for sample in profile.samples)


class FunctionWeights(Weights[str]):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, names_of)
        self.files: FilesByFunction = {}
        for location, names in self.keys_at.items():
            for name in names:
                self.files.setdefault(name, set()).update(_file_of(location))


def _file_of(location: Location) -> list[str]:
    if location.mapping is None:
        return []
    path = location.mapping.path
    return ["[kernel]" if path == KERNEL_PATH else path.rpartition("/")[2]]


class CallersAndCallees(NamedTuple):
    own: int
    total: int
    callers: Counter[str]
    callees: Counter[str]


def callers_and_callees(profile: Profile, function: str) -> CallersAndCallees:
    """Weighs each call by the stacks that contain it.

    As in pprof, a call counts once in each stack, and direct recursion is left out.
    """
    own = total = 0
    callers: Counter[str] = Counter()
    callees: Counter[str] = Counter()
    for names, weight in named_stacks(profile, through=function):
        total += weight
        if names[0] == function:
            own += weight
        first = names.index(function)
        around = names[max(first - 1, 0) : first + 2] if names.count(function) == 1 else names
        for callee, caller in set(pairwise(around)):
            if callee == function != caller:
                callers[caller] += weight
            elif caller == function != callee:
                callees[callee] += weight
    return CallersAndCallees(own, total, callers, callees)
