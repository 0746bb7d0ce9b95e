"""What a query asks, of the local store or of ClickHouse."""

from typing import NamedTuple, Protocol

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile
from ebpfprof.report.labels import Matcher as Matcher  # noqa: PLC0414 - part of this interface


class Selection(NamedTuple):
    """It takes each window that overlaps the range, whole."""

    kind: str
    since_ns: int
    until_ns: int  # not included
    matchers: tuple[Matcher, ...] = ()


class Coverage(NamedTuple):
    """Of a selection's windows, with those in which it has no samples."""

    start_ns: int = 0
    end_ns: int = 0
    covered_ns: int = 0  # without the gaps
    losses: Losses = Losses()


class Source(Protocol):
    """Its failures are ProfilerErrors."""

    def merged(self, selection: Selection) -> Profile:
        """With the sample types that the kind's windows have. Samples keep no labels."""

    def coverage(self, selection: Selection) -> Coverage: ...

    def label_weights(self, selection: Selection) -> dict[str, dict[str, int]]:
        """Nanoseconds, by each label's name and value."""

    def close(self) -> None: ...
