"""Windows, the profiles that an agent makes every few seconds, and how a query selects them."""

from typing import NamedTuple, Protocol

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.report.labels import LabelWeights, Matcher


class WindowKind(NamedTuple):
    """How the windows of one mode are stored and named outside ebpfprof."""

    title: str  # in reports
    sample_types: tuple[ValueType, ...]  # the last is the weight
    series_name: str  # in Pyroscope and Parca, as Pyroscope's own clients have it
    pprof_route: str  # below /debug/pprof/

    def empty_profile(self) -> Profile:
        types = self.sample_types
        return Profile(types, len(types) - 1, types[-1], 0, 0, 0, [], [])


# By mode. The key is also a folder of the store, and a value in ClickHouse.
KINDS = {
    "cpu": WindowKind(
        "CPU",
        (ValueType("samples", "count"), ValueType("cpu", "nanoseconds")),
        "process_cpu",
        "profile",
    ),
    "offcpu": WindowKind("off-CPU", (ValueType("off_cpu", "nanoseconds"),), "off_cpu", "offcpu"),
}


class ProfileWindow(NamedTuple):
    """A profile whose default sample type is its weight, in nanoseconds.

    All labels are strings, with names of the form [A-Za-z_][A-Za-z0-9_]*. Every sample has a
    `service` label, and no label that the window has too.
    """

    id: str  # 32 hexadecimal digits, unique across hosts
    kind: str
    labels: dict[str, str]  # of all its samples: `host`, and the static ones
    profile: Profile


class WindowSelection(NamedTuple):
    """Selects every window that overlaps the range. Windows are never split."""

    kind: str
    since_ns: int
    until_ns: int  # not included
    matchers: tuple[Matcher, ...] = ()


class Coverage(NamedTuple):
    """The time that a selection's windows cover, including those without matching samples."""

    start_ns: int = 0
    end_ns: int = 0
    covered_ns: int = 0  # without the gaps
    losses: Losses = Losses()


class WindowSource(Protocol):
    """The local store, or ClickHouse. Its methods raise ProfilerError."""

    def merged(self, selection: WindowSelection) -> Profile:
        """Sums the selected samples by stack, without their labels."""

    def coverage(self, selection: WindowSelection) -> Coverage: ...

    def label_weights(self, selection: WindowSelection) -> LabelWeights:
        """Sums the selected samples by label, in nanoseconds."""

    def close(self) -> None: ...
