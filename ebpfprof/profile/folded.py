"""Writes folded stacks: a line per stack, root first, as flame graph tools read them."""

# Compiled with mypyc.

import re
from collections.abc import Iterator

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.conventions import is_difference
from ebpfprof.profile.model import Location, Profile
from ebpfprof.text import printable

_NUMBERED = re.compile(r"(^| )[0-9.]+$")


def encode(profile: Profile) -> Iterator[bytes]:
    # By convention the number is a count of samples, which is right if all weigh the same.
    column = 0 if profile.period_type.name == "cpu" else profile.default_type
    totals: dict[tuple[str, ...], int] = {}
    for sample in profile.samples:
        names = _names(sample.stack)
        totals[names] = totals.get(names, 0) + sample.values[column]
    if is_difference(profile) or min(totals.values(), default=0) < 0:
        raise ProfilerError("folded stacks cannot hold a difference: write .pb.gz, .html or .svg")

    safe: dict[str, str] = {}
    stacks = sorted([names for names in totals if totals[names]])
    # Without a final ";", numbers that end the names would be read as the base counts of a
    # difference.
    numbered = all(names and _NUMBERED.search(names[-1]) for names in stacks)
    end = ";" if numbered and any(" " in names[-1] for names in stacks) else ""
    for names in stacks:
        for name in names:
            if name not in safe:
                safe[name] = printable(name).replace(";", ":")
        yield f"{';'.join([safe[name] for name in names])}{end} {totals[names]}\n".encode()


def _names(stack: list[Location]) -> tuple[str, ...]:
    names = []
    for location in stack:
        for line in location.inlined:
            names.append(line.function.name)  # noqa: PERF401 - mypyc makes this the faster way
        names.append(location.function.name)
    names.reverse()
    return tuple(names)
