"""Each view, as lines of text."""

from collections.abc import Iterator
from itertools import chain

from ebpfprof.cli.report.question import ReportOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.model import Profile
from ebpfprof.report import source, tables
from ebpfprof.report.amounts import WeightFormat
from ebpfprof.report.dataset import Dataset, check_label, likeliest
from ebpfprof.report.filters import searcher
from ebpfprof.report.stacks import lines_of
from ebpfprof.report.tables import call_tree
from ebpfprof.report.unique_names import plain
from ebpfprof.report.weights import FunctionWeights, callers_and_callees

_MOST_FUNCTIONS = 5  # of those that a pattern matches


def of_subject(question: ReportOptions, subject: Dataset) -> Iterator[str]:
    if not question.is_about_labels:
        yield from of_stacks(question, subject.kept, subject.gauge())
        return
    if question.topic:
        check_label(question.topic, subject.labels)
    elif not subject.labels:
        yield "The samples have no labels."
    for name in [question.topic] if question.topic else sorted(subject.labels):
        yield ""
        yield from tables.ranking(subject.weights_by(name), subject.gauge(), name, question.limit)


def of_stacks(question: ReportOptions, profile: Profile, gauge: WeightFormat) -> Iterator[str]:
    by_total, limit = question.by_total, question.limit
    if question.topic:
        yield from _of_functions(question, profile, gauge)
        return
    yield ""
    if question.view == "tree":
        shape = (question.min_share, question.max_depth, question.is_inverted)
        yield from call_tree(profile, gauge, *shape)
    elif question.view == "lines":
        yield from source.hottest_lines(profile, gauge, by_total, limit)
    else:
        yield from tables.hottest(FunctionWeights(profile), gauge, by_total, limit)


def _of_functions(question: ReportOptions, profile: Profile, gauge: WeightFormat) -> Iterator[str]:
    names = _meant_by(question.topic, FunctionWeights(profile))
    for name in names[:_MOST_FUNCTIONS]:
        yield ""
        if question.view == "source":
            yield from source.annotated(profile, name, gauge, question.source_dirs)
        else:
            yield from tables.calls(name, callers_and_callees(profile, name), gauge, question.limit)
    if others := names[_MOST_FUNCTIONS:]:
        yield ""
        yield f"These match too: {likeliest(others, '')}."


def _meant_by(text: str, weights: FunctionWeights) -> list[str]:
    if text in weights.files:
        return [text]
    lines = chain.from_iterable(map(lines_of, weights.keys_at))
    namesakes = {at.function.name for at in lines if plain(at.function).name == text}
    if matches := namesakes or set(filter(searcher(text), weights.files)):
        return tables.heaviest_first(weights.totals(matches))
    hottest = tables.heaviest_first({name: weights.own[name] for name in weights.files})
    raise ProfilerError(
        f"no function matches {text}; there are {likeliest(hottest, text) or 'none'}"
    )
