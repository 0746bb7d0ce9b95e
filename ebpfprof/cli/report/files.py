"""Profiles in files, as the subjects of a question."""

from functools import cached_property, partial

from ebpfprof.binary.debug_search import usual_search
from ebpfprof.cli.report.arguments import Request
from ebpfprof.cli.report.subject import Subject, why_no_labels_fit
from ebpfprof.cli.terminal import say
from ebpfprof.errors import ProfilerError
from ebpfprof.profile.difference import is_difference
from ebpfprof.profile.merge import merge, with_shared_types
from ebpfprof.profile.model import Profile
from ebpfprof.profile.readers.load import load, title_of
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import Gauge
from ebpfprof.report.filters import filtered
from ebpfprof.report.labels import label_weights
from ebpfprof.report.naming import named


class Saved(Subject):
    def __init__(self, request: Request, paths: list[str], profiles: list[Profile]) -> None:
        super().__init__(request.question)
        self._title = title_of(paths[0]) if len(paths) == 1 else f"{len(paths):,} files"
        whole = profiles[0] if len(profiles) == 1 else merge(profiles)
        if not whole.samples:
            said = f"there are no samples in {self._title}: record for longer"
            lost = " ".join(whole.losses.sentences())
            raise ProfilerError(f"{said}. {lost}" if lost else said)
        self._chosen = filtered(whole, labels=request.matchers)
        if request.matchers:
            self._title += f" with {' and '.join(map(str, request.matchers))}"
        if not self._chosen.samples:
            advice = why_no_labels_fit(tuple(request.matchers), label_weights(whole))
            raise ProfilerError(f"no samples in {self._title}: {advice}")

    @property
    def fetched(self) -> Profile:
        return self._chosen

    def gauge(self) -> Gauge:
        return super().gauge()._replace(is_change=self._is_difference)

    @cached_property
    def _is_difference(self) -> bool:
        return is_difference(self.profile)

    def headline(self) -> str:
        name, unit = self.sample_type
        amount = super().gauge().amount(self.weight)
        has_unit = nanoseconds_in(unit) or unit == "bytes"
        if self.question.is_exact and has_unit:
            amount += f" {unit}"
        amount += f" of {name}" if has_unit else f" {name}"
        if self._is_difference:
            return f"Changes against a base of {amount}, from {self._title}"
        return f"{amount}{self.recorded_text()} from {self._title}"


def subjects(request: Request) -> tuple[Saved, Saved | None]:
    """The profile, and its base."""
    search = usual_search(request.debug_dirs, say)
    paths, count = [*request.paths, *request.base_paths], len(request.paths)
    profiles: list[Profile] = []
    for path in paths:
        profiles.append(load(path, partial(named, search=search)))
        try:
            with_shared_types([each._replace(samples=[]) for each in (profiles[0], profiles[-1])])
        except ProfilerError as error:
            raise ProfilerError(f"{title_of(paths[0])} and {title_of(path)}: {error}") from None
        if request.base_paths and is_difference(profiles[-1]):
            raise ProfilerError(f"{title_of(path)} is a difference already: give it no --diff")
    profiles = with_shared_types(profiles)
    now = Saved(request, request.paths, profiles[:count])
    return now, Saved(request, request.base_paths, profiles[count:]) if paths[count:] else None
