"""Decides which entries with the same name are one function.

A function has many entries: one for each source file that it has lines in, for each clone and cold
part, and for each build. Within a build, functions differ in parameters, file or first line.
Between builds, lines and folders move, so each function is paired with the closest one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ebpfprof.profile.model import KERNEL_PATH, MANAGED_PATHS, Function

# A function may have lines in several files, but in only one that is compiled or run by itself.
_UNIT_ENDINGS = tuple(f".{e}" for e in ["c", "cc", "cpp", "cxx", "C", "m", "mm", "s", "S", "f90"])
_SCRIPT_ENDINGS = tuple(f".{e}" for e in ["py", "js", "mjs", "cjs", "ts", "rb", "php", "java"])
_CLONE = r"(cold|part|isra|constprop|localalias)(\.\d{1,9})?"
# It starts with a literal, which makes the search several times faster.
_CLONE_SUFFIX = re.compile(rf"\.(?<=..){_CLONE}(\.{_CLONE}){{0,7}}$")
_NOT_EXTERNAL_CXX = re.compile(r"^(?!_Z)|^_Z(Z?N?L\d|N.*[a-z]L\d)|_GLOBAL__N|17h[0-9a-f]{16}E")
_FOLDER_DEPTHS = (4, 3, 2, 1)
_MAX_COMPARISONS = 100_000


class FunctionEntry(NamedTuple):
    function: Function
    binary: str = ""
    build_id: str = ""
    side: int = 0  # of a difference


class FunctionIdentity:
    """One function. An empty or zero field is unknown."""

    def __init__(self, entry: FunctionEntry, parameters: str, unit: str) -> None:
        self.entries = [entry]
        self.space = _space_of(entry)  # the kernel, native code, or a runtime
        self.parameters = parameters
        self.unit = unit  # the source file, if it is sure to be the function's own
        self.line = entry.function.start_line

    def merge(self, other: "FunctionIdentity") -> None:
        self.entries += other.entries
        self.space, self.unit = self.space or other.space, self.unit or other.unit
        self.parameters, self.line = self.parameters or other.parameters, self.line or other.line


def source_name(function: Function) -> str:
    """Strips the suffix of a clone or a cold part, which changes from build to build."""
    name = function.name
    return _CLONE_SUFFIX.sub("", name) if "." in name and function.system_name else name


def identities(
    entries: Iterable[FunctionEntry], parameters: Mapping[str, str]
) -> list[FunctionIdentity]:
    """Groups entries that share a name. `parameters` maps symbols to parameter lists."""
    builds: dict[tuple[int, bool, str], list[FunctionEntry]] = defaultdict(list)
    for entry in sorted(entries):
        lacks_lines = not entry.function.start_line
        builds[entry.side, lacks_lines, entry.build_id or entry.binary].append(entry)
    found: list[FunctionIdentity] = []
    for build in sorted(builds):
        functions = _within_build(builds[build], parameters)
        pairs = dict(_pairs(functions, found))
        for function in functions:
            if function in pairs:
                pairs[function].merge(function)
            else:
                found.append(function)
    sides = [side for each in found for side in {entry.side for entry in each.entries}]
    if len(sides) == len(set(sides)):  # one on each side: it has moved, or has new parameters
        for other in found[1:]:
            found[0].merge(other)
        return found[:1]
    return found


def tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])


def _within_build(
    entries: list[FunctionEntry], parameters: Mapping[str, str]
) -> list[FunctionIdentity]:
    # The clones of a global function are local symbols, which have a file where it has none.
    whole_in = {e.function.file for e in entries if e.function.name == source_name(e.function)}
    found: dict[object, FunctionIdentity] = {}
    for entry in entries:
        function = entry.function
        symbol = function.system_name
        is_clone_of_global = "" in whole_in and function.file not in whole_in
        unit = "" if is_clone_of_global else _unit_of(entry)
        new = FunctionIdentity(entry, parameters.get(symbol, ""), unit)
        is_external = symbol.startswith(f"{function.name}(") or not _NOT_EXTERNAL_CXX.search(symbol)
        key = new.parameters if is_external else (new.parameters, unit, new.line)
        if (known := found.setdefault(key, new)) is not new:
            known.merge(new)
    # Lines from an included file have no unit, and GCC gives inlined statics no symbol.
    by_line: dict[int, list[FunctionIdentity]] = defaultdict(list)
    functions = []
    for new in sorted(found.values(), key=lambda each: (not each.unit, not each.parameters)):
        is_incomplete = new.line and not (new.unit and new.parameters)
        fitting = [
            old
            for old in (by_line[new.line][:9] if is_incomplete else ())
            if _are_compatible(new, old) and not (new.unit and old.unit and new.unit != old.unit)
        ]
        if fitting:
            fitting[0].merge(new)
        else:
            by_line[new.line].append(new)
            functions.append(new)
    return functions


def _unit_of(entry: FunctionEntry) -> str:
    file = entry.function.file
    is_own = entry.binary in (KERNEL_PATH, *MANAGED_PATHS)  # a kernel function's file is its module
    return file if is_own or file.endswith(_UNIT_ENDINGS + _SCRIPT_ENDINGS) else ""


def _space_of(entry: FunctionEntry) -> str:
    if entry.binary in MANAGED_PATHS:  # without a file, it may be a copy of native code
        return entry.binary if entry.function.file else ""
    return KERNEL_PATH if entry.binary == KERNEL_PATH else entry.binary and "native"


def _are_compatible(one: FunctionIdentity, other: FunctionIdentity) -> bool:
    pairs = (
        (one.space, other.space),
        (one.parameters, other.parameters),
        (tail(one.unit, 1), tail(other.unit, 1)),
    )
    return all(left == right or not left or not right for left, right in pairs)


_Pairs = Iterator[tuple[FunctionIdentity, FunctionIdentity]]


def _pairs(functions: list[FunctionIdentity], known: list[FunctionIdentity]) -> _Pairs:
    """Pairs each of a build's functions with the same function among `known`, if there is one."""
    new, old = dict.fromkeys(functions), dict.fromkeys(known)
    has_moved = not {each.unit for each in new if each.unit} & {each.unit for each in old}
    for depth in (0, *_FOLDER_DEPTHS) if has_moved else (0,):
        groups: dict[object, tuple[list[FunctionIdentity], list[FunctionIdentity]]] = defaultdict(
            lambda: ([], [])
        )
        for side, remaining in enumerate((new, old)):
            for each in sorted(remaining, key=lambda each: each.line):
                groups[each.space, each.parameters, tail(each.unit, depth)][side].append(each)
        for group in groups.values():
            for left, right in _pairs_by_line(*group):
                del new[left], old[right]
                yield left, right
    for left in new if len(new) * len(old) <= _MAX_COMPARISONS else ():
        fitting = [
            each for each in old if _are_compatible(left, each) and _differ_in_detail(left, each)
        ]
        if fitting[1:]:
            fitting = [each for each in fitting if each.line == left.line]
        if len(fitting) == 1:
            del old[fitting[0]]
            yield left, fitting[0]


