"""Self and total weight, by any key that frames have: their function, or their line."""

from collections import Counter
from collections.abc import Callable, Hashable, Set
from itertools import chain
from typing import Generic, TypeVar

from ebpfprof.profile.model import Location, Profile
from ebpfprof.report.stacks import locations_of

Key = TypeVar("Key", bound=Hashable)


class Weights(Generic[Key]):
    """`keys_of` gives a key for each of a location's frames, innermost first."""

    def __init__(self, profile: Profile, keys_of: Callable[[Location], tuple[Key, ...]]) -> None:
        column = profile.default_type
        samples = [sample for sample in profile.samples if sample.values[column] and sample.stack]
        self.keys_at = {at: keys_of(at) for at in locations_of(profile._replace(samples=samples))}
        self.own: Counter[Key] = Counter()
        # Most stacks weigh one of a few amounts, and equal ones can be counted without Python.
        self._stacks_by_weight: dict[int, list[list[Location]]] = {}
        for sample in samples:
            self.own[self.keys_at[sample.stack[0]][0]] += sample.values[column]
            self._stacks_by_weight.setdefault(sample.values[column], []).append(sample.stack)

    def totals(self, wanted: Set[Key] | None = None) -> Counter[Key]:
        """With all that each calls; recursion counts once. A few cost much less than all."""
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
