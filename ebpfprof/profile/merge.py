"""Merges profiles."""

# Compiled with mypyc.

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain, islice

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


def merge(profiles: Iterable[Profile], by_address: bool = True) -> Profile:
    """Samples with equal stacks and labels are summed, and so are the durations.

    Without `by_address`, locations are equal when their files, functions and lines are. No profile
    is kept, so those from an iterator need not all fit in memory.
    """
    sums = _SampleSums(by_address)
    headers: list[Profile] = []
    for profile in profiles:
        headers.append(profile._replace(samples=[]))
        check_same_types(headers[0], profile)
        sums.add(profile.samples)
    return headers[0]._replace(
        period=max(header.period for header in headers),
        time_ns=min((header.time_ns for header in headers if header.time_ns), default=0),
        duration_ns=sum(header.duration_ns for header in headers),
        mappings=list(dict.fromkeys(each for header in headers for each in header.mappings)),
        samples=sums.samples,
        comments=tuple(dict.fromkeys(each for header in headers for each in header.comments)),
        losses=reduce(Losses.plus, [header.losses for header in headers]),
    )


def merge_if_several(profiles: Iterable[Profile], by_address: bool = True) -> Profile | None:
    """Returns a single profile as it is, and None if there is none."""
    rest = iter(profiles)
    first = list(islice(rest, 2))
    if len(first) < 2:
        return first[0] if first else None
    return merge(chain(first, rest), by_address)


class _SampleSums:
    def __init__(self, by_address: bool) -> None:
        self.samples: list[Sample] = []
        self._by_address = by_address
        self._locations: list[Location] = []
        self._numbers: dict[object, bytes] = {}  # by a location's content
        self._by_labels: dict[Labels, dict[bytes, Sample]] = {}

    def add(self, samples: list[Sample]) -> None:
        encoder = StackEncoder(self._number_of)
        for run in label_runs(samples):
            by_stack = self._by_labels.setdefault(run[0].labels, {})
            for sample in run:
                stack = encoder.encoded(sample)
                if kept := by_stack.get(stack):
                    kept.values = _sum(kept.values, sample.values)
                    kept.taken += sample.taken
                else:
                    kept = Sample(PackedStack(stack, self._locations), sample.values, sample.labels)
                    kept.taken = sample.taken
                    by_stack[stack] = kept
                    self.samples.append(kept)

    def _number_of(self, location: Location) -> bytes:
        content = _content(location, self._by_address)
        if (number := self._numbers.get(content)) is None:
            number = self._numbers[content] = pack([len(self._locations)])
            self._locations.append(location)
        return number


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
    return tuple(one[column] + other[column] for column in range(len(one)))


def _content(location: Location, by_address: bool) -> object:
    mapping = location.mapping
    # A file is loaded at another address in each process.
    offset = location.address - (mapping.start - mapping.file_offset if mapping else 0)
    file = (mapping.build_id or mapping.path) if mapping else None
    frame = file, offset if by_address else None, location.function, location.line
    if not location.inlined:
        return frame
    return frame, *[(line.function, line.number) for line in location.inlined]
