"""What the readers share: their error, unsymbolized locations, and dropping frames."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample
from ebpfprof.profile.stacks import locations_of

CUT_OR_FOREIGN = "is cut short, or in another format"
IsDropped = Callable[[str], object]
_MAX_PATTERN_LENGTH = 8192
_MAX_BACKTRACKING_COST = 8
_PARAMETERS = re.compile(r"(?<!operator)\((?!anonymous namespace\)).*", re.DOTALL)
_TOKEN = re.compile(r"\\.|\[[^]]*\]|\)[*+{]|.", re.DOTALL)
_BACKTRACKING_COSTS = {"*": 4, "+": 4, "{": 4, "?": 1, "|": 1} | dict.fromkeys(
    (")*", ")+", "){"), 99
)


class MalformedError(Exception):
    """Its message continues a sentence that starts with the file's name."""

    def __init__(
        self, problem: str, remedy: str = "give a whole pprof file, or folded stacks"
    ) -> None:
        super().__init__(problem)
        self.remedy = remedy


def nameless(mapping: Mapping | None) -> Function:
    """Names an address after its file, as pprof does. A name each would scatter the weight."""
    file = mapping.path.rpartition("/")[2] if mapping else ""
    return Function(f"[{file}]" if file else "<unknown>", "")


def is_nameless(location: Location) -> bool:
    return location.function == nameless(location.mapping)


def drop_rule(drop: str, keep: str) -> IsDropped | None:
    """Compiles pprof's drop_frames and keep_frames. Returns None if they may be slow."""
    if drop and _is_fast(drop) and _is_fast(keep):
        with suppress(re.error, RecursionError, OverflowError):
            drops, keeps = re.compile(drop).fullmatch, re.compile(keep).fullmatch
            return lambda name: drops(name) and not keeps(name)
    return None


def _is_fast(pattern: str) -> bool:
    """The patterns are written for RE2, which never backtracks. Python's engine does."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        return False
    depth = cost = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        cost = 0 if token == "|" and not depth else cost + _BACKTRACKING_COSTS.get(token, 0)
        if cost > _MAX_BACKTRACKING_COST:
            return False
    return True


def pruned(profile: Profile, is_dropped: IsDropped | None) -> Profile:
    """Cuts each stack at its outermost dropped frame. Dropped frames at the root are kept."""
    if is_dropped is None:
        return profile
    drops = cache(lambda name: bool(is_dropped(_PARAMETERS.sub("", name[:1024]))))
    remains: dict[Location, list[Location]] = {}
    for at in locations_of(profile):
        dropped = [n for n, line in enumerate(at.inlined, 1) if drops(line.function.name)]
        if drops(at.function.name):
            remains[at] = []
        elif dropped:
            callers = at.inlined[dropped[-1] :]
            remains[at] = [Location(at.function, at.mapping, at.address, at.line, callers)]
    if not remains:
        return profile
    return profile._replace(samples=[_cut(sample, remains) for sample in profile.samples])


def _cut(sample: Sample, remains: dict[Location, list[Location]]) -> Sample:
    stack = sample.stack
    for index in reversed(range(len(stack) - 1)):
        if stack[index] in remains and stack[index + 1] not in remains:
            return Sample(remains[stack[index]] + stack[index + 1 :], sample.values, sample.labels)
    return sample
