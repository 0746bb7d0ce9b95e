"""The report on one dataset, in each of the views."""

from collections.abc import Iterator
from functools import cached_property

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import notes_of
from ebpfprof.profile.formats import format_of
from ebpfprof.profile.merge import with_types
from ebpfprof.profile.model import Profile
from ebpfprof.profile.stacks import functions_of
from ebpfprof.report import heap, source, tables
from ebpfprof.report.amounts import WeightFormat
from ebpfprof.report.dataset import Dataset
from ebpfprof.report.filters import searcher
from ebpfprof.report.labels import check_label, suggestions
from ebpfprof.report.unique_names import encode_file_as_shown, plain
from ebpfprof.report.weights import FunctionWeights, callers_and_callees

_MAX_FUNCTIONS = 5  # shown in full, if a pattern matches more


class Report:
    def __init__(self, dataset: Dataset) -> None:
        self._now = dataset
        self._options = dataset.options

    def lines(self) -> Iterator[str]:
        dataset, style = self._now, self._now.weight_format()
        yield f"{dataset.headline()}."
        yield from notes_of(dataset.header)
        if filters := self._options.filter_text():
            weight = dataset.kept_weight
            yield f"With {filters}: {style.amount(weight)}, or {style.share(weight)}."
        if "alloc_space" in dataset.sample_types:
            yield from heap.set_apart(dataset.kept)
        if not dataset.weight:
            yield f"--sample-type chooses among {', '.join(dataset.sample_types)}."
        if self._options.is_label_view:
            yield from self._label_view(style)
        else:
            yield from self._stack_view(dataset.kept, style)

    @cached_property
    def profile(self) -> Profile:
        """What -o writes."""
        return self._now.saved

    def encode(self, path: str) -> Iterator[bytes]:
        profile = self.profile
        if self._options.sample_type and format_of(path) == "folded":  # else it would count samples
            chosen = profile.sample_types[profile.default_type]
            profile = with_types(profile, [chosen], chosen)
        return encode_file_as_shown(profile, path)

    def check_threshold(self) -> None:
        """Applies --fail-above, which only a comparison has."""

    def _label_view(self, style: WeightFormat) -> Iterator[str]:
        dataset, label = self._now, self._options.view_argument
        if label:
            check_label(label, dataset.labels)
        elif not dataset.labels:
            yield "The samples have no labels."
        for name in [label] if label else sorted(dataset.labels):
            yield ""
            yield from tables.ranking(dataset.weights_by(name), style, name, self._options.limit)

    def _stack_view(self, profile: Profile, style: WeightFormat) -> Iterator[str]:
        options = self._options
        if options.view_argument:
            yield from self._function_view(profile, style)
            return
        yield ""
        if options.view == "tree":
            shape = (options.min_share, options.max_depth, options.is_inverted)
            yield from tables.call_tree(profile, style, *shape)
        elif options.view == "lines":
            yield from source.hottest_lines(profile, style, options.by_total, options.limit)
        else:
            weights = FunctionWeights(profile)
            yield from tables.hottest(weights, style, options.by_total, options.limit)

    def _function_view(self, profile: Profile, style: WeightFormat) -> Iterator[str]:
        options = self._options
        names = _matching_functions(options.view_argument, FunctionWeights(profile))
        for name in names[:_MAX_FUNCTIONS]:
            yield ""
            if options.view == "source":
                yield from source.annotated(profile, name, style, options.source_dirs)
            else:
                calls = callers_and_callees(profile, name)
                yield from tables.calls(name, calls, style, options.limit)
        if others := names[_MAX_FUNCTIONS:]:
            yield ""
            yield f"These match too: {suggestions(others, '')}."


def _matching_functions(text: str, weights: FunctionWeights) -> list[str]:
    """Tries `text` as a unique name, then as a name that functions share, then as a pattern."""
    if text in weights.files:
        return [text]
    by_mapping = functions_of(weights.locations).values()
    same_name = {each.name for group in by_mapping for each in group if plain(each).name == text}
    if matches := same_name or set(filter(searcher(text), weights.files)):
        return tables.heaviest_first(weights.totals(matches.__contains__))
    hottest = tables.heaviest_first({name: weights.own[name] for name in weights.files})
    raise ProfilerError(
        f"no function matches {text}; there are {suggestions(hottest, text) or 'none'}"
    )
