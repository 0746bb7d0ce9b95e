"""Label matchers, and the weight of each label's values."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.model import Labels, Profile
from ebpfprof.profile.stacks import weights_by_labels

LabelWeights = dict[str, dict[str, int]]  # by label name, then by value

_MAX_SUGGESTIONS = 8
_MATCHER = re.compile(r"\s*([^\s!=]+)\s*(!=|==?)\s*(.*?)\s*", re.DOTALL)


class Matcher(NamedTuple):
    """NAME=VALUE or NAME!=VALUE. A missing label has the empty value."""

    name: str
    value: str
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.name}{'!=' if self.is_negated else '='}{self.value}"

    def matches(self, labels: Labels) -> bool:
        values = [str(value) for name, value in labels if name == self.name] or [""]
        return (self.value in values) != self.is_negated


def parse_matcher(text: str) -> Matcher:
    """Raises ValueError."""
    if not (match := _MATCHER.fullmatch(text)):
        raise ValueError(f"invalid label {text!r}: expected NAME=VALUE or NAME!=VALUE")
    name, operator, value = match.groups()
    if value.startswith("~"):
        raise ValueError(f"{text!r}: patterns are not supported; give the whole value")
    is_quoted = len(value) > 1 and value[0] == value[-1] == '"'  # as in Prometheus
    return Matcher(name, value[1:-1] if is_quoted else value, operator == "!=")


def label_weights(*profiles: Profile) -> LabelWeights:
    by_set: Counter[Labels] = Counter()
    for profile in profiles:
        by_set.update(weights_by_labels(profile))
    weights: LabelWeights = {}
    for labels, weight in by_set.items():
        for name, value in set(labels):
            values = weights.setdefault(name, {})
            values[str(value)] = values.get(str(value), 0) + weight
    return weights


def check_label(name: str, labels: LabelWeights) -> None:
    if name not in labels:
        raise ProfilerError(_no_such_label(name, labels))


def explain_no_match(matchers: Sequence[Matcher], labels: LabelWeights) -> str:
    for name, value, is_negated in matchers:
        if name not in labels and bool(value) != is_negated:
            return _no_such_label(name, labels)
        if value and not is_negated and value not in (weights := labels[name]):
            heaviest = sorted(weights, key=lambda each: -weights[each])
            return f"{name} is one of {suggestions(heaviest, value)}"
    return "there are samples, but none that fits every label; --labels lists them"


def suggestions(names: list[str], wanted: str) -> str:
    """Lists a few of the names, starting with those closest to `wanted`."""
    from difflib import get_close_matches  # noqa: PLC0415 - only errors need it

    ordered = list(dict.fromkeys([*get_close_matches(wanted, names), *names]))
    more = f" and {len(names) - _MAX_SUGGESTIONS:,} more" if len(names) > _MAX_SUGGESTIONS else ""
    return ", ".join(ordered[:_MAX_SUGGESTIONS]) + more


def _no_such_label(name: str, labels: LabelWeights) -> str:
    return f"no sample has a label {name}; there are {suggestions(sorted(labels), name) or 'none'}"
