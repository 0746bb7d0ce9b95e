"""Formats rankings and the call tree as lines of text."""

import sys
from collections.abc import Iterator, Mapping

from ebpfprof.profile.model import Profile
from ebpfprof.profile.units import nanoseconds_in
from ebpfprof.report.amounts import WeightFormat
from ebpfprof.report.diff import Change
from ebpfprof.report.weights import CallersAndCallees, CallNode, FilesByFunction, FunctionWeights
from ebpfprof.text import printable

_NAME_WIDTH = 56  # a longer name is not cut, and shifts the next column
# The prefix of a child and of the lines below it: for the last child, and for the others.
_BRANCHES = (
    (("└─ ", "   "), ("├─ ", "│  "))
    if sys.getfilesystemencoding() == "utf-8"
    else (("`- ", "   "), ("|- ", "|  "))
)
_MAX_INDENT = 300  # characters; more would leave no room for names


def heaviest_first(weights: Mapping[str, int]) -> list[str]:
    return sorted(weights, key=lambda name: (-abs(weights[name]), name))


def hottest(
    weights: FunctionWeights, style: WeightFormat, by_total: bool, limit: int
) -> Iterator[str]:
    order = weights.totals() if by_total else weights.own
    names = heaviest_first({name: order[name] for name in weights.files})
    totals = order if by_total else weights.totals(set(names[:limit]).__contains__)
    yield f"{style.heading('self')}  {style.heading('total')}  function"
    for name, text in _with_files(names[:limit], weights.files):
        yield f"{style.cells(weights.own[name])}  {style.cells(totals[name])}  {text}"
    yield from more(len(names) - limit)


def ranking(
    weights: Mapping[str, int], style: WeightFormat, title: str, limit: int
) -> Iterator[str]:
    names = heaviest_first({name: weight for name, weight in weights.items() if weight})
    measure = "time" if nanoseconds_in(style.unit) else style.unit
    yield f"{measure:>{style.width}} {'share':>7}  {title}"
    for name in names[:limit]:
        yield f"{style.cells(weights[name])}  {name}"
    yield from more(len(names) - limit)


def calls(
    name: str, neighbours: CallersAndCallees, style: WeightFormat, limit: int
) -> Iterator[str]:
    yield name
    yield f"{style.cells(neighbours.total)}  total"
    yield f"{style.cells(neighbours.own)}  self"
    for title, weights in (("callers", neighbours.callers), ("callees", neighbours.callees)):
        yield ""
        yield from ranking(weights, style, title, limit) if weights else [f"It has no {title}."]


def grown_and_shrunk(
    changes: list[Change], style: WeightFormat, title: str, files: FilesByFunction, limit: int
) -> Iterator[str]:
    """Percentages are relative to `style.whole`, the scaled total of the base."""
    grown = {change.name: change for change in changes if change.growth > 0}
    shrunk = {change.name: change for change in reversed(changes) if change.growth < 0}
    width = style.width
    for verb, group in (("grew", grown), ("shrank", shrunk)):
        yield ""
        heading = f"{verb:>8} {'base':>{width}} {'now':>{width}}  {title}"
        yield heading if group else f"Nothing {verb}."
        for name, text in _with_files(list(group)[:limit], files):
            change = group[name]
            both = f"{style.amount(change.before):>{width}} {style.amount(change.after):>{width}}"
            yield f"{change.growth / style.whole:+8.1%} {both}  {text}"
        yield from more(len(group) - limit)


def more(count: int) -> Iterator[str]:
    if count > 0:
        yield f"and {count:,} more"


def _with_files(names: list[str], files: FilesByFunction) -> Iterator[tuple[str, str]]:
    width = min(max((len(printable(name)) for name in names), default=0), _NAME_WIDTH)
    for name in names:
        its_files = files.get(name, set())
        origin = f"({len(its_files)} files)" if len(its_files) > 1 else "".join(its_files)
        yield name, f"{printable(name):{width}}  {origin}".rstrip()


def call_tree(
    profile: Profile, style: WeightFormat, min_share: float, max_depth: int, is_inverted: bool
) -> Iterator[str]:
    """Indents only where the tree branches, and expands only the nodes that it shows."""
    min_weight = min_share * style.whole
    ending, relatives = ("ends here", "callers") if is_inverted else ("self", "callees")
    yield f"{style.heading('total')}  {style.heading(ending)}  function, and its {relatives}"

    root = CallNode.root_of(profile, is_inverted)
    pending = [(root, "", "")]
    has_hidden = False
    while pending:
        node, lead, margin = pending.pop()
        if node is not root:
            yield f"{style.cells(node.total)}  {style.cells_or_blank(node.own)}  {lead}{node.name}"
        children = node.children()
        shown = [c for c in children if c.magnitude >= min_weight] if node.depth < max_depth else []
        shown.sort(key=lambda child: (-abs(child.total), child.name))
        has_hidden |= len(shown) < len(children)
        margin = margin[-_MAX_INDENT:]
        for child in reversed(shown):
            branch, below = _BRANCHES[child is not shown[-1]] if len(shown) > 1 else ("", "")
            pending.append((child, margin + branch, margin + below))
    if has_hidden:
        yield "Lighter or deeper calls are left out: see --min-share and --depth."
