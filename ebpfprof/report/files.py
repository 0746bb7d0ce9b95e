"""Loads saved profiles as the datasets of a report."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import groupby

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import is_difference
from ebpfprof.profile.merge import merge, merge_if_several, with_shared_types
from ebpfprof.profile.model import Profile
from ebpfprof.profile.readers.load import load, title_of
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import WeightFormat
from ebpfprof.report.dataset import Dataset, SharedNames
from ebpfprof.report.filters import filtered
from ebpfprof.report.labels import Matcher, explain_no_match, label_weights
from ebpfprof.report.options import ReportOptions
from ebpfprof.report.symbolize import ProfileSymbolizer


def load_datasets(
    options: ReportOptions,
    paths: list[str],
    base_paths: list[str],
    matchers: list[Matcher],
    debug_dirs: list[str],
    log: Callable[[str], None],
) -> tuple[Dataset, Dataset | None]:
    """Returns the datasets of `paths` and of `base_paths`, with the sample types that all share."""
    symbolize = ProfileSymbolizer(debug_dirs, log).symbolize
    headers: list[Profile] = []

    def checked(path: str) -> Profile:
        profile = load(path, symbolize)
        headers.append(profile._replace(samples=[], mappings=[]))
        try:
            with_shared_types([headers[0], headers[-1]])
        except ProfilerError as error:
            raise ProfilerError(f"{title_of(paths[0])} and {title_of(path)}: {error}") from None
        if base_paths and is_difference(profile):
            raise ProfilerError(f"{title_of(path)} is a difference already: give it no --diff")
        return profile

    of_now, of_base = (_merged_runs(map(checked, side)) for side in (paths, base_paths))
    profiles, count = with_shared_types(of_now + of_base), len(of_now)
    dataset = partial(FileDataset, options, SharedNames(), matchers)
    now = dataset(paths, profiles[:count])
    return now, dataset(base_paths, profiles[count:]) if base_paths else None


def _merged_runs(profiles: Iterable[Profile]) -> list[Profile]:
    """Merges neighbors with the same types as they are loaded, so that many files fit in memory."""
    runs = groupby(profiles, lambda each: (each.sample_types, each.default_type))
    return [merged for _, run in runs if (merged := merge_if_several(run))]


class FileDataset(Dataset):
    def __init__(
        self,
        options: ReportOptions,
        names: SharedNames,
        matchers: list[Matcher],
        paths: list[str],
        profiles: list[Profile],
    ) -> None:
        super().__init__(options, names)
        self._title = title_of(paths[0]) if len(paths) == 1 else f"{len(paths):,} files"
        whole = profiles[0] if len(profiles) == 1 else merge(profiles)
        if not whole.samples:
            message = f"there are no samples in {self._title}: record for longer"
            lost = " ".join(whole.losses.sentences())
            raise ProfilerError(f"{message}. {lost}" if lost else message)
        self._selected = filtered(whole, labels=matchers)
        if matchers:
            self._title += f" with {' and '.join(map(str, matchers))}"
        if not self._selected.samples:
            advice = explain_no_match(matchers, label_weights(whole))
            raise ProfilerError(f"no samples in {self._title}: {advice}")

    @property
    def loaded(self) -> Profile:
        return self._selected

    def weight_format(self) -> WeightFormat:
        return super().weight_format()._replace(is_change=self._is_difference)

    def headline(self) -> str:
        name, unit = self.sample_type
        amount = super().weight_format().amount(self.weight)
        has_unit = nanoseconds_in(unit) or unit == "bytes"
        if self.options.is_exact and has_unit:
            amount += f" {unit}"
        amount += f" of {name}" if has_unit else f" {name}"
        if self._is_difference:
            return f"Changes against a base of {amount}, from {self._title}"
        return f"{amount}{self.recorded_text()} from {self._title}"

    @cached_property
    def _is_difference(self) -> bool:
        return is_difference(self.profile)
