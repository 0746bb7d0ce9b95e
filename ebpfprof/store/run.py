"""Sums segments that one dictionary has numbered, and decodes only the sums."""

from collections.abc import Iterable, Iterator
from functools import cache

from ebpfprof.profile.model import Labels, Profile
from ebpfprof.profile.readers import pprof_reader
from ebpfprof.profile.schema import ProfileMessage, SampleMessage
from ebpfprof.store import rows
from ebpfprof.store.batches import Batch, Times
from ebpfprof.store.source import Matcher


class Run:
    """Gives a `profile` if it sums by stack, and otherwise `label_sets`."""

    def __init__(self, matchers: tuple[Matcher, ...], by_stack: bool) -> None:
        self.times: Times | None = None
        self._matchers = matchers
        self._by_stack = by_stack
        self._definitions = b""
        self._tables = ProfileMessage()
        self._sums = rows.Sums()

    def continues_with(self, definitions: bytes) -> bool:
        return definitions.startswith(self._definitions)

    def add(self, definitions: bytes, batches: Iterable[Batch]) -> None:
        self._tables.MergeFromString(definitions[len(self._definitions) :])
        self._definitions = definitions
        is_wanted = cache(self._is_wanted) if self._matchers else None
        for batch in batches:
            if self._by_stack:
                self._sums.add_by_stack(batch.rows, is_wanted)
            else:
                self._sums.add_by_labels(batch.rows)
            self.times = batch.times.joined(self.times)

    def profile(self) -> Profile:
        assert self.times
        return pprof_reader.decode(self._definitions + self._sums.take())._replace(
            period=self.times.period,
            time_ns=self.times.first_start_ns,
            duration_ns=self.times.covered_ns,
            losses=self.times.losses,
        )

    def label_sets(self) -> Iterator[tuple[dict[str, str], int]]:
        """Each with its weight."""
        self._tables.ClearField("location")
        self._tables.ClearField("function")
        profile = pprof_reader.decode(self._tables.SerializeToString() + self._sums.take())
        for sample in profile.samples:
            if self._matches(sample.labels):
                labels = {name: str(value) for name, value in sample.labels}
                yield labels, sample.values[profile.default_type]

    def _is_wanted(self, encoded_labels: bytes) -> bool:
        strings, entries = self._tables.string_table, SampleMessage.FromString(encoded_labels).label
        return self._matches(tuple((strings[entry.key], strings[entry.str]) for entry in entries))

    def _matches(self, labels: Labels) -> bool:
        return all(matcher.holds_for(labels) for matcher in self._matchers)
