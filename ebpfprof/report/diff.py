"""Differences between a profile and a scaled base."""

# Compiled with mypyc.

from collections.abc import Container, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ebpfprof.profile.conventions import BASE_LABEL, is_of_base
from ebpfprof.profile.merge import check_same_types
from ebpfprof.profile.model import Profile, label_runs
from ebpfprof.profile.stacks import with_values


class Change(NamedTuple):
    name: str
    before: int  # scaled
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before


def changes(base: Mapping[str, int], weights: Mapping[str, int], scale: float) -> list[Change]:
    """Sorts from the largest growth to the largest fall, and leaves out what is unchanged."""
    every = [
        Change(name, round(base.get(name, 0) * scale), weights.get(name, 0))
        for name in base.keys() | weights.keys()
    ]
    changed = [change for change in every if change.growth]
    return sorted(changed, key=lambda change: (-change.growth, change.name))


def difference(
    base: Profile, profile: Profile, scale: float, unscaled: Container[str] = ()
) -> Profile:
    """Like `pprof -diff_base`. `unscaled` names the sample types that are not scaled."""
    check_same_types(base, profile)
    factors: list[Any] = [1 if name in unscaled else scale for name, _ in base.sample_types]
    negated = []
    # Rounding the running sums keeps the totals right, where each count alone would round to 0.
    sums, rounded = [0] * len(factors), [0] * len(factors)
    for samples in label_runs(base.samples):
        labels = (*samples[0].labels, BASE_LABEL)
        for sample in samples:
            values = []
            for column, value in enumerate(sample.values):
                sums[column] += value
                before, rounded[column] = rounded[column], round(sums[column] * factors[column])
                values.append(before - rounded[column])
            negated.append(with_values(sample, tuple(values), labels))
    return profile._replace(
        mappings=profile.mappings + base.mappings, samples=profile.samples + negated
    )


def exact_difference(base: Profile, profile: Profile, scale: Fraction) -> Profile:
    """Keeps only the default type, multiplied by the scale's denominator to avoid rounding."""
    samples = []
    for side, factor in ((profile, scale.denominator), (base, -scale.numerator)):
        for sample in side.samples:
            weight = sample.values[side.default_type] * factor
            samples.append(with_values(sample, (weight,), sample.labels))
    types = (profile.sample_types[profile.default_type],)
    return profile._replace(sample_types=types, default_type=0, samples=samples)


def whole_weight(profile: Profile) -> int:
    """Returns the weight that counts as 100%. As in pprof, that of a difference is its base's."""
    column = profile.default_type
    of_base = sum(abs(s.values[column]) for s in profile.samples if is_of_base(s))
    return of_base or sum(abs(sample.values[column]) for sample in profile.samples)
