"""Filters a profile's samples by frames and by labels."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.model import Function, Labels, Location, Profile
from ebpfprof.profile.stacks import functions_of, locations_in, locations_of, samples_through
from ebpfprof.report.labels import Matcher, parse_matcher
from ebpfprof.report.unique_names import plain

Pattern = str | re.Pattern[str]
Conditions = Mapping[str, str | int] | Iterable[str | Matcher]


def filtered(
    profile: Profile,
    *,
    focus: Pattern | None = None,
    ignore: Pattern | None = None,
    labels: Conditions = (),
    sample_type: str | None = None,
) -> Profile:
    """Keeps the samples with a frame that matches `focus`, none that matches `ignore`, and
    every one of `labels`: a dictionary, or texts such as `comm=nginx` and `pod!=`.

    `sample_type` becomes the default, by which all views weigh. The samples are not copied.
    """
    if sample_type is not None:
        profile = profile._replace(default_type=_column_of(profile, sample_type))
    if matchers := _matchers(labels):

        @cache
        def fits(sample_labels: Labels) -> bool:
            return all(matcher.matches(sample_labels) for matcher in matchers)

        profile = profile._replace(samples=[each for each in profile.samples if fits(each.labels)])
    for pattern, is_wanted in ((focus, True), (ignore, False)):
        if pattern:
            kept = samples_through(profile, _matching_locations(profile, pattern), is_wanted)
            profile = profile._replace(samples=kept)
    return profile


def _column_of(profile: Profile, sample_type: str) -> int:
    names = [value_type.name for value_type in profile.sample_types]
    if sample_type not in names:
        raise ProfilerError(f"there is no sample type {sample_type}: choose {' or '.join(names)}")
    return names.index(sample_type)


def _matching_locations(profile: Profile, pattern: Pattern) -> set[Location]:
    """As in pprof, a frame matches by its function, its source file or its binary."""
    locations = locations_of(profile)
    by_mapping = functions_of(locations)
    functions = set[Function]().union(*by_mapping.values())
    # As a pattern, `parse()` would match every overload.
    is_name = isinstance(pattern, str) and "(" in pattern
    if is_name and (named := {each for each in functions if each.name == pattern}):
        return locations_in(locations, named)
    matches = cache(searcher(pattern))
    mappings = {mapping for mapping in by_mapping if mapping and matches(mapping.path)}
    functions = {
        each
        for each in functions
        if matches(each.name) or matches(plain(each).name) or matches(each.file)
    }
    return locations_in(locations, functions) | {at for at in locations if at.mapping in mappings}


def searcher(pattern: Pattern) -> Callable[[str], bool]:
    """Text matches as a regular expression or literally, so that `(*T).Run` can be pasted."""
    if not isinstance(pattern, str):
        return lambda text: bool(pattern.search(text))
    try:
        with warnings.catch_warnings(action="ignore"):  # FutureWarning, for patterns with `[[`
            search = re.compile(pattern).search
    except (re.error, RecursionError, OverflowError):
        return lambda text: pattern in text
    return lambda text: pattern in text or bool(search(text))


def _matchers(labels: Conditions) -> list[Matcher]:
    if isinstance(labels, Mapping):
        return [Matcher(name, str(value)) for name, value in labels.items()]
    try:
        every = [labels] if isinstance(labels, str) else labels
        return [parse_matcher(each) if isinstance(each, str) else Matcher(*each) for each in every]
    except ValueError as error:
        raise ProfilerError(str(error)) from None
