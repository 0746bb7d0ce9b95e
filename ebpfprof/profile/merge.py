"""Merges profiles."""

# Compiled with mypyc.

from collections.abc import Sequence
from functools import reduce

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import (
    Labels,
    Location,
    PackedStack,
    Profile,
    Sample,
    ValueType,
    label_runs,
    pack,
)
from ebpfprof.profile.stacks import StackEncoder, with_values


def merge(profiles: Sequence[Profile], by_address: bool = True) -> Profile:
    """Samples with equal stacks and labels are summed, and so are the durations.

    Without `by_address`, locations are equal when their files, functions and lines are.
    """
    first = profiles[0]
    locations: list[Location] = []
    numbers: dict[object, bytes] = {}

    def number_of(location: Location) -> bytes:
        content = _content(location, by_address)
        if (number := numbers.get(content)) is None:
            number = numbers[content] = pack([len(locations)])
            locations.append(location)
        return number

    encoder = StackEncoder(number_of)
    by_labels: dict[Labels, dict[bytes, Sample]] = {}
    samples = []
    for profile in profiles:
        check_same_types(first, profile)
        for run in label_runs(profile.samples):
            by_stack = by_labels.setdefault(run[0].labels, {})
            for sample in run:
                stack = encoder.encoded(sample)
                if kept := by_stack.get(stack):
                    kept.values = _sum(kept.values, sample.values)
                    kept.taken += sample.taken
                else:
                    kept = Sample(PackedStack(stack, locations), sample.values, sample.labels)
                    kept.taken = sample.taken
                    by_stack[stack] = kept
                    samples.append(kept)
    return first._replace(
        period=max(profile.period for profile in profiles),
        time_ns=min((profile.time_ns for profile in profiles if profile.time_ns), default=0),
        duration_ns=sum(profile.duration_ns for profile in profiles),
        mappings=list(dict.fromkeys(each for profile in profiles for each in profile.mappings)),
        samples=samples,
        comments=tuple(dict.fromkeys(each for profile in profiles for each in profile.comments)),
        losses=reduce(Losses.plus, [profile.losses for profile in profiles]),
    )


def with_shared_types(profiles: Sequence[Profile]) -> list[Profile]:
    """Keeps the sample types that all profiles have, which must include some profile's default.

    So folded stacks merge with a CPU profile, but page faults do not, though both count samples.
    """
    shared = [
        each for each in profiles[0].sample_types if all(each in p.sample_types for p in profiles)
    ]
    defaults = (profile.sample_types[profile.default_type] for profile in profiles)
    default = next((each for each in defaults if each in shared), None)
    if default is None:
        for profile in profiles:
            check_same_types(profiles[0], profile)
    return [with_types(profile, shared, default or shared[0]) for profile in profiles]


def with_types(profile: Profile, types: Sequence[ValueType], default: ValueType) -> Profile:
    if tuple(types) != profile.sample_types:
        columns = [profile.sample_types.index(each) for each in types]
        samples = [
            with_values(sample, tuple([sample.values[n] for n in columns]), sample.labels)
            for sample in profile.samples
        ]
        profile = profile._replace(sample_types=tuple(types), samples=samples)
    return profile._replace(default_type=types.index(default))


def check_same_types(one: Profile, other: Profile) -> None:
    if one.sample_types != other.sample_types:
        names = [", ".join(map("/".join, profile.sample_types)) for profile in (one, other)]
        raise ProfilerError(
            f"cannot combine a profile of {names[0]} with one of {names[1]}: choose one kind"
        )


def _sum(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([value + other[column] for column, value in enumerate(one)])


def _content(location: Location, by_address: bool) -> object:
    mapping = location.mapping
    # A file is loaded at another address in each process.
    offset = location.address - (mapping.start - mapping.file_offset if mapping else 0)
    return (
        (mapping.build_id or mapping.path) if mapping else None,
        offset if by_address else None,
        location.function,
        location.line,
        *[(line.function, line.number) for line in location.inlined],
    )
