"""What grew and what shrank against a base, once that is scaled to compare."""

from collections.abc import Mapping
from typing import NamedTuple

from ebpfprof.profile.merge import check_same_types
from ebpfprof.profile.model import Profile, Sample

_BASE_LABEL = ("pprof::base", "true")


class Change(NamedTuple):
    name: str
    before: int  # scaled
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before


def changes(base: Mapping[str, int], weights: Mapping[str, int], scale: float) -> list[Change]:
    """From the greatest growth to the greatest fall, without what has stayed the same."""
    every = (
        Change(name, round(base.get(name, 0) * scale), weights.get(name, 0))
        for name in base.keys() | weights.keys()
    )
    changed = [change for change in every if change.growth]
    return sorted(changed, key=lambda change: (-change.growth, change.name))


def difference(base: Profile, profile: Profile, scale: float) -> Profile:
    """As `pprof -diff_base` makes it: the base's samples are negated, and marked."""
    check_same_types(base, profile)
    negated = []
    # Rounding the running sums keeps the totals right, where each count alone would round to 0.
    sums = rounded = [0] * len(base.sample_types)
    for sample in base.samples:
        sums = [total + value for total, value in zip(sums, sample.values, strict=True)]
        before, rounded = rounded, [round(total * scale) for total in sums]
        values = tuple(old - new for old, new in zip(before, rounded, strict=True))
        negated.append(Sample(sample.stack, values, (*sample.labels, _BASE_LABEL)))
    return profile._replace(
        mappings=profile.mappings + base.mappings, samples=profile.samples + negated
    )
