"""Keeps a profile that grows for ever within a size. No weight is lost, only detail."""

from typing import NamedTuple

from ebpfprof.profile.merge import merge
from ebpfprof.profile.model import Function, Location, Profile, Sample
from ebpfprof.top.totals import TRIMMED

_WORDS_PER_SAMPLE = 40  # beside one for each frame
_ROOT = Location(Function(TRIMMED, ""), None, 0)


class _Tier(NamedTuple):
    """The heaviest samples stay as they are, as far as they fit. The others are coarsened."""

    share: float  # of the limit
    frames: int  # that the others keep, from the leaf
    labels: frozenset[str]


_TIERS = (
    _Tier(1 / 4, 16, frozenset(("pid", "comm", "state", "unwind"))),
    _Tier(1 / 8, 1, frozenset(("comm", "state", "unwind"))),
    _Tier(1 / 8, 0, frozenset(("state", "unwind"))),
)


def size_of(profile: Profile) -> int:
    """In words of memory, roughly."""
    return sum(len(sample.stack) + _WORDS_PER_SAMPLE for sample in profile.samples)


def trimmed(profile: Profile, limit: int) -> Profile:
    """To about half the limit."""
    kept: list[Sample] = []
    rest, column = profile.samples, profile.default_type
    for tier in _TIERS:
        room, coarse = limit * tier.share, []
        for sample in sorted(rest, key=lambda each: -each.values[column]):
            room -= len(sample.stack) + _WORDS_PER_SAMPLE
            if room >= 0:
                kept.append(sample)
            else:
                coarse.append(_coarsened(sample, tier))
        rest = merge([profile._replace(samples=coarse)], by_address=False).samples
    return profile._replace(samples=kept + rest)


def trimmed_weight(profile: Profile) -> int:
    cut = [each for each in profile.samples if each.stack and each.stack[-1] is _ROOT]
    return sum(sample.values[profile.default_type] for sample in cut)


def _coarsened(sample: Sample, tier: _Tier) -> Sample:
    stack = sample.stack
    if len(stack) > tier.frames:
        stack = [*(at for at in stack[: tier.frames] if at is not _ROOT), _ROOT]
    labels = tuple(label for label in sample.labels if label[0] in tier.labels)
    coarse = Sample(stack, sample.values, labels)
    coarse.taken = sample.taken
    return coarse
