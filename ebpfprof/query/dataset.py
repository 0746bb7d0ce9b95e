"""A selection of windows as the dataset of a report."""

from collections.abc import Callable
from functools import cached_property

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import SPAN, with_extent
from ebpfprof.profile.merge import merge
from ebpfprof.profile.model import Profile
from ebpfprof.profile.stacks import with_values
from ebpfprof.query.times import range_text
from ebpfprof.report.dataset import Dataset, SharedNames
from ebpfprof.report.filters import filtered
from ebpfprof.report.labels import LabelWeights, Matcher, explain_no_match, label_weights
from ebpfprof.report.options import ReportOptions
from ebpfprof.report.symbolize import ProfileSymbolizer
from ebpfprof.report.weights import total_weight
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import KINDS, Coverage, WindowSelection, WindowSource

_MAX_FILTERED_LABEL_VALUES = 200  # each takes a query of its own on a server


def query_datasets(
    options: ReportOptions,
    source: WindowSource,
    selection: WindowSelection,
    base: WindowSelection | None,
    debug_dirs: list[str],
    log: Callable[[str], None],
) -> tuple[Dataset, Dataset | None]:
    """Returns the datasets of the selection and of its base. Neither may be empty."""
    names, symbolize = SharedNames(), _symbolizer(debug_dirs, log)

    def query(selection: WindowSelection, prefix: str) -> Dataset:
        dataset = QueryDataset(options, names, source, selection, symbolize)
        if not dataset.weight:
            raise ProfilerError(prefix + _explain_empty(source, selection))
        return dataset

    return query(selection, ""), query(base, "the base has ") if base else None


class QueryDataset(Dataset):
    """Fetches only what the view needs.

    A source gives either stacks without labels, or weights by label, which is cheaper. Only a
    store can give both at once.
    """

    def __init__(
        self,
        options: ReportOptions,
        names: SharedNames,
        source: WindowSource,
        selection: WindowSelection,
        symbolize: Callable[[Profile], Profile],
    ) -> None:
        super().__init__(options, names)
        self._source = source
        self._selection = selection
        self._kind = KINDS[selection.kind]
        self._symbolize = symbolize
        self._is_filtered = bool(options.filter_text() or options.sample_type)
        self._needs_stacks = self._is_filtered or not options.is_label_view
        self._needs_both = self._is_filtered and options.is_label_view
        self._has_both = self._needs_both and isinstance(source, StoreSource)

    @cached_property
    def loaded(self) -> Profile:
        if self._needs_both and isinstance(self._source, StoreSource):
            profile = self._source.merged(self._selection, with_labels=True)
        else:
            profile = self._source.merged(self._selection)
        return with_extent(self._symbolize(profile), SPAN)

    @property
    def saved(self) -> Profile:
        """Has no labels, whatever the view."""
        if not self._has_both:
            return self.kept
        samples = [with_values(sample, sample.values, ()) for sample in self.kept.samples]
        return merge([self.kept._replace(samples=samples)])

    @cached_property
    def labels(self) -> LabelWeights:
        if self._has_both:
            return label_weights(self.loaded)
        return self._source.label_weights(self._selection)

    @cached_property
    def weight(self) -> int:
        if self._needs_stacks:
            return total_weight(filtered(self.loaded, sample_type=self.options.sample_type))
        return sum(self.labels.get("service", {}).values())  # every sample has a service

    @cached_property
    def kept_weight(self) -> int:
        return total_weight(self.kept) if self._is_filtered else self.weight

    @cached_property
    def kept_labels(self) -> LabelWeights:
        if not self._is_filtered:
            return self.labels
        if self._has_both:
            return label_weights(self.kept)
        wanted = {k: v for k, v in self.labels.items() if self.options.view_argument in ("", k)}
        if (count := sum(map(len, wanted.values()))) > _MAX_FILTERED_LABEL_VALUES:
            raise ProfilerError(
                f"cannot filter {count:,} label values, the limit is {_MAX_FILTERED_LABEL_VALUES}: "
                "give --by one label, and narrow the query with --label"
            )
        return {
            name: {value: self._kept_weight_of(Matcher(name, value)) for value in values}
            for name, values in wanted.items()
        }

    @cached_property
    def header(self) -> Profile:
        profile = self.profile if self._needs_stacks else self._kind.empty_profile()
        _, _, covered_ns, losses = self._coverage
        return profile._replace(duration_ns=covered_ns, comments=(SPAN,), losses=losses)

    def headline(self) -> str:
        kind = self._kind.title
        measure = f"of {kind} time" if self.sample_type.unit == "nanoseconds" else f"{kind} samples"
        covered = range_text(self._coverage.start_ns, self._coverage.end_ns, is_exact=True)
        amount, labels = self.weight_format().amount(self.weight), _labels_text(self._selection)
        return f"{amount} {measure}{self.recorded_text()} {covered}{labels}"

    @cached_property
    def _coverage(self) -> Coverage:
        """Read after `weight`, so that both describe the same windows."""
        return self._source.coverage(self._selection)

    def _kept_weight_of(self, matcher: Matcher) -> int:
        selection = self._selection._replace(matchers=(*self._selection.matchers, matcher))
        profile = self._symbolize(self._source.merged(selection))
        return total_weight(self._focused(self._prepared(profile)))


def _symbolizer(debug_dirs: list[str], log: Callable[[str], None]) -> Callable[[Profile], Profile]:
    """Adds no lines: a store keeps only one address of each function that has none."""
    if not debug_dirs:
        return lambda profile: profile
    return ProfileSymbolizer(debug_dirs, log, with_lines=False).symbolize


def _explain_empty(source: WindowSource, selection: WindowSelection) -> str:
    unlabelled = selection._replace(matchers=())
    labels = source.label_weights(unlabelled)
    if labels and selection.matchers:
        advice = explain_no_match(selection.matchers, labels)
    elif source.coverage(unlabelled).covered_ns:
        advice = "the target was idle then, or no sample was kept"
    elif isinstance(source, StoreSource):
        advice = _describe_store(source, selection)
    else:
        advice = "widen the range with --since, and check that the agents push there"
    asked = range_text(selection.since_ns, selection.until_ns) + _labels_text(selection)
    return f"no {KINDS[selection.kind].title} samples {asked}: {advice}"


def _describe_store(source: StoreSource, selection: WindowSelection) -> str:
    if stored := source.stored_range(selection.kind):
        has_overlap = selection.since_ns < stored[1] and stored[0] < selection.until_ns
        cause = "no agent was recording then; " if has_overlap else ""
        return f"{cause}the store holds windows {range_text(*stored)}; choose --since and --until"
    for name, kind in KINDS.items():
        if source.stored_range(name):
            return f"the store holds {kind.title} windows only; give --mode {name}"
    return "the store is empty; an agent adds to it at the end of each --interval"


def _labels_text(selection: WindowSelection) -> str:
    return f" with {' and '.join(map(str, selection.matchers))}" if selection.matchers else ""
