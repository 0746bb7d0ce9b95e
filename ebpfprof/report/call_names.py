"""Tells apart traced functions of one name, as every view of a profile does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.report.identity import Entry
from ebpfprof.report.unique_names import UniqueNames, possible_names
from ebpfprof.uprobes.planning.points import Traced


def give_unique_names(traced: Iterable[Traced], with_calls: Iterable[Traced] = ()) -> None:
    """A namesake in another file counts only if both were called: lists give each one's file."""
    _tell_apart(traced, lambda function: (function.path, function.name))
    _tell_apart(with_calls, lambda function: function.unique_name)


def called(name: str, functions: Sequence[Function], path: str) -> list[Function]:
    """Those of one file that a name with an addition, such as `parse(int)`, stands for."""
    entries = [Entry(function, path) for function in functions]
    unique = zip(functions, _unique_names(entries), strict=True)
    # The name may come from a view that had other functions to tell apart.
    return [function for function, each in unique if each == name] or [
        entry.function for entry in entries if name in possible_names(entry)
    ]


def _tell_apart(traced: Iterable[Traced], key: Callable[[Traced], object]) -> None:
    groups: dict[object, list[Traced]] = defaultdict(list)
    for function in traced:
        groups[key(function)].append(function)
    for group in (group for group in groups.values() if len(group) > 1):
        names = _unique_names([Entry(each.source, each.path) for each in group])
        for function, name in zip(group, names, strict=True):
            if name != function.name:
                function.unique_name = name


def _unique_names(entries: list[Entry]) -> list[str]:
    # With one build id, two files are not taken for two builds of one.
    locations = [Location(e.function, Mapping(e.binary, 0, 0, 0, "one"), 0) for e in entries]
    names = UniqueNames()
    names.learn(locations)
    renamed = names.renamed(locations)
    return [renamed.get(at, at).function.name for at in locations]
