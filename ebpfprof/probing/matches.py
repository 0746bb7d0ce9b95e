"""Which of the user's patterns have matched so far, and what the others may have meant."""

import os
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import product

from ebpfprof.probing.functions import Function, Functions
from ebpfprof.probing.globs import Globs
from ebpfprof.probing.patterns import Pattern

_NEAR_NAMES = 5
_MAX_FILES_KEPT = 64


class Matches:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.unmatched = list(patterns)
        self._patterns = patterns
        self._paths: dict[str, None] = {}
        self._searched: list[Functions] = []  # while any pattern may need near names
        self._near: dict[Pattern, list[str]] | None = None  # from the first explanation on

    def among(self, functions: Functions) -> list[Function]:
        if self.unmatched:
            self._paths[functions.path] = None
        patterns = [pattern for pattern in self._patterns if pattern.admits(functions.path)]
        if not patterns:
            return []
        found = functions.matching([pattern.glob for pattern in patterns])
        names = [name for function in found for name in (function.name, *function.aliases)]
        self.unmatched = [
            pattern
            for pattern in self.unmatched
            if pattern not in patterns or not any(map(Globs([pattern.glob]).match, names))
        ]
        if not self.unmatched:
            self._searched = []
        elif self._near is not None:
            self._note_near_names([functions])
        elif len(self._searched) < _MAX_FILES_KEPT:
            functions.keep_open()
            self._searched.append(functions)
        return found

    def awaits_library(self, pattern: Pattern) -> bool:
        return bool(pattern.library) and not any(map(pattern.admits, list(self._paths)))

    def explain(self, pattern: Pattern) -> str:
        searched, self._searched = self._searched, []  # open files keep their mounts busy
        names = self._note_near_names(searched).get(pattern, [])
        if self.awaits_library(pattern):
            files = [os.path.basename(path) for path in list(self._paths)]
            near = _nearest(pattern.library, files)
            return f"no loaded file is called {pattern.library}; the nearest are {near}"
        near = _nearest(pattern.glob, names)
        cure = f"near names: {near}" if near else "try --list --func '*', or install its debug file"
        return f"no function matches {pattern.text}; {cure}"

    def _note_near_names(self, searched: list[Functions]) -> dict[Pattern, list[str]]:
        near = self._near = self._near or {}
        for pattern, functions in product(self.unmatched, searched):
            if pattern.admits(functions.path):
                near.setdefault(pattern, []).extend(functions.near(pattern.glob, _NEAR_NAMES))
        return near


def _nearest(wanted: str, names: list[str]) -> str:
    def unlikeness(name: str) -> float:
        return -SequenceMatcher(None, wanted.replace("*", ""), name).ratio()

    return ", ".join(sorted(dict.fromkeys(names), key=unlikeness)[:_NEAR_NAMES])
