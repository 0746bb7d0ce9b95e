"""Reads folded stacks: on each line the frames from the root, between semicolons, and a count.

A difference, as difffolded.pl writes it, has two counts on each line: before, and after.
"""

import re
from collections.abc import Iterator

from ebpfprof.profile.conventions import BASE_LABEL, with_notes
from ebpfprof.profile.memo import Memo
from ebpfprof.profile.model import (
    KERNEL_PATH,
    Function,
    Location,
    Mapping,
    PackedStack,
    Profile,
    Sample,
    ValueType,
)
from ebpfprof.profile.readers.common import CUT_OR_FOREIGN, MalformedError
from ebpfprof.profile.stacks import Numbering

SAMPLES = ValueType("samples", "count")

_COUNT = re.compile(r"[0-9]{1,18}(\.[0-9]*)?")
_FIRST_COUNT = re.compile(r"(?<![^ \t])(0|[1-9][0-9]{0,17})(\.[0-9]+)?$")
_KERNEL = Mapping(KERNEL_PATH, 0, 0, 0, "")
_KERNEL_MARK = "_[k]"
_MAX_COUNT = (1 << 63) - 1
_READ_AS_DIFFERENCE = (
    "Each line was read as two counts, before and after. If the first ends a name, put ; after it."
)
_MAY_BE_CUT = "The folded stacks do not end with a newline, so they may be cut short."
_READ_AS_NAMES = (
    "Each line ends in two numbers. The first was read as part of a name, since names repeat."
)


def decode(text: str) -> Profile:
    counts: dict[str, int] = {}
    for stack, count in _entries(text):
        counts[stack] = counts.get(stack, 0) + count
    if not counts:
        raise MalformedError("is empty")
    base: dict[str, int] = {}
    notes = [] if text.rstrip(" \t").endswith(("\n", "\r")) else [_MAY_BE_CUT]
    if sides := _two_sides(counts, text):
        if _are_names(counts, len(sides[0])):
            notes.append(_READ_AS_NAMES)
        else:
            base, counts = sides
            notes.append(_READ_AS_DIFFERENCE)
    if sum(counts.values()) + sum(base.values()) > _MAX_COUNT:
        raise MalformedError("has counts that add up to more than 63 bits", "scale them down")
    names: Numbering[str] = Numbering()
    # A doubled or trailing semicolon gives an empty name, which is no frame.
    numbers = Memo[str, bytes](lambda name: names.packed([name.strip()]) if name.strip() else b"")
    locations: list[Location] = []

    def frames(stack: str) -> PackedStack:
        return PackedStack(b"".join(map(numbers.__getitem__, stack.split(";")[::-1])), locations)

    samples = [Sample(frames(stack), (count,), ()) for stack, count in counts.items()]
    samples += [Sample(frames(stack), (-n,), (BASE_LABEL,)) for stack, n in base.items()]
    locations += map(_location, names.keys)
    has_kernel = any(location.mapping for location in locations)
    profile = Profile((SAMPLES,), 0, SAMPLES, 1, 0, 0, [_KERNEL] * has_kernel, samples)
    return with_notes(profile, *notes)


def _two_sides(counts: dict[str, int], text: str) -> tuple[dict[str, int], dict[str, int]] | None:
    """Returns the counts before and after, if every line ends in two numbers."""
    before: dict[str, int] = {}
    after: dict[str, int] = {}
    for written, count in _entries(text):
        if not (first := _FIRST_COUNT.search(written, max(len(written) - 40, 0))):
            is_last = len(before) == len(counts) - 1 and not text.endswith(("\n", "\r"))
            if is_last and len(before) > 1 and written not in before:
                raise MalformedError("has two counts on each line but the last, so it is cut short")
            return None
        stack = written[: first.start()].rstrip()
        before[stack] = before.get(stack, 0) + _number(first[0])
        after[stack] = after.get(stack, 0) + count
    return None if list(before) == [""] else (before, after)


def _are_names(counts: dict[str, int], distinct_stacks: int) -> bool:
    """Whether the first of the two numbers ends a name, as in `worker 1`."""
    callers = {name.strip() for written in counts for name in written.split(";")[:-1]}
    if any(written.rpartition(";")[2].strip() in callers for written in counts):
        return True
    # Only a difference has stacks that count 0, and it lists each stack once.
    return all(counts.values()) and distinct_stacks < len(counts)


def _number(text: str) -> int:
    return round(float(text)) if "." in text else int(text)


def _entries(text: str) -> Iterator[tuple[str, int]]:
    has_entries = False
    for number, written in _lines(text):
        line = written.strip().lstrip("\ufeff")  # concatenated files have a byte order mark each
        if not line:
            continue
        *stack, count = line.rsplit(None, 1)
        if _COUNT.fullmatch(count) and (stack or written[0] == " ") and not line.startswith("# "):
            has_entries = True
            yield "".join(stack), _number(count)
        elif not line.startswith("#"):
            problem = f"has no count at the end of line {number}, so it {CUT_OR_FOREIGN}"
            raise MalformedError(problem if has_entries else CUT_OR_FOREIGN)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, without copying the whole text. A carriage return ends one too."""
    number = start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        number += 1
        for line in text[start:end].split("\r"):
            yield number, line
        start = end


def _location(name: str) -> Location:
    return Location(Function(name, ""), _KERNEL if name.endswith(_KERNEL_MARK) else None, 0)
