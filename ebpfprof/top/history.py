"""What has been seen, lately and since the start, in bounded memory."""

import copy
from collections import Counter, deque
from typing import NamedTuple

from ebpfprof.cli.top.trimming import size_of, trimmed, trimmed_weight
from ebpfprof.profile.merge import merge
from ebpfprof.profile.model import Profile
from ebpfprof.report.neighbours import Neighbours, neighbours
from ebpfprof.report.stacks import locations_of
from ebpfprof.report.unique_names import UniqueNames, with_plain_names
from ebpfprof.top.totals import HistoryLimits, ProcessKey, Totals, by_process

_MAX_PARTS = 120
_SPARE_NAMES = 10_000


class Interval(NamedTuple):
    """Neither changes once it is made."""

    profile: Profile
    sums: Totals


class Scope(NamedTuple):
    is_cumulative: bool = True
    process: ProcessKey | None = None


class History:
    """The sums are kept apart from the stacks, so they stay exact when those are trimmed."""

    def __init__(self, recent_windows: int, bounds: HistoryLimits | None = None) -> None:
        self._bounds = bounds or HistoryLimits()
        self._windows: deque[Interval] = deque(maxlen=recent_windows)
        self.clear()

    def clear(self) -> None:
        self._windows.clear()
        self._recent: Totals | None = None  # until it is asked for
        self._whole = Totals()
        self._names = UniqueNames()
        self._parts: list[Profile] = []  # the earlier windows as one, and then the later ones
        self._unmerged_words = 0
        self.trimmed_weight = 0
        self._question: tuple[str, ProcessKey | None] | None = None
        self._answers: list[Neighbours] = []  # to that, for the first so many parts

    def named(self, profile: Profile) -> Profile:
        """With unique names. One that it makes ambiguous changes in the earlier windows too."""
        names = self._names
        if len(names) > 2 * len(self._whole.files) + _SPARE_NAMES:
            names.keep_only(self._whole.files)
        if changes := names.learn(locations_of(profile)):
            windows = [
                Interval(names.applied(p), sums.renamed(changes)) for p, sums in self._windows
            ]
            self._windows = deque(windows, self._windows.maxlen)
            self._whole, self._recent, self._question = self._whole.renamed(changes), None, None
            self._parts = list(map(names.applied, self._parts))
        return names.applied(profile)

    def add(self, window: Interval) -> None:
        self._windows.append(window)
        self._recent = None
        self._whole.add(window.sums)
        self._whole.keep_within(self._bounds)
        self._parts.append(window.profile)
        self._unmerged_words += size_of(window.profile)
        if self._unmerged_words > self._bounds.stack_words // 3 or len(self._parts) > _MAX_PARTS:
            self._compact()

    def frozen(self) -> "History":
        twin = copy.copy(self)
        twin._windows, twin._parts, twin._question = self._windows.copy(), self._parts[:], None
        twin._whole = Totals()
        twin._whole.add(self._whole)
        return twin

    def sums(self, is_cumulative: bool) -> Totals:
        if is_cumulative:
            return self._whole
        if self._recent is None:
            self._recent = Totals()
            for window in self._windows:
                self._recent.add(window.sums)
        return self._recent

    def profile(self, scope: Scope) -> Profile | None:
        """None before the first window."""
        parts = [_narrowed(part, scope.process) for part in self._parts_of(scope)]
        return with_plain_names(_merged(parts)) if parts else None

    def calls(self, function: str, scope: Scope) -> tuple[Counter[str], Counter[str]]:
        """Its callers and its callees."""
        answers: list[Neighbours] = []
        if scope.is_cumulative:
            if self._question != (function, scope.process):
                self._question, self._answers = (function, scope.process), []
            answers = self._answers
        for part in self._parts_of(scope)[len(answers) :]:
            answers.append(neighbours(_narrowed(part, scope.process), function))
        callers, callees = Counter[str](), Counter[str]()
        for answer in answers:
            callers.update(answer.callers)
            callees.update(answer.callees)
        return callers, callees

    def _parts_of(self, scope: Scope) -> list[Profile]:
        return self._parts if scope.is_cumulative else [each.profile for each in self._windows]

    def _compact(self) -> None:
        whole = _merged(self._parts)
        self._parts, self._unmerged_words, self._question = [whole], 0, None
        if size_of(whole) > self._bounds.stack_words:
            self._parts = [trimmed(whole, self._bounds.stack_words)]
            self.trimmed_weight = trimmed_weight(self._parts[0])


def _narrowed(profile: Profile, process: ProcessKey | None) -> Profile:
    if process is None:
        return profile
    return profile._replace(samples=by_process(profile).get(process, []))


def _merged(parts: list[Profile]) -> Profile:
    """Windows bring new mappings without end, so those that no stack holds are dropped."""
    whole = merge(parts)
    used = {location.mapping for location in locations_of(whole)}
    return whole._replace(mappings=[mapping for mapping in whole.mappings if mapping in used])


Window = Interval  # FORWARD  # noqa  # fmt: skip