def _differ_in_detail(one: FunctionIdentity, other: FunctionIdentity) -> bool:
    """Whether one has details that the other lacks, as when only one build has DWARF."""
    details = [[bool(each.space), bool(each.parameters), bool(each.unit)] for each in (one, other)]
    return details[0] != details[1]


def _pairs_by_line(
    new: list[FunctionIdentity], old: list[FunctionIdentity]
) -> list[tuple[FunctionIdentity, FunctionIdentity]]:
    """Both lists are sorted by line. An edit shifts lines, but rarely reorders functions."""
    in_order = list(zip(new, old, strict=False))
    shifts = [0, *[left.line - right.line for left, right in in_order]]
    edits = sum(before != after for before, after in pairwise(shifts))
    if len(new) == len(old) and edits <= len({e.line for e in new} - {e.line for e in old}):
        return in_order
    if not all(each.line for each in (*new, *old)):
        return []
    by_line = {each.line: each for each in old}
    pairs = [(each, by_line.pop(each.line)) for each in new if each.line in by_line]
    unmoved = pairs[-1][0].line if pairs else 0
    new, old = ([each for each in side if each.line > unmoved] for side in (new, old))
    if len(new) == len(old):
        return [*pairs, *zip(new, old, strict=True)]
    if len(new) * len(old) > _MAX_COMPARISONS:
        return pairs
    closest_first = sorted(
        ((left, right) for left in new for right in old),
        key=lambda pair: abs(pair[0].line - pair[1].line),
    )
    taken: set[FunctionIdentity] = set()
    for pair in closest_first:
        if taken.isdisjoint(pair):
            taken.update(pair)
            pairs.append(pair)
    return pairs
