"""Adds up consecutive cuts: into a window, or into the answer to a pull."""

from collections.abc import Callable
from operator import add

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Labels, Location, Mapping, Profile, Sample


def relabelled(profile: Profile, relabel: Callable[[Labels], Labels | None]) -> Profile:
    known = {labels: relabel(labels) for labels in {sample.labels for sample in profile.samples}}
    samples = [
        Sample(sample.stack, sample.values, labels)
        for sample in profile.samples
        if (labels := known[sample.labels]) is not None
    ]
    return profile._replace(samples=samples)


class Gathering:
    def __init__(self) -> None:
        self._whole: Profile | None = None
        self._mappings: dict[Mapping, None] = {}
        self._samples: dict[tuple[tuple[Location, ...], Labels], Sample] = {}

    def add(self, cut: Profile) -> None:
        whole = self._whole or cut._replace(duration_ns=0, samples=[], losses=Losses())
        self._whole = whole._replace(
            duration_ns=whole.duration_ns + cut.duration_ns, losses=whole.losses.plus(cut.losses)
        )
        self._mappings |= dict.fromkeys(cut.mappings)
        for sample in cut.samples:
            key = (tuple(sample.stack), sample.labels)
            if known := self._samples.get(key):
                sample = Sample(known.stack, tuple(map(add, known.values, sample.values)), key[1])  # noqa: PLW2901
            self._samples[key] = sample

    def profile(self) -> Profile:
        """Once there has been a cut. The files of processes that were dropped are left out."""
        assert self._whole is not None
        samples = list(self._samples.values())
        used = {location.mapping for location in set().union(*(key[0] for key in self._samples))}
        mappings = [mapping for mapping in self._mappings if mapping in used]
        return self._whole._replace(mappings=mappings, samples=samples)
