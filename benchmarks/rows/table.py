"""Figures, their targets, and the table that shows them."""

import subprocess
import sys
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

MET, MISSED, UNDECIDED, FAILED = "met", "MISSED", "undecided", "FAILED"


class Figure(NamedTuple):
    row: str
    on: str
    figure: str
    target: str
    verdict: str  # empty where there is no target
    basis: str  # the measurements behind the figure


def verdict(is_met: bool) -> str:
    return MET if is_met else MISSED


def verdict_within(value: float, error: float, limit: float) -> str:
    return verdict(value < limit) if abs(value - limit) > error else UNDECIDED


def at_most(
    row: str, on: str, values: list[float], limit: float, form: str, basis: str = ""
) -> Figure:
    """The median of the rounds' values, against its limit. `form` formats a value."""
    middle, spread = median(values), f"{form.format(min(values))} to {form.format(max(values))}"
    basis = "; ".join(filter(None, [spread * (len(values) > 1), basis]))
    target = f"at most {form.format(limit)}"
    return Figure(row, on, form.format(middle), target, verdict(middle <= limit), basis)


def or_failure(row: str, on: str, figures: Iterable[Figure]) -> Iterator[Figure]:
    """A failure is shown in the table, so that the other measurements still run."""
    try:
        yield from figures
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        yield Figure(row, on, "", "", FAILED, "see standard error")


def lines(figures: list[Figure]) -> Iterator[str]:
    """Markdown that lines up in a terminal too, with each row's figures together."""
    rows = list(dict.fromkeys(figure.row for figure in figures))
    cells: list[Iterable[str]] = [("", "on", "figure", "target", "", "from")]
    for row in rows:
        group = [figure for figure in figures if figure.row == row]
        cells += [group[0], *(figure._replace(row="") for figure in group[1:])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = len("from")
    cells.insert(1, ["-" * width for width in widths])
    for line in cells:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"
    verdicts = [figure.verdict for figure in figures]
    counts = (f"{verdicts.count(each)} {each.lower()}" for each in (MET, MISSED, UNDECIDED))
    yield f"\nTargets: {', '.join(counts)}."
