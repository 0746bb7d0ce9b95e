"""What a query asks, of the local store or of ClickHouse."""

from typing import NamedTuple, Protocol

from ebpfprof.profile.model import Profile
from ebpfprof.report.labels import Matcher as Matcher  # noqa: PLC0414 - part of this interface


class Selection(NamedTuple):
    """A window belongs to the range in which it starts, so adjoining ranges share none."""

    kind: str
    since_ns: int
    until_ns: int  # not included
    matchers: tuple[Matcher, ...] = ()


class Source(Protocol):
    """Its failures are ProfilerErrors."""

    def merged(self, selection: Selection) -> Profile:
        """With the sample types that the kind's windows have. Samples keep no labels."""

    def label_weights(self, selection: Selection) -> dict[str, dict[str, int]]:
        """Nanoseconds, by each label's name and value."""

    def close(self) -> None: ...
