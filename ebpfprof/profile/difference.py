"""A difference as `pprof -diff_base` makes it: the base's samples are negated, and labelled."""

from ebpfprof.profile.model import Profile, Sample

BASE_LABEL = ("pprof::base", "true")


def is_of_base(sample: Sample) -> bool:
    return BASE_LABEL in sample.labels


def is_difference(profile: Profile) -> bool:
    return any(map(is_of_base, profile.samples))
