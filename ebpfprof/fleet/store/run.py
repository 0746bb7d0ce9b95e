"""Sums segments that one dictionary has numbered, and decodes only the sums."""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from ebpfprof.fleet.source import Matcher
from ebpfprof.fleet.store import rows
from ebpfprof.fleet.store.batches import Batch, Times
from ebpfprof.profile import pprof_reader
from ebpfprof.profile.model import Profile
from ebpfprof.profile.schema import ProfileMessage, SampleMessage


class Run:
    def __init__(self) -> None:
        self.times: Times | None = None
        self._definitions = b""
        self._sums = rows.Sums()

    def continues_with(self, definitions: bytes) -> bool:
        return definitions.startswith(self._definitions)

    def add(self, definitions: bytes, batches: Iterable[Batch]) -> None:
        self._definitions = definitions
        for batch in batches:
            self._sums.add(batch.rows)
            self.times = batch.times.joined(self.times)

    def profile(self, matchers: tuple[Matcher, ...]) -> Profile:
        assert self.times
        is_wanted = cache(lambda encoded: _matches(self._labels(encoded), matchers))
        profile = pprof_reader.decode(
            self._definitions + rows.join(self._sums.rows_by_stack(is_wanted))
        )
        return profile._replace(
            period=self.times.period,
            time_ns=self.times.first_start_ns,
            duration_ns=self.times.covered_ns,
        )

    def label_sets(self, matchers: tuple[Matcher, ...]) -> Iterator[tuple[dict[str, str], int]]:
        """Each with its weight."""
        tables = ProfileMessage.FromString(self._definitions)
        tables.ClearField("location")
        tables.ClearField("function")
        profile = pprof_reader.decode(
            tables.SerializeToString() + rows.join(self._sums.rows_by_labels())
        )
        for sample in profile.samples:
            labels = {name: str(value) for name, value in sample.labels}
            if _matches(labels, matchers):
                yield labels, sample.values[profile.default_type]

    def _labels(self, encoded: bytes) -> dict[str, str]:
        labels = SampleMessage.FromString(encoded).label
        return {self._strings[label.key]: self._strings[label.str] for label in labels}

    @cached_property
    def _strings(self) -> list[str]:
        return list(ProfileMessage.FromString(self._definitions).string_table)


def _matches(labels: dict[str, str], matchers: tuple[Matcher, ...]) -> bool:
    return all((labels.get(name, "") == value) != negated for name, value, negated in matchers)
