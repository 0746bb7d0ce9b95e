"""What a source has for one selection, fetched when it is first needed."""

from functools import cached_property

from ebpfprof.cli.query.times import range_text
from ebpfprof.fleet.source import Matcher, Selection, Source
from ebpfprof.profile.model import Profile
from ebpfprof.report.functions import total_weight
from ebpfprof.report.tables import time_text

KIND_NAMES = {"cpu": "CPU", "offcpu": "off-CPU"}
_NO_VALUE = "(none)"


class Found:
    def __init__(self, source: Source, selection: Selection, needs_stacks: bool) -> None:
        self.selection = selection
        self._source = source
        self._needs_stacks = needs_stacks

    @cached_property
    def profile(self) -> Profile:
        return self._source.merged(self.selection)

    @cached_property
    def labels(self) -> dict[str, dict[str, int]]:
        return self._source.label_weights(self.selection)

    @cached_property
    def weight(self) -> int:
        if self._needs_stacks:
            return total_weight(self.profile)
        return sum(self.labels.get("service", {}).values())  # every sample has one

    def weights_by(self, label: str) -> dict[str, int]:
        weights = self.labels.get(label, {})
        rest = self.weight - sum(weights.values())
        return weights | {_NO_VALUE: rest} if rest > 0 else weights

    def headline(self) -> str:
        kind = self.selection.kind
        amount = f"{time_text(self.weight)} of {KIND_NAMES[kind]} time"
        if self._needs_stacks and (duration_ns := self.profile.duration_ns):
            rate = self.weight / duration_ns
            figure = f"{rate:,.2f}" if rate >= 0.1 else f"{rate:.2g}"
            unit = "cores" if kind == "cpu" else "threads waiting"
            amount += f" in {time_text(duration_ns)} recorded, or {figure} {unit},"
        return f"{amount} {selection_text(self.selection)}"


def selection_text(selection: Selection) -> str:
    text = range_text(selection.since_ns, selection.until_ns)
    matchers = " and ".join(map(matcher_text, selection.matchers))
    return f"{text} with {matchers}" if matchers else text


def matcher_text(matcher: Matcher) -> str:
    return f"{matcher.name}{'!=' if matcher.is_negated else '='}{matcher.value}"
