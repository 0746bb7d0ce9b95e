"""A trace's table of functions."""

import os
from collections import Counter
from collections.abc import Iterator

from ebpfprof.modes.trace.calls import Ending
from ebpfprof.modes.trace.results import Times
from ebpfprof.profile.comments import with_notes
from ebpfprof.profile.model import Profile
from ebpfprof.report.amounts import latency_text
from ebpfprof.uprobes.planning.points import Traced

_ROWS = 40
_NAMED = 5
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_MEANINGS = {
    Ending.UNSEEN: "whose end was not seen, and not timed",
    Ending.INLINED: "of inlined copies, counted where DWARF says that they begin, and not timed",
    Ending.UNWOUND: "left without a return, and timed until last seen",
    Ending.OPEN: "still running at the end, and timed until then",
    Ending.LOST: "open when events were lost, and not timed",
    Ending.PAUSED: "open at a pause, and timed outside it for as long as they were seen",
}


def table(times: dict[Traced, Times]) -> Iterator[str]:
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


def remarks(traced: list[Traced], times: dict[Traced, Times]) -> Iterator[str]:
    endings: Counter[Ending] = Counter()
    for each in times.values():
        endings.update(each.endings)
    for ending, meaning in _MEANINGS.items():
        if endings[ending]:
            yield f"Calls {meaning}: {endings[ending]:,}."
    yield from _shortfalls(traced, times)


def with_losses(profile: Profile, traced: list[Traced], times: dict[Traced, Times]) -> Profile:
    """So that a reader of the saved profile learns what its figures lack."""
    untimed = {f: count for f, each in times.items() if (count := each.calls - each.timed_calls)}
    notes = list(_shortfalls(traced, times))
    if untimed:
        names = _some_names(sorted(untimed, key=lambda function: -untimed[function]))
        notes.append(f"Some or all calls have no time for {names}.")
    losses = profile.losses._replace(call_times=sum(untimed.values()))
    return with_notes(profile._replace(losses=losses), *notes)


def _some_names(functions: list[Traced]) -> str:
    names = list(dict.fromkeys(function.unique_name for function in functions))
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def _shortfalls(traced: list[Traced], times: dict[Traced, Times]) -> Iterator[str]:
    if unsure := [function for function in times if function.may_lack_repeats]:
        yield (
            f"Counts are lower bounds for {_some_names(unsure)}: this compiler's "
            "DWARF does not tell where it has unrolled an inlined copy."
        )
    # Those that were called come first.
    functions = sorted(filter(coverage, traced), key=lambda f: f not in times)
    # An ifunc's implementations share its name.
    lacking = list(dict.fromkeys(f"{f.unique_name} has {coverage(f)}." for f in functions))
    yield from lacking[:_NAMED]
    if len(lacking) > _NAMED:
        yield f"{len(lacking) - _NAMED:,} more functions lack some probes; --list tells why."


def coverage(function: Traced) -> str:
    if function.refusal:
        return f"no probe: {function.refusal}"
    lacks = [f"its entry probe only: {function.doubt}"] if function.doubt else []
    if function.unprobed:
        lacks.append(f"no probe in {function.unprobed:,} of its copies, whose calls are missing")
    return "; ".join(lacks)


def copies(function: Traced) -> str:
    counts = {"clones": function.clones, "inlined copies": function.inlined}
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)


def figures(traced: list[Traced], times: dict[Traced, Times]) -> list[dict[str, object]]:
    uncalled = [(function, Times()) for function in traced if function not in times]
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
            "entry_only": function.doubt or None,
            "refused": function.refusal or None,
        }
        for function, each in (*_longest_first(times), *uncalled)
    ]


def _longest_first(times: dict[Traced, Times]) -> list[tuple[Traced, Times]]:
    return sorted(times.items(), key=lambda item: (-item[1].total_ns, -item[1].calls))
