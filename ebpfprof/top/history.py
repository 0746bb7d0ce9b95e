"""The recent intervals and everything since the start, in bounded memory."""

import copy
from collections import Counter, deque
from typing import NamedTuple

from ebpfprof.profile.merge import merge
from ebpfprof.profile.model import Function, Location, Profile, Sample
from ebpfprof.profile.stacks import depth_of, locations_of, root_of
from ebpfprof.report.unique_names import UniqueNames, with_plain_names
from ebpfprof.report.weights import CallersAndCallees, callers_and_callees
from ebpfprof.top.totals import TRIMMED, HistoryLimits, ProcessKey, Totals, by_process

_MAX_PARTS = 120
_SPARE_NAMES = 10_000
_WORDS_PER_SAMPLE = 40  # plus one for each frame
_ROOT = Location(Function(TRIMMED, ""), None, 0)


class _TrimLevel(NamedTuple):
    """The heaviest samples that fit in `share` are kept, and the others are coarsened."""

    share: float  # of the limit
    frames: int  # that a coarsened sample keeps, from the leaf
    labels: frozenset[str]


_TRIM_LEVELS = (
    _TrimLevel(1 / 4, 16, frozenset(("pid", "comm", "state", "unwind"))),
    _TrimLevel(1 / 8, 1, frozenset(("comm", "state", "unwind"))),
    _TrimLevel(1 / 8, 0, frozenset(("state", "unwind"))),
)


class Interval(NamedTuple):
    """The samples between two updates. Immutable."""

    profile: Profile
    totals: Totals


class Scope(NamedTuple):
    """The time span and the process that are shown or saved."""

    is_cumulative: bool = True
    process: ProcessKey | None = None


_EVERYTHING = Scope()


class History:
    """Totals are kept separately from stacks, so they stay exact when stacks are trimmed."""

    def __init__(self, recent_intervals: int, limits: HistoryLimits | None = None) -> None:
        self._limits = limits or HistoryLimits()
        self._intervals: deque[Interval] = deque(maxlen=recent_intervals)
        self.clear()

    def clear(self) -> None:
        self._intervals.clear()
        self._recent: Totals | None = None  # computed on demand
        self._cumulative = Totals()
        self._names = UniqueNames()
        self._parts: list[Profile] = []  # older intervals merged into one, then the newer ones
        self._has_old_names = False  # in stacks; the totals are renamed at once
        self._unmerged_words = 0
        self.trimmed_weight = 0
        self._cached_for: tuple[str, ProcessKey | None] | None = None
        self._cached_calls: list[CallersAndCallees] = []  # one for each leading part

    def named(self, profile: Profile) -> Profile:
        """Gives functions unique names. A name that becomes ambiguous also changes in history."""
        names = self._names
        if len(names) > 2 * len(self._cumulative.files) + _SPARE_NAMES:
            names.keep_only(self._cumulative.files)
        if changes := names.learn(locations_of(profile)):
            intervals = [Interval(p, totals.renamed(changes)) for p, totals in self._intervals]
            self._intervals = deque(intervals, self._intervals.maxlen)
            self._cumulative = self._cumulative.renamed(changes)
            self._recent = self._cached_for = None
            self._has_old_names = True
        return names.applied(profile)

    def add(self, interval: Interval) -> None:
        self._intervals.append(interval)
        self._recent = None
        self._cumulative.add(interval.totals)
        self._cumulative.enforce(self._limits)
        self._parts.append(interval.profile)
        self._unmerged_words += _size_of(interval.profile)
        if self._unmerged_words > self._limits.stack_words // 3 or len(self._parts) > _MAX_PARTS:
            self._compact()

    def frozen(self) -> "History":
        """A copy that later intervals do not change."""
        self._rename_stacks()
        result = copy.copy(self)
        result._intervals, result._parts = self._intervals.copy(), self._parts.copy()
        result._cumulative, result._cached_for = Totals(), None
        result._cumulative.add(self._cumulative)
        return result

    def totals(self, is_cumulative: bool) -> Totals:
        if is_cumulative:
            return self._cumulative
        if self._recent is None:
            self._recent = Totals()
            for interval in self._intervals:
                self._recent.add(interval.totals)
        return self._recent

    def profile(self, scope: Scope = _EVERYTHING) -> Profile | None:
        """Returns None before the first interval."""
        parts = [_narrowed(part, scope.process) for part in self._parts_of(scope)]
        return with_plain_names(_merged(parts)) if parts else None

    def calls(self, function: str, scope: Scope) -> tuple[Counter[str], Counter[str]]:
        """Returns the weights of the function's callers and callees."""
        calls: list[CallersAndCallees] = []
        if scope.is_cumulative:
            if self._cached_for != (function, scope.process):
                self._cached_for, self._cached_calls = (function, scope.process), []
            calls = self._cached_calls
        for part in self._parts_of(scope)[len(calls) :]:
            calls.append(callers_and_callees(_narrowed(part, scope.process), function))
        callers, callees = Counter[str](), Counter[str]()
        for each in calls:
            callers.update(each.callers)
            callees.update(each.callees)
        return callers, callees

    def _parts_of(self, scope: Scope) -> list[Profile]:
        self._rename_stacks()
        return self._parts if scope.is_cumulative else [each.profile for each in self._intervals]

    def _rename_stacks(self) -> None:
        """Waits until the stacks are needed, since some name changes in most intervals."""
        if self._has_old_names:
            applied = self._names.applied
            intervals = [Interval(applied(profile), totals) for profile, totals in self._intervals]
            self._intervals = deque(intervals, self._intervals.maxlen)
            self._parts, self._has_old_names = list(map(applied, self._parts)), False

    def _compact(self) -> None:
        whole = _merged(self._parts_of(_EVERYTHING))
        self._parts, self._unmerged_words, self._cached_for = [whole], 0, None
        if _size_of(whole) > self._limits.stack_words:
            self._parts = [_trimmed(whole, self._limits.stack_words)]
            self.trimmed_weight = _trimmed_weight(self._parts[0])


