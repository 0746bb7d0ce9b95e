"""Completes the names in a saved profile. Most need nothing, and then no binary is opened."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ebpfprof.profile.model import Function, Line, Location, Profile
from ebpfprof.profile.readers.common import nameless
from ebpfprof.profile.stacks import (
    functions_of,
    lines_of,
    locations_in,
    locations_of,
    with_locations,
    with_new_lines,
)
from ebpfprof.symbolize.demangle import demangle_all

if TYPE_CHECKING:
    from ebpfprof.binary.debug_files import DebugSearch


class ProfileSymbolizer:
    """One is used for all profiles of a report, so that no warning is repeated."""

    def __init__(
        self,
        debug_dirs: Sequence[str] = (),
        log: Callable[[str], None] = lambda line: None,
        with_lines: bool = True,
    ) -> None:
        self._debug_dirs = debug_dirs
        self._log = log
        self._with_lines = with_lines

    def symbolize(self, profile: Profile) -> Profile:
        locations = locations_of(profile)
        by_mapping = functions_of(locations)
        replacements = _demangled(locations, set[Function]().union(*by_mapping.values()))
        lacks_names = any(nameless(mapping) in group for mapping, group in by_mapping.items())
        if lacks_names or self._debug_dirs or os.environ.get("DEBUGINFOD_URLS"):
            from ebpfprof.report.binaries import BinaryFinder, look_up  # noqa: PLC0415 - slow

            end_ns = profile.time_ns and profile.time_ns + profile.duration_ns
            replacements |= look_up(locations, BinaryFinder(self._search, end_ns), self._with_lines)
        return with_locations(profile, replacements)

    @cached_property
    def _search(self) -> "DebugSearch":
        from ebpfprof.binary.debug_files import default_search  # noqa: PLC0415 - slow

        return default_search(self._debug_dirs, self._log)


def _demangled(locations: set[Location], functions: set[Function]) -> dict[Location, Location]:
    """Some profilers leave demangling to the reader."""
    plain = demangle_all({each.name for each in functions if each.name == each.system_name})
    better = {
        each: each._replace(name=plain[each.name])
        for each in functions
        if plain.get(each.name, each.name) != each.name
    }
    replacements = {}
    for at in locations_in(locations, set(better)) if better else ():
        lines = [Line(better.get(old.function, old.function), old.number) for old in lines_of(at)]
        replacements[at] = with_new_lines(at, lines)
    return replacements
