"""Matches the user's patterns against each file, and suggests names for those that fail."""

import os
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import product

from ebpfprof.profile import model
from ebpfprof.uprobes.planning.dwarf.inlining import (
    SourceFunction,
    TracedInstance,
    TracedInstances,
    find_instances,
)
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.patterns import FunctionPattern, Globs, uncloned_name

_MAX_SUGGESTIONS = 5
_MAX_FILES_KEPT = 64

# Picks the functions of one file that a qualified name, such as `parse(int)`, refers to.
Chooser = Callable[[str, Sequence[model.Function], str], list[model.Function]]


class FunctionMatch:
    """A source function, with all its compiled copies."""

    def __init__(self, name: str, start: int) -> None:
        self.name = name
        self.start = start
        self.names = [name]
        self.source = model.Function(name, "")  # as a profile would have it
        self.out_of_line: list[tuple[ElfFunction, TracedInstance | None]] = []
        self.inlined: list[TracedInstance] = []


class FunctionMatcher:
    def __init__(
        self, patterns: Sequence[FunctionPattern], with_parameters: bool, choose: Chooser | None
    ) -> None:
        self.unmatched = list(patterns)
        self.faults: list[str] = []  # errors that make counts too low
        self._with_parameters = with_parameters
        self._patterns = patterns
        self._choose = choose
        self._paths: dict[str, None] = {}
        # kept for suggestions while any pattern is unmatched
        self._searched: list[FileFunctions] = []
        self._similar: dict[FunctionPattern, list[str]] | None = None  # once any is explained

    def find_in(self, functions: FileFunctions) -> list[FunctionMatch]:
        if self.unmatched:
            self._paths[functions.path] = None
        patterns = [pattern for pattern in self._patterns if pattern.admits(functions.path)]
        if not patterns:
            return []
        globs = [glob for pattern in patterns for glob in (pattern.glob, *pattern.stems())]
        matched = functions.matching(globs)
        info = find_instances(functions, globs, matched, self._with_parameters)
        found = _grouped(matched, info, Globs(globs))
        files = functions.source_files([each.start for each in matched]) if matched else {}
        for match in found:
            match.source = _source_of(match, files)
        if len(globs) > len(patterns):
            found = self._chosen(found, patterns, functions.path)
        if info.fault:
            self.faults.append(f"inlined calls in {functions.path} are missing: {info.fault}")
        names = [name for match in found for name in match.names]
        self.unmatched = [
            pattern
            for pattern in self.unmatched
            if pattern not in patterns or not any(map(Globs([pattern.glob]).match, names))
        ]
        if not self.unmatched:
            self._searched = []
        elif self._similar is not None:
            self._collect_similar_names([functions])
        else:  # the program comes after its libraries
            functions.keep_open()
            self._searched = [*self._searched, functions][-_MAX_FILES_KEPT:]
        return found

    def lacks_library(self, pattern: FunctionPattern) -> bool:
        return bool(pattern.library) and not any(map(pattern.admits, list(self._paths)))

    def explain(self, pattern: FunctionPattern) -> str:
        searched, self._searched = self._searched, []  # open files keep their mounts busy
        names = self._collect_similar_names(searched).get(pattern, [])
        if self.lacks_library(pattern):
            files = [os.path.basename(path) for path in list(self._paths)]
            near = _nearest(pattern.library, files)
            return f"no loaded file is called {pattern.library}; the nearest are {near}"
        near = _nearest(pattern.glob, names)
        remedy = (
            f"near names: {near}" if near else "try --list --func '*', or install its debug file"
        )
        return f"no function matches {pattern.text}; {remedy}"

    def _chosen(
        self, found: list[FunctionMatch], patterns: list[FunctionPattern], path: str
    ) -> list[FunctionMatch]:
        """Drops the functions that match a pattern's plain name but not its qualifier."""
        for pattern in patterns:
            stems = pattern.stems()
            sources = [match.source for match in found if match.name in stems]
            chosen = self._choose(pattern.glob, sources, path) if self._choose else []
            for match in found:
                if match.source in chosen:
                    match.names.append(pattern.glob)
        globs = Globs([pattern.glob for pattern in patterns])
        return [match for match in found if any(map(globs.match, match.names))]

    def _collect_similar_names(
        self, searched: list[FileFunctions]
    ) -> dict[FunctionPattern, list[str]]:
        near = self._similar = self._similar or {}
        for pattern, functions in product(self.unmatched, searched):
            if pattern.admits(functions.path):
                near.setdefault(pattern, []).extend(
                    functions.similar_names(pattern.glob, _MAX_SUGGESTIONS)
                )
        return near


def _grouped(
    matched: list[ElfFunction], info: TracedInstances, globs: Globs
) -> list[FunctionMatch]:
    matches: list[FunctionMatch] = []
    by_source: dict[SourceFunction, FunctionMatch] = {}
    by_symbol: dict[str, list[FunctionMatch]] = {}
    # Clones come last, so that their originals are known.
    for function in sorted(matched, key=lambda each: uncloned_name(each.name) != each.name):
        instance = info.out_of_line.get(function.start)
        names = [uncloned_name(name) for name in (function.name, *function.aliases)]
        name, symbol = names[0], names[:2][-1]
        match = None
        is_by_own_name = not any(map(globs.match, names))  # a clone was requested by its own name
        if is_by_own_name:
            name = function.name
        elif instance:
            match = by_source.get(instance.source)
        elif name != function.name and len(by_symbol.get(symbol, ())) == 1:
            match = by_symbol[symbol][0]
        if match is None or match.name != name:
            matches.append(match := FunctionMatch(name, function.start))
            by_symbol.setdefault(symbol, []).append(match)
            if instance and not is_by_own_name:
                by_source.setdefault(instance.source, match)
        match.names += [*names, function.name, *function.aliases]
        match.out_of_line.append((function, instance))
    for instance in info.inlined:
        source = instance.source
        if source not in by_source and any(map(globs.match, filter(None, source[:2]))):
            match = by_source[source] = FunctionMatch(source.name, instance.entries[0])
            matches.append(match)
            match.names += [source.symbol] if source.symbol else []
        if source in by_source:
            by_source[source].inlined.append(instance)
    return sorted(matches, key=lambda match: match.start)


def _source_of(match: FunctionMatch, files: dict[int, str]) -> model.Function:
    function, instance = match.out_of_line[0] if match.out_of_line else (None, match.inlined[0])
    if uncloned_name(match.name) != match.name or (function and function.is_implementation):
        return match.source  # a clone's name is its own, and an ifunc is one function
    symbol = uncloned_name(function.symbol) if function else ""
    if instance is None:
        return model.Function(match.name, symbol, files.get(match.start, ""))
    symbol = symbol or instance.source.symbol
    return model.Function(match.name, symbol, instance.file, instance.source.line)


def _nearest(wanted: str, names: list[str]) -> str:
    return ", ".join(get_close_matches(wanted.replace("*", ""), set(names), _MAX_SUGGESTIONS, 0))
