"""A trace's table of functions, its warnings, and its statistics."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from ebpfprof.modes.trace.calls import CallEnding, FunctionTimes
from ebpfprof.profile.conventions import with_notes
from ebpfprof.profile.model import Function, Location, Mapping, Profile
from ebpfprof.report.amounts import latency_text
from ebpfprof.report.identity import FunctionEntry
from ebpfprof.report.unique_names import UniqueNames, possible_names
from ebpfprof.uprobes.planning.trace_tables import TracedFunction

_ROWS = 40
_NAMED = 5
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_MEANINGS = {
    CallEnding.UNSEEN: "whose end was not seen, and not timed",
    CallEnding.INLINED: "of inlined copies, counted where DWARF says they begin, and not timed",
    CallEnding.UNWOUND: "left without a return, and timed until last seen",
    CallEnding.OPEN: "still running at the end, and timed until then",
    CallEnding.LOST: "open when events were lost, and not timed",
    CallEnding.PAUSED: "open at a pause, and timed outside it for as long as they were seen",
}


def table(times: dict[TracedFunction, FunctionTimes]) -> Iterator[str]:
    yield (
        "".join(f"{title:>12}" for title in ("calls", "total", "self", *_PERCENTILES))
        + "  function"
    )
    for function, each in _longest_first(times)[:_ROWS]:
        sums = [each.total_ns, each.self_ns] if each.timed_calls else [None, None]
        cells = map(latency_text, [*sums, *map(each.percentile, _PERCENTILES.values())])
        name = f"{function.unique_name}  {os.path.basename(function.path)}"
        if 0 < each.timed_calls < each.calls:
            name += f"  (times are of {each.timed_calls:,})"
        yield f"{each.calls:12,}{''.join(f'{cell:>12}' for cell in cells)}  {name}"
    if len(times) > _ROWS:
        yield f"--stats has these, and the other {len(times) - _ROWS:,}."


def remarks(
    traced: list[TracedFunction], times: dict[TracedFunction, FunctionTimes]
) -> Iterator[str]:
    endings: Counter[CallEnding] = Counter()
    for each in times.values():
        endings.update(each.endings)
    for ending, meaning in _MEANINGS.items():
        if endings[ending]:
            yield f"Calls {meaning}: {endings[ending]:,}."
    yield from _shortfalls(traced, times)


def with_losses(
    profile: Profile, traced: list[TracedFunction], times: dict[TracedFunction, FunctionTimes]
) -> Profile:
    """Records in the profile which calls are missing or have no time."""
    untimed = {f: count for f, each in times.items() if (count := each.calls - each.timed_calls)}
    notes = list(_shortfalls(traced, times))
    if untimed:
        names = _some_names(sorted(untimed, key=lambda function: -untimed[function]))
        notes.append(f"Some or all calls have no time for {names}.")
    losses = profile.losses._replace(call_times=sum(untimed.values()))
    return with_notes(profile._replace(losses=losses), *notes)


def _some_names(functions: list[TracedFunction]) -> str:
    names = list(dict.fromkeys(function.unique_name for function in functions))
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def _shortfalls(
    traced: list[TracedFunction], times: dict[TracedFunction, FunctionTimes]
) -> Iterator[str]:
    if unsure := [function for function in times if function.may_lack_repeats]:
        yield (
            f"Counts are lower bounds for {_some_names(unsure)}: this compiler's "
            "DWARF does not record where it has unrolled an inlined copy."
        )
    # Those that were called come first.
    functions = sorted(filter(coverage, traced), key=lambda f: f not in times)
    # An ifunc's implementations share its name.
    lacking = list(dict.fromkeys(f"{f.unique_name} has {coverage(f)}." for f in functions))
    yield from lacking[:_NAMED]
    if len(lacking) > _NAMED:
        yield f"{len(lacking) - _NAMED:,} more functions lack some probes; --list shows why."


def coverage(function: TracedFunction) -> str:
    if function.refusal:
        return f"no probe: {function.refusal}"
    lacks = [f"its entry probe only: {function.entry_only}"] if function.entry_only else []
    if function.unprobed:
        lacks.append(f"no probe in {function.unprobed:,} of its copies, whose calls are missing")
    return "; ".join(lacks)


def copies(function: TracedFunction) -> str:
    counts = {"clones": function.clones, "inlined copies": function.inlined}
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)


def figures(
    traced: list[TracedFunction], times: dict[TracedFunction, FunctionTimes]
) -> list[dict[str, object]]:
    uncalled = [(function, FunctionTimes()) for function in traced if function not in times]
    return [
        {
            "name": function.unique_name,
            "file": function.path,
            "calls": each.calls,
            "total_ns": each.total_ns,
            "self_ns": each.self_ns,
            **{f"{name}_ns": each.percentile(percent) for name, percent in _PERCENTILES.items()},
            "tail_calls": each.tail_calls,
            "endings": each.endings,
            "clones": function.clones,
            "inlined_copies": function.inlined,
            "copies_without_probe": function.unprobed,
            "entry_only": function.entry_only or None,
            "refused": function.refusal or None,
        }
        for function, each in (*_longest_first(times), *uncalled)
    ]


def _longest_first(
    times: dict[TracedFunction, FunctionTimes],
) -> list[tuple[TracedFunction, FunctionTimes]]:
    return sorted(times.items(), key=lambda item: (-item[1].total_ns, -item[1].calls))


def give_unique_names(
    traced: Iterable[TracedFunction], with_calls: Iterable[TracedFunction] = ()
) -> None:
    """Gives functions of the same name distinct names, as the views of a profile do.

    Functions in different files are renamed only if both were called, since lists show the file.
    """
    _disambiguate(traced, lambda function: (function.path, function.name))
    _disambiguate(with_calls, lambda function: function.unique_name)


def functions_named(name: str, functions: Sequence[Function], path: str) -> list[Function]:
    """The functions of one file that a qualified name, such as `parse(int)`, refers to."""
    entries = [FunctionEntry(function, path) for function in functions]
    unique = zip(functions, _unique_names(entries), strict=True)
    # The name may come from a view that had other functions to tell apart.
    return [function for function, each in unique if each == name] or [
        entry.function for entry in entries if name in possible_names(entry)
    ]


def _disambiguate(
    traced: Iterable[TracedFunction], key: Callable[[TracedFunction], object]
) -> None:
    groups: dict[object, list[TracedFunction]] = defaultdict(list)
    for function in traced:
        groups[key(function)].append(function)
    for group in (group for group in groups.values() if len(group) > 1):
        names = _unique_names([FunctionEntry(each.source, each.path) for each in group])
        for function, name in zip(group, names, strict=True):
            if name != function.name:
                function.unique_name = name


def _unique_names(entries: list[FunctionEntry]) -> list[str]:
    # Equal build ids keep two files from being treated as two builds of one file.
    locations = [Location(e.function, Mapping(e.binary, 0, 0, 0, "one"), 0) for e in entries]
    names = UniqueNames()
    names.learn(locations)
    renamed = names.renamed(locations)
    return [renamed.get(at, at).function.name for at in locations]
