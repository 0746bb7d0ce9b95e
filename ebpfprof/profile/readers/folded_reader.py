"""Reads folded stacks: on each line the frames from the root, between semicolons, and a count."""

import re
from collections.abc import Iterator

from ebpfprof.profile.model import (
    KERNEL_PATH,
    Function,
    Location,
    Mapping,
    Profile,
    Sample,
    ValueType,
)
from ebpfprof.profile.readers.malformed import CUT_OR_FOREIGN, MalformedError

SAMPLES = ValueType("samples", "count")

_LINE = re.compile(r"[^\r\n]+")
_COUNT = re.compile(r"[0-9]{1,18}(\.[0-9]*)?")
_KERNEL = Mapping(KERNEL_PATH, 0, 0, 0, "")
_KERNEL_MARK = "_[k]"
_MAX_COUNT = (1 << 63) - 1


def decode(text: str) -> Profile:
    counts: dict[str, int] = {}
    for stack, count in _entries(text):
        counts[stack] = counts.get(stack, 0) + count
    if not counts:
        raise MalformedError("is empty")
    if sum(counts.values()) > _MAX_COUNT:
        raise MalformedError("has counts that add up to more than 63 bits", "scale them down")
    locations = _Locations()
    samples = [
        Sample(list(filter(None, map(locations.__getitem__, stack.split(";")[::-1]))), (count,), ())
        for stack, count in counts.items()
    ]
    has_kernel = any(location and location.mapping for location in locations.values())
    return Profile((SAMPLES,), 0, SAMPLES, 1, 0, 0, [_KERNEL] * has_kernel, samples)


def _entries(text: str) -> Iterator[tuple[str, int]]:
    has_begun = False
    for match in _LINE.finditer(text):
        line = match[0].strip().lstrip("\ufeff")  # files that were joined have a mark each
        if not line:
            continue
        *stack, count = line.rsplit(None, 1)
        if _COUNT.fullmatch(count) and (stack or match[0][0] == " ") and not line.startswith("# "):
            has_begun = True
            yield "".join(stack), round(float(count)) if "." in count else int(count)
        elif not line.startswith("#"):
            number = text.count("\n", 0, match.start()) + 1
            fault = f"has no count at the end of line {number}, so it {CUT_OR_FOREIGN}"
            raise MalformedError(fault if has_begun else CUT_OR_FOREIGN)


class _Locations(dict[str, Location | None]):
    """By name. A doubled or trailing semicolon stands for no frame."""

    def __missing__(self, written: str) -> Location | None:
        name = written.strip()
        if name != written:
            location = self[name]
        else:
            mapping = _KERNEL if name.endswith(_KERNEL_MARK) else None
            location = Location(Function(name, ""), mapping, 0) if name else None
        self[written] = location
        return location
