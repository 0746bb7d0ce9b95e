"""The summary of a heap profile."""

from collections import Counter
from collections.abc import Iterator

from ebpfprof.profile.conventions import SET_APART, SET_APART_MEANINGS
from ebpfprof.profile.model import Profile
from ebpfprof.report.amounts import size_text
from ebpfprof.report.summary import FunctionKey, innermost_key

_ALLOCATED_OBJECTS, _ALLOCATED, _HELD_OBJECTS, _HELD = range(4)
_ROWS = 5  # of each kind


def totals(profile: Profile) -> str:
    sums = [sum(sample.values[column] for sample in profile.samples) for column in range(4)]
    about = "" if profile.period == 1 else "about "
    return (
        f"Allocated {about}{size_text(sums[_ALLOCATED])} in {sums[_ALLOCATED_OBJECTS]:,} objects; "
        f"{size_text(sums[_HELD])} in {sums[_HELD_OBJECTS]:,} were still held."
    )


def set_apart(profile: Profile) -> list[str]:
    """What is not counted as in use, and why. Empty for other kinds of profile."""
    names = [each.name for each in profile.sample_types]
    sizes: Counter[str] = Counter()
    for sample in profile.samples if "alloc_space" in names else ():
        if reason := dict(sample.labels).get(SET_APART):
            sizes[str(reason)] += sample.values[names.index("alloc_space")]
    return [
        f"Not counted as held: {size_text(sizes[reason])} {meaning} ({SET_APART}={reason})."
        for reason, meaning in SET_APART_MEANINGS.items()
        if sizes[reason] > 0
    ]


def callers(profile: Profile) -> Iterator[tuple[FunctionKey, int, int]]:
    """The callers that allocated or hold the most, each with both sizes."""
    allocated, held = Counter[FunctionKey](), Counter[FunctionKey]()
    for sample in profile.samples:
        outside = (at for at in sample.stack[1:] if not at.function.name.startswith("operator new"))
        place = innermost_key(next(outside, sample.stack[0]))
        allocated[place] += sample.values[_ALLOCATED]
        held[place] += sample.values[_HELD]
    for place in dict((+held).most_common(_ROWS) + allocated.most_common(_ROWS)):
        yield place, allocated[place], held[place]
