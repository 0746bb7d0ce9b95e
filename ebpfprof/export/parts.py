"""Cuts a window into the parts that a server takes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import TypeVar

from ebpfprof.profile import pprof
from ebpfprof.profile.model import Profile, Sample

# As Pyroscope's own clients name them. Parca's UI knows the first too.
PROFILE_NAMES = {"cpu": "process_cpu", "offcpu": "off_cpu"}

# Pyroscope's limits are the tightest. Its burst of 2 MiB is shared by all of a tenant's agents.
MOST_SAMPLES = 16_000
MOST_BYTES = 1 << 20

_Key = TypeVar("_Key", bound=Hashable)


def grouped(samples: list[Sample], key: Callable[[Sample], _Key]) -> dict[_Key, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return groups


def service_of(sample: Sample) -> str:
    return str(dict(sample.labels).get("service") or "unknown_service")


def within_limits(
    samples: list[Sample], encode: Callable[[list[Sample]], bytes], size: Callable[[bytes], int]
) -> Iterator[bytes]:
    """Halves what is too large. A lone sample goes as it is, for the server to judge."""
    if not samples:
        return
    if len(samples) <= MOST_SAMPLES:
        encoded = encode(samples)
        if size(encoded) <= MOST_BYTES or len(samples) == 1:
            yield encoded
            return
    middle = len(samples) // 2
    yield from within_limits(samples[:middle], encode, size)
    yield from within_limits(samples[middle:], encode, size)


def as_pprof(profile: Profile, samples: list[Sample]) -> bytes:
    """Gzipped, with only the mappings that these samples use."""
    locations = dict.fromkeys(chain.from_iterable(sample.stack for sample in samples))
    mappings = [location.mapping for location in locations if location.mapping]
    return b"".join(pprof.encode(profile._replace(samples=samples, mappings=mappings)))


def unzipped_size(gzipped: bytes) -> int:
    return int.from_bytes(gzipped[-4:], "little")
