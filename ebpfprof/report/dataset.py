"""The samples that a question is put to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache, cached_property, partial

from ebpfprof.binary.debug_files import default_search
from ebpfprof.cli.report.arguments import Request
from ebpfprof.cli.report.question import ReportOptions
from ebpfprof.cli.terminal import log
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import extent_of, is_difference, notes_of
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.merge import merge, with_shared_types
from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.profile.readers.load import load, title_of
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import WeightFormat, time_text
from ebpfprof.report.diff import whole_weight
from ebpfprof.report.filters import filtered
from ebpfprof.report.labels import Matcher, label_weights
from ebpfprof.report.stacks import without_inlined
from ebpfprof.report.symbolize import symbolize_profile
from ebpfprof.report.unique_names import UniqueNames
from ebpfprof.report.weights import FunctionWeights, total_weight

LabelWeights = dict[str, dict[str, int]]

_NO_VALUE = "(none)"
_MOST_NAMED = 8
_RATES = {"cpu": "cores", "off_cpu": "threads waiting"}


class Dataset(ABC):
    """Labels choose it, and shares are of all of it. `--focus` and `--ignore` look inside."""

    def __init__(self, question: ReportOptions) -> None:
        self.question = question
        self.renamed: Callable[[Profile], Profile] = lambda profile: profile

    @property
    @abstractmethod
    def fetched(self) -> Profile: ...

    @abstractmethod
    def headline(self) -> str: ...

    @cached_property
    def profile(self) -> Profile:
        return filtered(self.renamed(self.fetched), sample_type=self.question.sample_type)

    @cached_property
    def kept(self) -> Profile:
        kept = self.narrowed(self.profile)
        return kept if self.question.with_inlined else without_inlined(kept)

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
    def sample_types(self) -> list[str]:
        return [each.name for each in self.profile.sample_types]

    @property
    def sample_type(self) -> ValueType:
        return self.profile.sample_types[self.profile.default_type]

    @property
    def duration_ns(self) -> int:
        return self.profile.duration_ns

    @property
    def extent(self) -> str:
        return extent_of(self.profile)

    @property
    def losses(self) -> Losses:
        return self.profile.losses

    def notes(self) -> list[str]:
        return notes_of(self.profile)

    def gauge(self) -> WeightFormat:
        return WeightFormat(self.sample_type.unit, self.weight, self.question.is_exact)

    def narrowed(self, profile: Profile) -> Profile:
        return filtered(profile, focus=self.question.focus, ignore=self.question.ignore)

    def weights_by(self, label: str) -> dict[str, int]:
        weights = self.kept_labels.get(label, {})
        rest = self.kept_weight - sum(weights.values())
        return weights | {_NO_VALUE: rest} if rest > 0 else weights

    def recorded_text(self) -> str:
        """To follow the amount in a headline."""
        if not (duration_ns := self.duration_ns):
            return ""
        name, unit = self.sample_type
        text = f" in {time_text(duration_ns)} recorded,"
        if name not in _RATES or not (rate := self.weight * nanoseconds_in(unit) / duration_ns):
            return text
        return f"{text} or {f'{rate:,.2f}' if rate >= 0.1 else f'{rate:.2g}'} {_RATES[name]},"


def name_alike(*sides: Dataset) -> None:
    """Gives their functions unique names, the same on each side, once stacks are needed."""
    names = cache(lambda: UniqueNames.of(*[side.fetched for side in sides]))
    for number, side in enumerate(sides):
        side.renamed = partial(lambda n, profile: names().applied(profile, n), number)


def check_label(name: str, labels: LabelWeights) -> None:
    if name not in labels:
        raise ProfilerError(_no_such_label(name, labels))


def why_no_labels_fit(matchers: tuple[Matcher, ...], labels: LabelWeights) -> str:
    for name, value, is_negated in matchers:
        if name not in labels and bool(value) != is_negated:
            return _no_such_label(name, labels)
        if value and not is_negated and value not in (weights := labels[name]):
            heaviest = sorted(weights, key=lambda each: -weights[each])
            return f"{name} is one of {likeliest(heaviest, value)}"
    return "there are samples, but none that fits every label; --labels lists them"


def likeliest(names: list[str], wanted: str) -> str:
    ordered = list(dict.fromkeys([*get_close_matches(wanted, names), *names]))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(ordered[:_MOST_NAMED]) + more


def _no_such_label(name: str, labels: LabelWeights) -> str:
    return f"no sample has a label {name}; there are {likeliest(sorted(labels), name) or 'none'}"


# MERGED: Profiles in files, as the subjects of a question.


class FileDataset(Dataset):
    def __init__(self, request: Request, paths: list[str], profiles: list[Profile]) -> None:
        super().__init__(request.question)
        self._title = title_of(paths[0]) if len(paths) == 1 else f"{len(paths):,} files"
        whole = profiles[0] if len(profiles) == 1 else merge(profiles)
        if not whole.samples:
            said = f"there are no samples in {self._title}: record for longer"
            lost = " ".join(whole.losses.sentences())
            raise ProfilerError(f"{said}. {lost}" if lost else said)
        self._chosen = filtered(whole, labels=request.matchers)
        if request.matchers:
            self._title += f" with {' and '.join(map(str, request.matchers))}"
        if not self._chosen.samples:
            advice = why_no_labels_fit(tuple(request.matchers), label_weights(whole))
            raise ProfilerError(f"no samples in {self._title}: {advice}")

    @property
    def fetched(self) -> Profile:
        return self._chosen

    def gauge(self) -> WeightFormat:
        return super().gauge()._replace(is_change=self._is_difference)

    @cached_property
    def _is_difference(self) -> bool:
        return is_difference(self.profile)

    def headline(self) -> str:
        name, unit = self.sample_type
        amount = super().gauge().amount(self.weight)
        has_unit = nanoseconds_in(unit) or unit == "bytes"
        if self.question.is_exact and has_unit:
            amount += f" {unit}"
        amount += f" of {name}" if has_unit else f" {name}"
        if self._is_difference:
            return f"Changes against a base of {amount}, from {self._title}"
        return f"{amount}{self.recorded_text()} from {self._title}"


def subjects(request: Request) -> tuple[FileDataset, FileDataset | None]:
    """The profile, and its base."""
    search = default_search(request.debug_dirs, log)
    paths, count = [*request.paths, *request.base_paths], len(request.paths)
    profiles: list[Profile] = []
    for path in paths:
        profiles.append(load(path, partial(symbolize_profile, search=search)))
        try:
            with_shared_types([each._replace(samples=[]) for each in (profiles[0], profiles[-1])])
        except ProfilerError as error:
            raise ProfilerError(f"{title_of(paths[0])} and {title_of(path)}: {error}") from None
        if request.base_paths and is_difference(profiles[-1]):
            raise ProfilerError(f"{title_of(path)} is a difference already: give it no --diff")
    profiles = with_shared_types(profiles)
    now = FileDataset(request, request.paths, profiles[:count])
    return now, FileDataset(request, request.base_paths, profiles[count:]) if paths[
        count:
    ] else None
