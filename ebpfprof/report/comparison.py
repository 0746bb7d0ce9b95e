"""The report on a dataset against its base: scaling, the changes, and --fail-above."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import SPAN, extent_of, notes_of, with_notes
from ebpfprof.profile.model import Profile
from ebpfprof.profile.reasons import reason_in
from ebpfprof.profile.stacks import root_of
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report import diff, tables
from ebpfprof.report.dataset import Dataset
from ebpfprof.report.labels import check_label
from ebpfprof.report.options import EXCEEDED_STATUS
from ebpfprof.report.views import Report
from ebpfprof.report.weights import FunctionWeights, total_weight

_IN_USE = "inuse_"  # memory that is held at one moment has no rate
_NOTABLE_DURATION_RATIO = 1.05
_STACKLESS_REASONS = ("lost", "mappings-lost", "internal-error", "not-captured", "file-stalled")
_MAX_TICK_NS = 10_000_000  # the kernel throttles sampling until its next tick


class ThresholdExceededError(ProfilerError):
    exit_status = EXCEEDED_STATUS


class _Scaling(NamedTuple):
    factor: Fraction = Fraction(1)
    note: str = ""  # printed, and saved with the difference
    unscaled_types: tuple[str, ...] = ()


class _Uncertainty(NamedTuple):
    """The most weight that a figure may lack on each side, because samples were lost."""

    before: float
    after: float


def make_report(now: Dataset, base: Dataset | None) -> Report:
    filters = now.options.filter_text()
    if filters and not any(side and side.kept.samples for side in (now, base)):
        raise ProfilerError(f"no stack is left by {filters}: check it against the functions' names")
    return Comparison(now, base) if base else Report(now)


class Comparison(Report):
    def __init__(self, now: Dataset, base: Dataset) -> None:
        super().__init__(now)
        self._base = base
        self._scaling = _choose_scaling(now, base)
        is_scaled = now.sample_type.name not in self._scaling.unscaled_types
        self._scale = self._scaling.factor if is_scaled else Fraction(1)
        self._style = now.weight_format()._replace(whole=max(round(base.weight * self._scale), 1))

    def lines(self) -> Iterator[str]:
        options, now, base, scale = self._options, self._now, self._base, self._scale
        for title, side in (("Now: ", now), ("Base:", base)):
            yield f"{title} {side.headline()}."
            yield from (f"      {note}" for note in notes_of(side.header))
        yield self._scaling.note or _unscaled_note(now, base)
        if filters := options.filter_text():
            before, after = map(self._style.amount, (self._total.before, self._total.after))
            yield f"With {filters}: {before} in the base, {after} now."
        if options.view == "by":
            title, files, changes = options.view_argument, {}, self._changes_by_label()
        elif options.view == "top":
            quantity = "time" if nanoseconds_in(now.sample_type.unit) else "weight"
            title = f"function, by {'total' if options.by_total else 'self'} {quantity}"
            files = base.functions.files | now.functions.files
            changes = self._changes_by_function(base.functions, now.functions)
        else:
            whole, divisor = base.weight * scale.numerator, scale.denominator
            style = self._style._replace(whole=whole, is_change=True, divisor=divisor)
            yield from self._stack_view(diff.exact_difference(base.kept, now.kept, scale), style)
            return
        yield from tables.grown_and_shrunk(changes, self._style, title, files, options.limit)

    @cached_property
    def profile(self) -> Profile:
        factor, note, unscaled_types = self._scaling
        notes = [note, *(f"In the base: {each}" for each in notes_of(self._base.header))]
        base, now = self._base.saved, self._now.saved
        difference = diff.difference(base, now, float(factor), unscaled_types)
        return with_notes(difference, *filter(None, notes))

    def check_threshold(self) -> None:
        """Passes only if nothing grew past the threshold, wherever the lost weight belongs."""
        if (threshold := self._options.threshold) is None:
            return
        figures, whole = list(self._figures()), self._style.whole
        past = [each for each, lost in figures if (each.growth - lost.before) / whole > threshold]
        if past:
            others = f", and so did {len(past) - 1:,} more" if past[1:] else ""
            raise ThresholdExceededError(
                f"{past[0].name} grew by {past[0].growth / whole:.2%} of the base, "
                f"past the threshold of {threshold * 100:g}%{others}"
            )
        if any((each.growth + lost.after) / whole > threshold for each, lost in figures):
            remedy = "record again, with a larger --ring-size or a lower -F"
            if _lacks_call_times(self._now) or _lacks_call_times(self._base):
                remedy = "some calls were not timed; compare with --sample-type calls"
            raise ProfilerError(
                f"too much was lost to tell whether anything grew by over {threshold * 100:g}%: "
                + remedy
            )

    def _figures(self) -> Iterator[tuple[diff.Change, _Uncertainty]]:
        """Lost samples keep their weight and labels, so they affect only figures by stack."""
        options, sides, scale = self._options, (self._base, self._now), float(self._scale)
        before, after = map(_missing_weight, sides)
        of_totals = of_stacks = _Uncertainty(before * scale, after)
        if options.view != "by" or options.filter_text():
            before, after = (_missing_weight(side) + _stackless_weight(side) for side in sides)
            of_stacks = _Uncertainty(before * scale, after)
        if options.filter_text():
            of_totals = of_stacks
        if options.view == "by":
            yield from ((change, of_totals) for change in self._changes_by_label())
        else:
            old, new = (
                FunctionWeights(_with_stacks(s.kept)) if _stackless_weight(s) else s.functions
                for s in sides
            )
            yield from ((change, of_stacks) for change in self._changes_by_function(old, new))
            yield diff.Change("a function without samples", 0, 0), of_stacks
        yield self._total, of_totals

    @cached_property
    def _total(self) -> diff.Change:
        before = round(self._base.kept_weight * self._scale)
        return diff.Change("the total", before, self._now.kept_weight)

    def _changes_by_label(self) -> list[diff.Change]:
        label = self._options.view_argument
        check_label(label, self._base.labels | self._now.labels)
        return self._changes(self._base.weights_by(label), self._now.weights_by(label))

    def _changes_by_function(self, old: FunctionWeights, new: FunctionWeights) -> list[diff.Change]:
        if self._options.by_total:
            return self._changes(old.totals(), new.totals())
        return self._changes(old.own, new.own)

    def _changes(self, old: Mapping[str, int], new: Mapping[str, int]) -> list[diff.Change]:
        return diff.changes(old, new, float(self._scale))


def _choose_scaling(now: Dataset, base: Dataset) -> _Scaling:
    """By default, spans of time are compared by rate, and everything else as measured."""
    choice = now.options.scale
    if not base.weight:
        raise ProfilerError("the base weighs nothing: choose another, or another --sample-type")
    if choice == "total":
        return _scaled_by(Fraction(now.weight or base.weight, base.weight), "total")
    has_durations = min(now.header.duration_ns, base.header.duration_ns) > 0
    # A side that does not record its extent was most likely recorded like the other.
    are_spans = {extent_of(now.header), extent_of(base.header)} - {""} == {SPAN} and has_durations
    if choice == "none" or (choice is None and not are_spans):
        return _Scaling()
    if not has_durations:
        raise ProfilerError(
            "a profile does not say how long it ran: give --diff-scale total or none"
        )
    in_use = () if choice else tuple(name for name in now.sample_types if name.startswith(_IN_USE))
    measure = f"recorded time, except for {' and '.join(in_use)}" if in_use else "recorded time"
    return _scaled_by(Fraction(now.header.duration_ns, base.header.duration_ns), measure, in_use)


def _scaled_by(factor: Fraction, measure: str, unscaled_types: tuple[str, ...] = ()) -> _Scaling:
    note = f"The base is scaled by {float(factor):.4g}, to the same {measure}."
    return _Scaling(factor, note, unscaled_types)


def _unscaled_note(now: Dataset, base: Dataset) -> str:
    short, long = sorted((now.header.duration_ns, base.header.duration_ns))
    extents = {extent_of(now.header), extent_of(base.header)}
    may_be_spans = extents == {""} or SPAN in extents
    if now.options.scale is None and may_be_spans and 0 < short * _NOTABLE_DURATION_RATIO < long:
        return (
            "Compared as measured, though the durations differ: --diff-scale time compares rates."
        )
    return "Compared as measured."


def _with_stacks(profile: Profile) -> Profile:
    """Leaves out the samples whose functions are unknown because the profiler lost data."""
    kept = [
        sample
        for sample in profile.samples
        if not (root := root_of(sample)) or reason_in(root.function.name) not in _STACKLESS_REASONS
    ]
    return profile._replace(samples=kept)


def _stackless_weight(side: Dataset) -> int:
    return total_weight(side.profile) - total_weight(_with_stacks(side.profile))


def _lacks_call_times(side: Dataset) -> bool:
    return bool(side.header.losses.call_times and nanoseconds_in(side.sample_type.unit))


def _missing_weight(side: Dataset) -> float:
    """The most weight that is in no sample at all. Lost calls and allocations have no bound."""
    losses = side.header.losses
    is_sampled = not {"samples", "off_cpu", "wall"}.isdisjoint(side.sample_types)
    if losses.events or (losses.samples and not is_sampled) or _lacks_call_times(side):
        return math.inf
    if unit_ns := nanoseconds_in(side.sample_type.unit):
        return losses.throttles * _MAX_TICK_NS / unit_ns
    return math.inf if losses.throttles else 0