def _narrowed(profile: Profile, process: ProcessKey | None) -> Profile:
    if process is None:
        return profile
    return profile._replace(samples=by_process(profile).get(process, []))


def _merged(parts: list[Profile]) -> Profile:
    """Also drops unused mappings, which would otherwise grow without bound."""
    whole = merge(parts)
    used = {location.mapping for location in locations_of(whole)}
    return whole._replace(mappings=[mapping for mapping in whole.mappings if mapping in used])


def _size_of(profile: Profile) -> int:
    """Approximate size in words of memory."""
    return sum(depth_of(sample) + _WORDS_PER_SAMPLE for sample in profile.samples)


def _trimmed(profile: Profile, limit: int) -> Profile:
    """Shrinks a profile to about half the limit. It loses detail, but no weight."""
    kept: list[Sample] = []
    rest, column = profile.samples, profile.default_type
    for level in _TRIM_LEVELS:
        room, coarse = limit * level.share, []
        for sample in sorted(rest, key=lambda each: -each.values[column]):
            room -= depth_of(sample) + _WORDS_PER_SAMPLE
            if room >= 0:
                kept.append(sample)
            else:
                coarse.append(_coarsened(sample, level))
        rest = merge([profile._replace(samples=coarse)], by_address=False).samples
    return profile._replace(samples=kept + rest)


def _trimmed_weight(profile: Profile) -> int:
    cut = [each for each in profile.samples if root_of(each) is _ROOT]
    return sum(sample.values[profile.default_type] for sample in cut)


def _coarsened(sample: Sample, level: _TrimLevel) -> Sample:
    stack = sample.stack
    if len(stack) > level.frames:
        stack = [*(at for at in stack[: level.frames] if at is not _ROOT), _ROOT]
    labels = tuple(label for label in sample.labels if label[0] in level.labels)
    coarse = Sample(stack, sample.values, labels)
    coarse.taken = sample.taken
    return coarse
