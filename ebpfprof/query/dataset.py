"""What a source has for one selection, fetched when it is first needed."""

from collections.abc import Callable
from functools import cached_property, partial

from ebpfprof.cli.query.arguments import Request
from ebpfprof.cli.report.question import ReportOptions
from ebpfprof.cli.terminal import log
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import SPAN, with_extent
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile, ValueType
from ebpfprof.query import dataset
from ebpfprof.query.times import exact_range_text, range_text
from ebpfprof.report.dataset import Dataset, LabelWeights, why_no_labels_fit
from ebpfprof.report.filters import filtered
from ebpfprof.report.weights import total_weight
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import SAMPLE_TYPES, Coverage, Matcher, WindowSelection, WindowSource

MAX_LABEL_VALUES = 200  # that are read one by one

Namer = Callable[[Profile], Profile]


class QueryDataset(Dataset):
    """A source gives stacks without labels, or time by label without stacks, which is cheaper."""

    def __init__(
        self, question: ReportOptions, source: WindowSource, selection: WindowSelection, name: Namer
    ) -> None:
        super().__init__(question)
        self._source = source
        self._selection = selection
        self._name = name
        self._is_sifted = bool(question.filter_text() or question.sample_type)
        self._needs_stacks = self._is_sifted or not question.is_about_labels

    @cached_property
    def fetched(self) -> Profile:
        return with_extent(self._name(self._source.merged(self._selection)), SPAN)

    @cached_property
    def _coverage(self) -> Coverage:
        """Once the weight is known."""
        return self._source.coverage(self._selection)

    @cached_property
    def labels(self) -> LabelWeights:
        return self._source.label_weights(self._selection)

    @cached_property
    def weight(self) -> int:
        if self._needs_stacks:
            return total_weight(filtered(self.fetched, sample_type=self.question.sample_type))
        return sum(self.labels.get("service", {}).values())  # every sample has one

    @cached_property
    def kept_weight(self) -> int:
        return total_weight(self.kept) if self._is_sifted else self.weight

    @cached_property
    def kept_labels(self) -> LabelWeights:
        if not self._is_sifted:
            return self.labels
        wanted = {k: v for k, v in self.labels.items() if self.question.topic in ("", k)}
        if (count := sum(map(len, wanted.values()))) > MAX_LABEL_VALUES:
            raise ProfilerError(
                f"to filter {count:,} label values is past the limit of {MAX_LABEL_VALUES}: "
                "give --by one label, and narrow the query with --label"
            )
        return {
            name: {value: self._kept_weight_of(Matcher(name, value)) for value in values}
            for name, values in wanted.items()
        }

    @property
    def sample_types(self) -> list[str]:
        return [each.name for each in SAMPLE_TYPES[self._selection.kind]]

    @property
    def sample_type(self) -> ValueType:
        return super().sample_type if self._needs_stacks else SAMPLE_TYPES[self._selection.kind][-1]

    @property
    def duration_ns(self) -> int:
        return self._coverage.covered_ns

    @property
    def extent(self) -> str:
        return SPAN

    @property
    def losses(self) -> Losses:
        return self._coverage.losses

    def notes(self) -> list[str]:
        return self.losses.sentences()

    def headline(self) -> str:
        kind = dataset.KIND_NAMES[self._selection.kind]
        measure = f"of {kind} time" if self.sample_type.unit == "nanoseconds" else f"{kind} samples"
        recorded, covered = self.recorded_text(), exact_range_text(*self._coverage[:2])
        where = dataset.selection_text(self._selection, covered)
        return f"{self.gauge().amount(self.weight)} {measure}{recorded} {where}"

    def _kept_weight_of(self, matcher: Matcher) -> int:
        selection = self._selection._replace(matchers=(*self._selection.matchers, matcher))
        profile = self.renamed(self._name(self._source.merged(selection)))
        return total_weight(self.narrowed(filtered(profile, sample_type=self.question.sample_type)))


def subjects(request: Request, source: WindowSource) -> tuple[QueryDataset, QueryDataset | None]:
    """The selection, and its base."""
    name = _namer(request.debug_dirs)

    def find(selection: WindowSelection, whose: str) -> QueryDataset:
        found = QueryDataset(request.question, source, selection, name)
        if not found.weight:
            raise ProfilerError(whose + dataset.explain(source, selection))
        return found

    return find(request.selection, ""), request.base and find(request.base, "the base has ")


def _namer(debug_dirs: list[str]) -> Namer:
    """Without lines: a store keeps just one address of a function that has none."""
    if not debug_dirs:
        return lambda profile: profile
    from ebpfprof.binary.debug_files import default_search  # noqa: PLC0415
    from ebpfprof.report.symbolize import symbolize_profile  # noqa: PLC0415

    return partial(symbolize_profile, search=default_search(debug_dirs, log), with_lines=False)


# MERGED: Why a selection is empty, and what to ask for instead.


KIND_NAMES = {"cpu": "CPU", "offcpu": "off-CPU"}


def explain(source: WindowSource, selection: WindowSelection) -> str:
    everything = source.label_weights(selection._replace(matchers=()))
    if everything and selection.matchers:
        advice = why_no_labels_fit(selection.matchers, everything)
    elif source.coverage(selection._replace(matchers=())).covered_ns:
        advice = "the target was idle then, or no sample was kept"
    elif isinstance(source, StoreSource):
        advice = _about_store(source, selection)
    else:
        advice = "widen the range with --since, and check that the agents push there"
    asked = selection_text(selection, range_text(selection.since_ns, selection.until_ns))
    return f"no {KIND_NAMES[selection.kind]} samples {asked}: {advice}"


def selection_text(selection: WindowSelection, text: str) -> str:
    """`text` tells the range."""
    matchers = " and ".join(map(str, selection.matchers))
    return f"{text} with {matchers}" if matchers else text


def _about_store(source: StoreSource, selection: WindowSelection) -> str:
    if held := source.held_range(selection.kind):
        has_overlap = selection.since_ns < held[1] and held[0] < selection.until_ns
        cause = "no agent was recording then; " if has_overlap else ""
        return f"{cause}the store holds windows {range_text(*held)}; choose --since and --until"
    for kind, name in KIND_NAMES.items():
        if source.held_range(kind):
            return f"the store holds {name} windows only; give --mode {kind}"
    return "the store is empty; an agent adds to it at the end of each --interval"
