"""A subject against its base."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

from ebpfprof.cli.report import views
from ebpfprof.cli.report.question import Question
from ebpfprof.cli.report.subject import Subject, check_label
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.model import Profile
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report import diff, tables

_MEASURES = {"total": "total", "time": "recorded time"}


class Comparison:
    def __init__(self, question: Question, now: Subject, base: Subject) -> None:
        self._question, self._now, self._base = question, now, base
        self._scale = _scale_of(question, now, base)
        self._gauge = now.gauge()._replace(whole=max(round(base.weight * self._scale), 1))

    def lines(self) -> Iterator[str]:
        question, now, base, scale = self._question, self._now, self._base, self._scale
        yield f"Now:  {now.headline()}."
        yield f"Base: {base.headline()}."
        if measure := _MEASURES.get(question.scale):
            yield f"The base is scaled by {float(scale):.4g}, to the same {measure}."
        if filters := question.filter_text():
            before, after = map(self._gauge.amount, (self._sum.before, self._sum.after))
            yield f"With {filters}: {before} in the base, {after} now."
        if question.view == "by":
            title, files = question.topic, {}
        elif question.view == "top":
            quantity = "time" if nanoseconds_in(now.unit()) else "weight"
            title = f"function, by {'total' if question.by_total else 'self'} {quantity}"
            files = base.functions.files | now.functions.files
        else:
            whole, divisor = base.weight * scale.numerator, scale.denominator
            gauge = self._gauge._replace(whole=whole, is_change=True, divisor=divisor)
            net = diff.exact_difference(base.kept, now.kept, scale)
            yield from views.of_stacks(question, net, gauge)
            return
        yield from tables.grown_and_shrunk(self._changes, self._gauge, title, files, question.limit)

    def excess(self) -> str:
        """What has grown past the threshold, if anything has."""
        threshold, whole = self._question.threshold, self._gauge.whole
        if threshold is None:
            return ""
        past = [each for each in (*self._changes, self._sum) if each.growth / whole > threshold]
        if not past:
            return ""
        others = f", and so did {len(past) - 1:,} more" if past[1:] else ""
        return (
            f"{past[0].name} grew by {past[0].growth / whole:.2%} of the base, "
            f"past the threshold of {threshold * 100:g}%{others}"
        )

    def profile(self) -> Profile:
        return diff.difference(self._base.kept, self._now.kept, float(self._scale))

    @cached_property
    def _sum(self) -> diff.Change:
        before = round(self._base.kept_weight * self._scale)
        return diff.Change("the total", before, self._now.kept_weight)

    @cached_property
    def _changes(self) -> list[diff.Change]:
        question, sides = self._question, (self._base, self._now)
        if question.view == "by":
            check_label(question.topic, self._base.labels | self._now.labels)
            old, new = (side.weights_by(question.topic) for side in sides)
        else:
            old, new = (
                s.functions.totals() if question.by_total else s.functions.own for s in sides
            )
        return diff.changes(old, new, float(self._scale))


def _scale_of(question: Question, now: Subject, base: Subject) -> Fraction:
    if not base.weight:
        raise ProfilerError("the base weighs nothing: choose another, or another --sample-type")
    if question.scale != "time":
        return (
            Fraction(now.weight or base.weight, base.weight)
            if question.scale == "total"
            else Fraction(1)
        )
    if min(now.profile.duration_ns, base.profile.duration_ns) <= 0:
        raise ProfilerError(
            "a profile does not say how long it ran: give --diff-scale total or none"
        )
    return Fraction(now.profile.duration_ns, base.profile.duration_ns)
