"""Conditions on labels, and the weight of each label's values."""

import re
from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import Labels, Profile

_MATCHER = re.compile(r"\s*([^\s!=]+)\s*(!=|==?)\s*(.*?)\s*", re.DOTALL)


class Matcher(NamedTuple):
    """A label that a sample lacks has the empty value."""

    name: str
    value: str
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.name}{'!=' if self.is_negated else '='}{self.value}"

    def holds_for(self, labels: Labels) -> bool:
        values = [str(value) for name, value in labels if name == self.name] or [""]
        return (self.value in values) != self.is_negated


def parse_matcher(text: str) -> Matcher:
    """Raises a ValueError that says how to write one."""
    if not (match := _MATCHER.fullmatch(text)):
        raise ValueError(f"{text!r} is no label: write NAME=VALUE or NAME!=VALUE")
    name, operator, value = match.groups()
    if value.startswith("~"):
        raise ValueError(f"{text!r}: patterns are not supported; give the whole value")
    is_quoted = len(value) > 1 and value[0] == value[-1] == '"'  # as in Prometheus
    return Matcher(name, value[1:-1] if is_quoted else value, operator == "!=")


def label_weights(profile: Profile) -> dict[str, dict[str, int]]:
    """By each label's name and value."""
    by_set: Counter[Labels] = Counter()
    for sample in profile.samples:
        by_set[sample.labels] += sample.values[profile.default_type]
    weights: dict[str, dict[str, int]] = {}
    for labels, weight in by_set.items():
        for name, value in set(labels):
            values = weights.setdefault(name, {})
            values[str(value)] = values.get(str(value), 0) + weight
    return weights
