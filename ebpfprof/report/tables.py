"""Rankings, as lines of text."""

from collections.abc import Iterator, Mapping

from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import Gauge
from ebpfprof.report.diff import Change
from ebpfprof.report.functions import Files, FunctionWeights
from ebpfprof.report.neighbours import Neighbours
from ebpfprof.text import printable

_NAME_WIDTH = 56  # a longer name stays whole, and pushes its file aside


def heaviest_first(weights: Mapping[str, int]) -> list[str]:
    return sorted(weights, key=lambda name: (-abs(weights[name]), name))


def hottest(weights: FunctionWeights, gauge: Gauge, by_total: bool, limit: int) -> Iterator[str]:
    order = weights.totals() if by_total else weights.own
    names = heaviest_first({name: order[name] for name in weights.files})
    totals = order if by_total else weights.totals(set(names[:limit]))
    yield f"{gauge.heading('self')}  {gauge.heading('total')}  function"
    for name, text in _with_files(names[:limit], weights.files):
        yield f"{gauge.cells(weights.own[name])}  {gauge.cells(totals[name])}  {text}"
    yield from more(len(names) - limit)


def ranking(weights: Mapping[str, int], gauge: Gauge, title: str, limit: int) -> Iterator[str]:
    names = heaviest_first({name: weight for name, weight in weights.items() if weight})
    measure = "time" if nanoseconds_in(gauge.unit) else gauge.unit
    yield f"{measure:>{gauge.width}} {'share':>7}  {title}"
    for name in names[:limit]:
        yield f"{gauge.cells(weights[name])}  {name}"
    yield from more(len(names) - limit)


def calls(name: str, around: Neighbours, gauge: Gauge, limit: int) -> Iterator[str]:
    yield name
    yield f"{gauge.cells(around.total)}  total"
    yield f"{gauge.cells(around.own)}  self"
    for title, weights in (("callers", around.callers), ("callees", around.callees)):
        yield ""
        yield from ranking(weights, gauge, title, limit) if weights else [f"It has no {title}."]


def grown_and_shrunk(
    changes: list[Change], gauge: Gauge, title: str, files: Files, limit: int
) -> Iterator[str]:
    """A change's percentage is of the gauge's whole, the scaled base's total."""
    grown = {change.name: change for change in changes if change.growth > 0}
    shrunk = {change.name: change for change in reversed(changes) if change.growth < 0}
    width = gauge.width
    for verb, group in (("grew", grown), ("shrank", shrunk)):
        yield ""
        heading = f"{verb:>8} {'base':>{width}} {'now':>{width}}  {title}"
        yield heading if group else f"Nothing {verb}."
        for name, text in _with_files(list(group)[:limit], files):
            change = group[name]
            both = f"{gauge.amount(change.before):>{width}} {gauge.amount(change.after):>{width}}"
            yield f"{change.growth / gauge.whole:+8.1%} {both}  {text}"
        yield from more(len(group) - limit)


def more(count: int) -> Iterator[str]:
    if count > 0:
        yield f"and {count:,} more"


def _with_files(names: list[str], files: Files) -> Iterator[tuple[str, str]]:
    width = min(max((len(printable(name)) for name in names), default=0), _NAME_WIDTH)
    for name in names:
        its_files = files.get(name, set())
        origin = f"({len(its_files)} files)" if len(its_files) > 1 else "".join(its_files)
        yield name, f"{printable(name):{width}}  {origin}".rstrip()
