"""Weights in nanoseconds, as lines of text."""

from collections.abc import Iterator, Mapping

from ebpfprof.report.diff import Change
from ebpfprof.report.functions import Files, FunctionWeights
from ebpfprof.text import printable

_NAME_WIDTH = 56  # a longer name stays whole, and pushes its file aside
_UNITS = (("h", 3600e9), ("min", 60e9), ("s", 1e9))


def time_text(nanoseconds: float) -> str:
    if not nanoseconds:
        return "0"
    for unit, size in _UNITS:
        if abs(nanoseconds) >= size * (1 if unit == "s" else 2):
            return f"{nanoseconds / size:,.2f} {unit}"
    return f"{nanoseconds / 1e6:.2f} ms"


def hottest(weights: FunctionWeights, whole: int, by_total: bool, limit: int) -> Iterator[str]:
    order = weights.totals() if by_total else weights.own
    names = sorted(weights.files, key=lambda name: (-order[name], name))
    totals = order if by_total else weights.totals(set(names[:limit]))
    yield f"{'self':>19}  {'total':>19}  function"
    for name, text in _with_files(names[:limit], weights.files):
        own, total = _figures(weights.own[name], whole), _figures(totals[name], whole)
        yield f"{own}  {total}  {text}"
    yield from _more(len(names) - limit)


def ranking(weights: Mapping[str, int], whole: int, title: str, limit: int) -> Iterator[str]:
    names = sorted(weights, key=lambda name: (-weights[name], name))
    yield f"{'time':>11} {'share':>7}  {title}"
    for name in names[:limit]:
        yield f"{_figures(weights[name], whole)}  {name}"
    yield from _more(len(names) - limit)


def grown_and_shrunk(
    changes: list[Change], whole: int, title: str, files: Files, limit: int
) -> Iterator[str]:
    """A change's percentage is of `whole`, the scaled base's total."""
    grown = {change.name: change for change in changes if change.growth > 0}
    shrunk = {change.name: change for change in reversed(changes) if change.growth < 0}
    for verb, group in (("grew", grown), ("shrank", shrunk)):
        yield ""
        yield f"{verb:>8} {'base':>11} {'now':>11}  {title}" if group else f"Nothing {verb}."
        for name, text in _with_files(list(group)[:limit], files):
            change = group[name]
            times = f"{time_text(change.before):>11} {time_text(change.after):>11}"
            yield f"{change.growth / whole:+8.1%} {times}  {text}"
        yield from _more(len(group) - limit)


def _figures(weight: int, whole: int) -> str:
    return f"{time_text(weight):>11} {weight / whole:7.1%}"


def _with_files(names: list[str], files: Files) -> Iterator[tuple[str, str]]:
    width = min(max((len(printable(name)) for name in names), default=0), _NAME_WIDTH)
    for name in names:
        its_files = files.get(name, set())
        origin = f"({len(its_files)} files)" if len(its_files) > 1 else "".join(its_files)
        yield name, f"{printable(name):{width}}  {origin}".rstrip()


def _more(count: int) -> Iterator[str]:
    if count > 0:
        yield f"and {count:,} more"
