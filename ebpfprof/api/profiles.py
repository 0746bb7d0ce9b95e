"""Loading, reading and saving profiles."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import chain
from typing import Literal

from ebpfprof.api.values import Frame, Hotspot, Stack, frames_of
from ebpfprof.errors import ProfilerError
from ebpfprof.output import write_whole
from ebpfprof.profile import merge as merging
from ebpfprof.profile import model
from ebpfprof.profile.conventions import notes_of
from ebpfprof.profile.readers import load as loading
from ebpfprof.profile.stacks import lines_of
from ebpfprof.report.filters import filtered
from ebpfprof.report.symbolize import ProfileSymbolizer
from ebpfprof.report.tables import heaviest_first
from ebpfprof.report.unique_names import encode_file_as_shown, with_plain_names, with_unique_names
from ebpfprof.report.weights import FunctionWeights, total_weight


class Profile:
    """An immutable set of weighted stacks, from `load`, `merge` or `record`."""

    def __init__(self, data: model.Profile) -> None:
        self._data = data

    @cached_property
    def _uniquely_named(self) -> model.Profile:
        return with_unique_names(self._data)

    def __repr__(self) -> str:
        return f"<Profile of {self.sample_type}: {self.total:,} {self.unit}>"

    @property
    def sample_types(self) -> tuple[str, ...]:
        """The names of all its sample types, such as `("samples", "cpu")`."""
        return tuple(each.name for each in self._data.sample_types)

    @property
    def sample_type(self) -> str:
        """The sample type of all weights. `filter` chooses another."""
        return self.sample_types[self._data.default_type]

    @property
    def unit(self) -> str:
        """The unit of the weights, such as `nanoseconds` or `bytes`."""
        return self._data.sample_types[self._data.default_type].unit

    @property
    def total(self) -> int:
        """The weight of all stacks."""
        return total_weight(self._data)

    @property
    def duration(self) -> float:
        """The seconds that were recorded, without pauses; 0 if the file has no duration."""
        return self._data.duration_ns / 1e9

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the figures: what was lost, and how a difference was scaled."""
        return tuple(notes_of(self._data))

    def filter(
        self,
        *,
        focus: str | re.Pattern[str] | None = None,
        ignore: str | re.Pattern[str] | None = None,
        labels: Mapping[str, str | int] | None = None,
        sample_type: str | None = None,
    ) -> "Profile":
        """The stacks with a frame that matches `focus`, none that matches `ignore`, and `labels`.

        A pattern is a regular expression, searched for in each frame's function, file and binary.
        """
        shown = filtered(
            self._uniquely_named,
            focus=focus,
            ignore=ignore,
            labels=labels or {},
            sample_type=sample_type,
        )
        part = Profile(with_plain_names(shown))
        part._uniquely_named = shown  # keeps the unique names of the unfiltered profile
        return part

    def top(
        self, limit: int | None = 10, *, by: Literal["self", "total"] = "self"
    ) -> list[Hotspot]:
        """The heaviest functions, in the order of `ebpfprof report`; all with `limit=None`."""
        if by not in ("self", "total"):
            raise ProfilerError(f"cannot rank by {by!r}: choose self or total")
        if limit is not None and limit < 0:
            raise ProfilerError(f"invalid limit {limit}: expected 0 or more, or None for all")
        weights = FunctionWeights(self._uniquely_named)
        own, totals = weights.own, weights.totals()
        order = own if by == "self" else totals
        names = heaviest_first({name: order[name] for name in totals if totals[name] or own[name]})
        return [
            Hotspot(function=name, self_weight=own[name], total_weight=totals[name])
            for name in names[:limit]
        ]

    def stacks(self) -> Iterator[Stack]:
        """Yields each stack that has weight, in no order, once for each set of labels."""
        frames_at = cache(_frames_at)
        for sample in self._data.samples:
            if weight := sample.values[self._data.default_type]:
                frames = tuple(chain.from_iterable(map(frames_at, sample.stack)))
                yield Stack(frames=frames, weight=weight, labels=dict(sample.labels))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file atomically. Its ending selects the format, as with `-o`."""
        path = os.fspath(path)
        write_whole(path, encode_file_as_shown(self._uniquely_named, path))


def load(path: str | os.PathLike[str]) -> Profile:
    """Reads any file that `ebpfprof report` reads, and symbolizes bare addresses as it does."""
    return Profile(loading.load(os.fspath(path), ProfileSymbolizer().symbolize))


def merge(profiles: Iterable[Profile]) -> Profile:
    """Returns their sum, which has the sample types that they share."""
    if not (parts := [profile._data for profile in profiles]):
        raise ProfilerError("there is nothing to merge: give at least one profile")
    return Profile(merging.merge(merging.with_shared_types(parts)))


def _frames_at(location: model.Location) -> tuple[Frame, ...]:
    binary = location.mapping.path if location.mapping else ""
    return frames_of(lines_of(location), binary, location.address)
