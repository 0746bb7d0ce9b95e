"""Figures, their targets, and the table that shows them."""

from collections.abc import Iterable, Iterator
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


def share(
    row: str, on: str, ours: float, theirs: float, part: int, basis: str, is_bound: bool = False
) -> Figure:
    """The target is ours <= theirs / part. With `is_bound`, theirs is only a lower bound."""
    result = MET if ours * part <= theirs else UNDECIDED if is_bound else MISSED
    figure = f"{'under ' * is_bound}{ours / theirs:.3f}"
    return Figure(row, on, figure, f"at most {1 / part:g}", result, basis)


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
