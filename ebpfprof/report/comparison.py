"""A subject against its base."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from ebpfprof.cli.report.question import EXCEEDED_STATUS, ReportOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import SPAN, with_notes
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Profile
from ebpfprof.profile.reasons import reason_in
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report import comparison, diff, tables, views
from ebpfprof.report.dataset import Dataset, check_label
from ebpfprof.report.diff import Change
from ebpfprof.report.weights import FunctionWeights, total_weight


class Comparison:
    def __init__(self, question: ReportOptions, now: Dataset, base: Dataset) -> None:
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
            comparison.check(self._figures(), self._gauge.whole, self._question.threshold)

    def profile(self) -> Profile:
        now, base = self._now, self._base
        factor, sentence, unscaled = self._scaling
        notes = [sentence, *(f"In the base: {note}" for note in base.notes())]
        return with_notes(
            diff.difference(base.kept, now.kept, float(factor), unscaled), *filter(None, notes)
        )

    def _figures(self) -> Iterator[tuple[diff.Change, Uncertainty]]:
        """Lost samples keep their weight and their labels, so only stacks are in doubt."""
        question, sides, scale = self._question, (self._base, self._now), float(self._scale)
        before, after = map(_missing_weight, sides)
        of_sums = of_stacks = Uncertainty(before * scale, after)
        if question.view != "by" or question.filter_text():
            before, after = (_missing_weight(side) + _lost_weight(side) for side in sides)
            of_stacks = Uncertainty(before * scale, after)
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


def _lost_weight(side: Dataset) -> int:
    return total_weight(side.profile) - total_weight(without_lost(side.profile))


def _missing_weight(side: Dataset) -> float:
    is_sampled = bool({"samples", "off_cpu", "wall"} & set(side.sample_types))
    return comparison.missing_weight(side.losses, side.sample_type.unit, is_sampled)


# MERGED: By how much a base is scaled before it is compared.


_LEVELS = "inuse_"  # what is held at one moment has no rate
_NOTABLE_RATIO = 1.05


class Scaling(NamedTuple):
    factor: Fraction = Fraction(1)
    sentence: str = ""  # goes wherever the figures go
    unscaled: tuple[str, ...] = ()  # sample types

    def factor_for(self, sample_type: str) -> Fraction:
        return Fraction(1) if sample_type in self.unscaled else self.factor


def scaling_of(choice: str | None, now: Dataset, base: Dataset) -> Scaling:
    """Without a choice, spans of time are compared by rate, and all else as measured."""
    if not base.weight:
        raise ProfilerError("the base weighs nothing: choose another, or another --sample-type")
    if choice == "total":
        factor = Fraction(now.weight or base.weight, base.weight)
        return Scaling(factor, _sentence(factor, "total"))
    has_durations = min(now.duration_ns, base.duration_ns) > 0
    # A side that does not say how it ended was most likely recorded as the other was.
    are_spans = {now.extent, base.extent} - {""} == {SPAN} and has_durations
    if choice == "none" or (choice is None and not are_spans):
        return Scaling()
    if not has_durations:
        raise ProfilerError(
            "a profile does not say how long it ran: give --diff-scale total or none"
        )
    factor = Fraction(now.duration_ns, base.duration_ns)
    levels = () if choice else tuple(name for name in now.sample_types if name.startswith(_LEVELS))
    measure = f"recorded time, except for {' and '.join(levels)}" if levels else "recorded time"
    return Scaling(factor, _sentence(factor, measure), levels)


def unscaled_text(choice: str | None, now: Dataset, base: Dataset) -> str:
    short, long = sorted((now.duration_ns, base.duration_ns))
    may_be_spans = not (now.extent or base.extent) or SPAN in (now.extent, base.extent)
    if choice is None and may_be_spans and 0 < short * _NOTABLE_RATIO < long:
        return (
            "Compared as measured, though the durations differ: --diff-scale time compares rates."
        )
    return "Compared as measured."


def _sentence(factor: Fraction, measure: str) -> str:
    return f"The base is scaled by {float(factor):.4g}, to the same {measure}."


# MERGED: The verdict of --fail-above. Weight that was lost may belong to any function.


_WITHOUT_NAMES = ("lost", "mappings-lost", "internal-error", "not-captured", "file-stalled")
_LONGEST_TICK_NS = 10_000_000  # the kernel throttles sampling until its next tick


class ExceededError(ProfilerError):
    exit_status = EXCEEDED_STATUS


class Uncertainty(NamedTuple):
    """How much a figure may lack on each side."""

    before: float = 0
    after: float = 0


def without_lost(profile: Profile) -> Profile:
    """Leaves out the samples whose functions are unknown through a failure of ours."""
    kept = [
        sample
        for sample in profile.samples
        if not sample.stack or reason_in(sample.stack[-1].function.name) not in _WITHOUT_NAMES
    ]
    return profile._replace(samples=kept)


def missing_weight(losses: Losses, unit: str, is_sampled: bool) -> float:
    """At most how much is in no sample at all. Lost calls and allocations have no bound."""
    if losses.events or (losses.samples and not is_sampled):
        return float("inf")
    if each := nanoseconds_in(unit):
        return losses.throttles * _LONGEST_TICK_NS / each
    return float("inf") if losses.throttles else 0


def check(figures: Iterable[tuple[Change, Uncertainty]], whole: int, comparison: float) -> None:
    """Raises unless nothing has grown past the threshold, wherever the lost weight belongs."""
    every = list(figures)
    past = [
        change for change, doubt in every if (change.growth - doubt.before) / whole > comparison
    ]
    if past:
        others = f", and so did {len(past) - 1:,} more" if past[1:] else ""
        raise ExceededError(
            f"{past[0].name} grew by {past[0].growth / whole:.2%} of the base, "
            f"past the threshold of {comparison * 100:g}%{others}"
        )
    if any((change.growth + doubt.after) / whole > comparison for change, doubt in every):
        raise ProfilerError(
            f"too much was lost to tell whether anything grew by over {comparison * 100:g}%: "
            "record again, with a larger --ring-size or a lower -F"
        )
