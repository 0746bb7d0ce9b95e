"""The hottest source lines, and source listings with each line's weight."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.fs import open_regular
from ebpfprof.profile.model import Location, Profile
from ebpfprof.profile.stacks import lines_of
from ebpfprof.report.amounts import WeightFormat
from ebpfprof.report.tables import more
from ebpfprof.report.weights import Weights

MAX_SOURCE_BYTES = 64 << 20

_CONTEXT = 4  # lines around each that has weight
_MAX_LINE_LENGTH = 300


class SourceLine(NamedTuple):
    function: str
    file: str
    number: int  # 0 if unknown


def hottest_lines(
    profile: Profile, style: WeightFormat, by_total: bool, limit: int
) -> Iterator[str]:
    weights = Weights(profile, _source_lines)
    order = weights.totals() if by_total else weights.own
    lines = sorted((at for at in order if order[at]), key=lambda at: (-abs(order[at]), at))
    totals = order if by_total else weights.totals(set(lines[:limit]).__contains__)
    yield f"{style.heading('self')}  {style.heading('total')}  line"
    for at in lines[:limit]:
        place = f"{at.file}:{at.number}" if at.number else at.file
        cells = f"{style.cells(weights.own[at])}  {style.cells(totals[at])}"
        yield f"{cells}  {at.function}  {place}".rstrip()
    yield from more(len(lines) - limit)


def annotated(
    profile: Profile, function: str, style: WeightFormat, folders: Sequence[str]
) -> Iterator[str]:
    weights = Weights(profile, _source_lines)
    frames = [at for location in weights.locations for at in lines_of(location)]
    starts = {
        at.function.file: at.function.start_line for at in frames if at.function.name == function
    }
    totals = weights.totals(lambda at: at.function == function)
    if not any(at.number for at in totals):
        yield f"{function} has no source lines. They take a build with -g, or its --debug-dir."
        yield "An agent records them only with --inline."
        return
    for index, file in enumerate(sorted({at.file for at in totals})):
        numbers = {at.number for at in totals if at.file == file}
        source = _find(file, folders)
        yield from [""] * bool(index)
        yield f"{function}  {source.path if source else file}".rstrip()
        if warning := file and _source_warning(source, max(numbers), profile):
            yield warning
        yield f"{style.heading('self')}  {style.heading('total')}  {'line':>6}"
        for number, text in _excerpt(source.lines if source else [], numbers, starts[file]):
            at = SourceLine(function, file, -1 if number is None else number)
            own, total = map(style.cells_or_blank, (weights.own[at], totals[at]))
            label = "..." if number is None else number or "?"
            yield f"{own}  {total}  {label:>6}  {text}".rstrip()


def _source_lines(location: Location) -> list[SourceLine]:
    return [SourceLine(at.function.name, at.function.file, at.number) for at in lines_of(location)]


class _SourceFile(NamedTuple):
    path: str
    lines: list[str]
    written_at_ns: int


def _find(file: str, folders: Sequence[str]) -> _SourceFile | None:
    """Tries ever shorter tails of the path in each folder, and then the path itself."""
    parts = [part for part in os.path.normpath(file).split("/") if part not in ("", "..")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    for path in [*(os.path.join(folder, tail) for tail in tails for folder in folders), file]:
        if (fd := open_regular(path)) is not None:
            with (
                suppress(OSError),
                open(fd, encoding="utf-8-sig", errors="backslashreplace") as text,
            ):
                status = os.fstat(fd)
                if 0 < status.st_size <= MAX_SOURCE_BYTES:  # files in /proc have size 0
                    return _SourceFile(path, text.readlines(), status.st_mtime_ns)
    return None


def _source_warning(source: _SourceFile | None, last_line: int, profile: Profile) -> str:
    if source is None:
        return "The file was not found: give --source-dir the folder that has it."
    if last_line > len(source.lines):
        return "The file is too short to be the one that was profiled."
    if profile.time_ns and source.written_at_ns > profile.time_ns + profile.duration_ns:
        return "The file is newer than the profile, so its lines may have moved."
    return ""


def _excerpt(lines: list[str], numbers: set[int], start: int) -> Iterator[tuple[int | None, str]]:
    """Yields line numbers with their text, and None for a gap."""
    near = {n + step for n in {*numbers, start} if n for step in range(-_CONTEXT, _CONTEXT + 1)}
    first = start if 0 < start <= min(numbers - {0}, default=0) else 1
    previous, last = 0, max(numbers)
    for number in sorted(numbers | {n for n in near if first <= n <= len(lines)}):
        if lines and previous and number > previous + 1:
            yield None, ""
        text = lines[number - 1] if 0 < number <= len(lines) else ""
        yield number, text.rstrip().expandtabs(4)[:_MAX_LINE_LENGTH]
        if number >= last and text.startswith("}"):  # most likely the function's end
            return
        previous = number
