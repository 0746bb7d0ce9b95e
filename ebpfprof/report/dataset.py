"""The samples that a report describes, from files or from a query."""

from abc import ABC, abstractmethod
from functools import cached_property

from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.profile.stacks import without_inlined
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import WeightFormat, time_text
from ebpfprof.report.diff import whole_weight
from ebpfprof.report.filters import filtered
from ebpfprof.report.labels import LabelWeights, label_weights
from ebpfprof.report.options import ReportOptions
from ebpfprof.report.unique_names import UniqueNames
from ebpfprof.report.weights import FunctionWeights, total_weight

_NO_VALUE = "(none)"
_RATES = {"cpu": "cores", "off_cpu": "threads waiting"}


class SharedNames:
    """Gives a function the same unique name in a dataset and in its base.

    The names are chosen on first use, since a view of labels may load no stacks at all.
    """

    def __init__(self) -> None:
        self.sides: list[Dataset] = []

    def applied(self, profile: Profile, side: "Dataset") -> Profile:
        return self._names.applied(profile, self.sides.index(side))

    @cached_property
    def _names(self) -> UniqueNames:
        return UniqueNames.of(*[side.loaded for side in self.sides])


class Dataset(ABC):
    """The samples that --label selects. Shares are relative to all of them.

    The `kept` properties describe what is left after --focus and --ignore.
    """

    def __init__(self, options: ReportOptions, names: SharedNames) -> None:
        self.options = options
        self._names = names
        names.sides.append(self)

    @property
    @abstractmethod
    def loaded(self) -> Profile:
        """The profile with its original function names and default sample type."""

    @abstractmethod
    def headline(self) -> str: ...

    @cached_property
    def profile(self) -> Profile:
        return self._prepared(self.loaded)

    @cached_property
    def kept(self) -> Profile:
        kept = self._focused(self.profile)
        return kept if self.options.with_inlined else without_inlined(kept)

    @property
    def saved(self) -> Profile:
        """What -o writes."""
        return self.kept

    @cached_property
    def functions(self) -> FunctionWeights:
        return FunctionWeights(self.kept)

    @cached_property
    def weight(self) -> int:
        return whole_weight(self.profile)

    @cached_property
    def kept_weight(self) -> int:
        return total_weight(self.kept)

    @cached_property
    def labels(self) -> LabelWeights:
        return label_weights(self.profile)

    @cached_property
    def kept_labels(self) -> LabelWeights:
        return label_weights(self.kept)

    @property
    def header(self) -> Profile:
        """The sample types, duration, comments and losses. It may lack the samples."""
        return self.profile

    @property
    def sample_types(self) -> list[str]:
        return [each.name for each in self.header.sample_types]

    @property
    def sample_type(self) -> ValueType:
        return self.header.sample_types[self.header.default_type]

    def weight_format(self) -> WeightFormat:
        return WeightFormat(self.sample_type.unit, self.weight, self.options.is_exact)

    def weights_by(self, label: str) -> dict[str, int]:
        weights = self.kept_labels.get(label, {})
        rest = self.kept_weight - sum(weights.values())
        return weights | {_NO_VALUE: rest} if rest > 0 else weights

    def recorded_text(self) -> str:
        """The part of a headline that gives the duration and the rate."""
        if not (duration_ns := self.header.duration_ns):
            return ""
        name, unit = self.sample_type
        text = f" in {time_text(duration_ns)} recorded,"
        if name not in _RATES or not (rate := self.weight * nanoseconds_in(unit) / duration_ns):
            return text
        return f"{text} or {f'{rate:,.2f}' if rate >= 0.1 else f'{rate:.2g}'} {_RATES[name]},"

    def _prepared(self, profile: Profile) -> Profile:
        return filtered(self._names.applied(profile, self), sample_type=self.options.sample_type)

    def _focused(self, profile: Profile) -> Profile:
        return filtered(profile, focus=self.options.focus, ignore=self.options.ignore)
