"""Why a selection is empty, and what to ask for instead."""

from difflib import get_close_matches

from ebpfprof.cli.query.found import KIND_NAMES, selection_text
from ebpfprof.cli.query.times import range_text
from ebpfprof.fleet.source import Selection, Source
from ebpfprof.fleet.store.reader import StoreSource

_MOST_NAMED = 8


def explain(source: Source, selection: Selection) -> str:
    everything = source.label_weights(selection._replace(matchers=()))
    if everything and selection.matchers:
        advice = _about_labels(selection, everything)
    elif isinstance(source, StoreSource):
        advice = _about_store(source, selection)
    else:
        advice = "widen the range with --since, and check that the agents push there"
    return f"no {KIND_NAMES[selection.kind]} samples {selection_text(selection)}: {advice}"


def no_such_label(name: str, labels: dict[str, dict[str, int]]) -> str:
    return f"no sample has a label {name}; there are {_some(sorted(labels), name)}"


def _about_labels(selection: Selection, labels: dict[str, dict[str, int]]) -> str:
    for name, value, is_negated in selection.matchers:
        if name not in labels and bool(value) != is_negated:
            return no_such_label(name, labels)
        if value and not is_negated and value not in (weights := labels[name]):
            heaviest = sorted(weights, key=lambda each: -weights[each])
            return f"in that range, {name} is one of {_some(heaviest, value)}"
    return "the range has samples, but none that fits every label; --labels lists them"


def _about_store(source: StoreSource, selection: Selection) -> str:
    if held := source.held_range(selection.kind):
        has_overlap = selection.since_ns < held[1] and held[0] < selection.until_ns
        cause = "the target was idle then, or no sample was kept; " if has_overlap else ""
        return f"{cause}the store holds windows {range_text(*held)}; choose --since and --until"
    for kind, name in KIND_NAMES.items():
        if source.held_range(kind):
            return f"the store holds {name} windows only; give --mode {kind}"
    return "the store is empty; an agent adds to it at the end of each --interval"


def _some(names: list[str], wanted: str) -> str:
    """The likeliest first."""
    ordered = list(dict.fromkeys([*get_close_matches(wanted, names), *names]))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(ordered[:_MOST_NAMED]) + more
