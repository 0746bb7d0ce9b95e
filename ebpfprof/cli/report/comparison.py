"""A subject against its base."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from ebpfprof.cli.report import threshold, views
from ebpfprof.cli.report.question import Question
from ebpfprof.cli.report.scaling import scaling_of, unscaled_text
from ebpfprof.cli.report.subject import Subject, check_label
from ebpfprof.cli.report.threshold import Doubt, without_lost
from ebpfprof.profile.comments import with_notes
from ebpfprof.profile.model import Profile
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report import diff, tables
from ebpfprof.report.functions import FunctionWeights, total_weight


class Comparison:
    def __init__(self, question: Question, now: Subject, base: Subject) -> None:
        self._question, self._now, self._base = question, now, base
        self._scaling = scaling_of(question.scale, now, base)
        self._scale = self._scaling.factor_for(now.sample_type.name)
        self._gauge = now.gauge()._replace(whole=max(round(base.weight * self._scale), 1))

    def lines(self) -> Iterator[str]:
        question, now, base, scale = self._question, self._now, self._base, self._scale
        for title, side in (("Now: ", now), ("Base:", base)):
            yield f"{title} {side.headline()}."
            yield from (f"      {note}" for note in side.notes())
        yield self._scaling.sentence or unscaled_text(question.scale, now, base)
        if filters := question.filter_text():
            before, after = map(self._gauge.amount, (self._sum.before, self._sum.after))
            yield f"With {filters}: {before} in the base, {after} now."
        if question.view == "by":
            title, files, changes = question.topic, {}, self._changes_by_label()
        elif question.view == "top":
            quantity = "time" if nanoseconds_in(now.sample_type.unit) else "weight"
            title = f"function, by {'total' if question.by_total else 'self'} {quantity}"
            files = base.functions.files | now.functions.files
            changes = self._changes_by_function(base.functions, now.functions)
        else:
            whole, divisor = base.weight * scale.numerator, scale.denominator
            gauge = self._gauge._replace(whole=whole, is_change=True, divisor=divisor)
            net = diff.exact_difference(base.kept, now.kept, scale)
            yield from views.of_stacks(question, net, gauge)
            return
        yield from tables.grown_and_shrunk(changes, self._gauge, title, files, question.limit)

    def check_threshold(self) -> None:
        if self._question.threshold is not None:
            threshold.check(self._figures(), self._gauge.whole, self._question.threshold)

    def profile(self) -> Profile:
        now, base = self._now, self._base
        factor, sentence, unscaled = self._scaling
        notes = [sentence, *(f"In the base: {note}" for note in base.notes())]
        return with_notes(
            diff.difference(base.kept, now.kept, float(factor), unscaled), *filter(None, notes)
        )

    def _figures(self) -> Iterator[tuple[diff.Change, Doubt]]:
        """Lost samples keep their weight and their labels, so only stacks are in doubt."""
        question, sides, scale = self._question, (self._base, self._now), float(self._scale)
        before, after = map(_missing_weight, sides)
        of_sums = of_stacks = Doubt(before * scale, after)
        if question.view != "by" or question.filter_text():
            before, after = (_missing_weight(side) + _lost_weight(side) for side in sides)
            of_stacks = Doubt(before * scale, after)
        if question.filter_text():
            of_sums = of_stacks
        if question.view == "by":
            yield from ((change, of_sums) for change in self._changes_by_label())
        else:
            old, new = (
                FunctionWeights(without_lost(side.kept)) if _lost_weight(side) else side.functions
                for side in sides
            )
            yield from ((change, of_stacks) for change in self._changes_by_function(old, new))
            yield diff.Change("a function without samples", 0, 0), of_stacks
        yield self._sum, of_sums

    @cached_property
    def _sum(self) -> diff.Change:
        before = round(self._base.kept_weight * self._scale)
        return diff.Change("the total", before, self._now.kept_weight)

    def _changes_by_label(self) -> list[diff.Change]:
        label = self._question.topic
        check_label(label, self._base.labels | self._now.labels)
        return self._changes(self._base.weights_by(label), self._now.weights_by(label))

    def _changes_by_function(self, old: FunctionWeights, new: FunctionWeights) -> list[diff.Change]:
        if self._question.by_total:
            return self._changes(old.totals(), new.totals())
        return self._changes(old.own, new.own)

    def _changes(self, old: Mapping[str, int], new: Mapping[str, int]) -> list[diff.Change]:
        return diff.changes(old, new, float(self._scale))


def _lost_weight(side: Subject) -> int:
    return total_weight(side.profile) - total_weight(without_lost(side.profile))


def _missing_weight(side: Subject) -> float:
    is_sampled = bool({"samples", "off_cpu", "wall"} & set(side.sample_types))
    return threshold.missing_weight(side.losses, side.sample_type.unit, is_sampled)
