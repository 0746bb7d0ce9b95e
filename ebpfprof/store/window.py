"""What an agent makes every few seconds."""

from typing import NamedTuple, Protocol

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.report.labels import Matcher as Matcher

SAMPLE_TYPES = {  # of each kind of window
    "cpu": (ValueType("samples", "count"), ValueType("cpu", "nanoseconds")),
    "offcpu": (ValueType("off_cpu", "nanoseconds"),),
}
KINDS = tuple(SAMPLE_TYPES)


class ProfileWindow(NamedTuple):
    """Its profile's default sample type is its weight, in nanoseconds.

    All labels are strings, with names of the form [A-Za-z_][A-Za-z0-9_]*. Every sample has one
    called `service`, and none that the window has too.
    """

    id: str  # 32 hexadecimal digits that no other window has, on any host
    kind: str
    labels: dict[str, str]  # of all its samples: `host`, and the static ones
    profile: Profile


# MERGED: What a query asks, of the local store or of ClickHouse.


class WindowSelection(NamedTuple):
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


class WindowSource(Protocol):
    """Its failures are ProfilerErrors."""

    def merged(self, selection: WindowSelection) -> Profile:
        """With the sample types that the kind's windows have. Samples keep no labels."""

    def coverage(self, selection: WindowSelection) -> Coverage: ...

    def label_weights(self, selection: WindowSelection) -> dict[str, dict[str, int]]:
        """Nanoseconds, by each label's name and value."""

    def close(self) -> None: ...


Selection = WindowSelection  # FORWARD  # noqa  # fmt: skip
