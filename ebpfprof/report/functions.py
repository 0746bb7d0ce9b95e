"""Each function's self and total weight. As in pprof, a name is a function, inlined or not."""

from collections import Counter
from collections.abc import Set
from itertools import chain

from ebpfprof.profile.model import KERNEL_PATH, Location, Profile

Files = dict[str, set[str]]  # the programs and libraries that have a function of each name


def total_weight(profile: Profile) -> int:
    return sum(sample.values[profile.default_type] for sample in profile.samples)


class FunctionWeights:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        locations = set(chain.from_iterable(sample.stack for sample in profile.samples))
        self._names_at = {location: _names_of(location) for location in locations}
        self.files: Files = {}
        for location, names in self._names_at.items():
            for name in names:
                self.files.setdefault(name, set()).update(_file_of(location))
        self.own: Counter[str] = Counter()
        for sample in profile.samples:
            if sample.stack:
                self.own[self._names_at[sample.stack[0]][0]] += sample.values[profile.default_type]

    def totals(self, wanted: Set[str] | None = None) -> Counter[str]:
        """With all that each calls; recursion counts once. A few cost much less than all."""
        names_at = {
            location: frozenset(names if wanted is None else wanted & set(names))
            for location, names in self._names_at.items()
        }
        relevant = {location for location, names in names_at.items() if names}
        union, totals = frozenset[str]().union, dict.fromkeys(wanted or self.files, 0)
        for sample in self._profile.samples:
            weight = sample.values[self._profile.default_type]
            for name in union(*map(names_at.__getitem__, relevant.intersection(sample.stack))):
                totals[name] += weight
        return Counter(totals)


def _names_of(location: Location) -> tuple[str, ...]:
    """Innermost first."""
    return (*[line.function.name for line in location.inlined], location.function.name)


def _file_of(location: Location) -> list[str]:
    if location.mapping is None:
        return []
    path = location.mapping.path
    return ["[kernel]" if path == KERNEL_PATH else path.rpartition("/")[2]]
