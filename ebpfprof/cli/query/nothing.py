"""Why a selection is empty, and what to ask for instead."""

from ebpfprof.cli.query.times import range_text
from ebpfprof.cli.report.subject import why_no_labels_fit
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.source import Selection, Source

KIND_NAMES = {"cpu": "CPU", "offcpu": "off-CPU"}


def explain(source: Source, selection: Selection) -> str:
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


def selection_text(selection: Selection, text: str) -> str:
    """`text` tells the range."""
    matchers = " and ".join(map(str, selection.matchers))
    return f"{text} with {matchers}" if matchers else text


def _about_store(source: StoreSource, selection: Selection) -> str:
    if held := source.held_range(selection.kind):
        has_overlap = selection.since_ns < held[1] and held[0] < selection.until_ns
        cause = "no agent was recording then; " if has_overlap else ""
        return f"{cause}the store holds windows {range_text(*held)}; choose --since and --until"
    for kind, name in KIND_NAMES.items():
        if source.held_range(kind):
            return f"the store holds {name} windows only; give --mode {kind}"
    return "the store is empty; an agent adds to it at the end of each --interval"
