"""Each function's self and total weight."""

from collections import Counter
from collections.abc import Set

from ebpfprof.profile.model import KERNEL_PATH, Location, Profile
from ebpfprof.report.stacks import locations_of, names_of

Files = dict[str, set[str]]  # the programs and libraries that have a function of each name


def total_weight(profile: Profile) -> int:
    return sum(sample.values[profile.default_type] for sample in profile.samples)


class FunctionWeights:
    def __init__(self, profile: Profile) -> None:
        weighty = [sample for sample in profile.samples if sample.values[profile.default_type]]
        self._profile = profile = profile._replace(samples=weighty)
        self._names_at = {location: names_of(location) for location in locations_of(profile)}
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


def _file_of(location: Location) -> list[str]:
    if location.mapping is None:
        return []
    path = location.mapping.path
    return ["[kernel]" if path == KERNEL_PATH else path.rpartition("/")[2]]
