"""The call tree. A node is split into its children only if it is heavy enough to be shown."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ebpfprof.profile.model import Profile
from ebpfprof.report.amounts import Gauge
from ebpfprof.report.stacks import named_stacks

_Stacks = list[tuple[tuple[str, ...], int]]
# What leads to a child, and what stands below that: for the last child, and for the others.
_FORKS = (
    (("└─ ", "   "), ("├─ ", "│  "))
    if sys.getfilesystemencoding() == "utf-8"
    else (("`- ", "   "), ("|- ", "|  "))
)
_MAX_INDENT = 300  # characters; beyond it a deep tree would be all margin


class _Node(NamedTuple):
    name: str
    depth: int  # of its children's names in the stacks
    stacks: _Stacks
    total: int


def call_tree(
    profile: Profile, gauge: Gauge, least_share: float, max_depth: int, is_inverted: bool
) -> Iterator[str]:
    """An only child stands right under its parent, so that the margin grows at forks alone."""
    weights: Counter[tuple[str, ...]] = Counter()
    for names, weight in named_stacks(profile):
        weights[tuple(names if is_inverted else reversed(names))] += weight
    least = least_share * gauge.whole
    ending, relatives = ("ends here", "callers") if is_inverted else ("self", "callees")
    yield f"{gauge.heading('total')}  {gauge.heading(ending)}  function, and its {relatives}"

    root = _Node("", 0, [each for each in weights.items() if each[1]], 0)
    pending = [(root, "", "")]
    has_hidden = False
    while pending:
        node, lead, margin = pending.pop()
        own, children = _split(node)
        if node is not root:
            yield f"{gauge.cells(node.total)}  {gauge.cells_or_blank(own)}  {lead}{node.name}"
        # In a difference, gains and losses below a node may cancel out.
        shown = [c for c in children if sum(abs(weight) for _, weight in c.stacks) >= least]
        shown = shown if node.depth < max_depth else []
        has_hidden |= len(shown) < len(children)
        margin = margin[-_MAX_INDENT:]
        for child in reversed(shown):
            branch, below = _FORKS[child is not shown[-1]] if len(shown) > 1 else ("", "")
            pending.append((child, margin + branch, margin + below))
    if has_hidden:
        yield "Lighter or deeper calls are left out: see --min-share and --depth."


def _split(node: _Node) -> tuple[int, list[_Node]]:
    own, depth = 0, node.depth
    groups: dict[str, _Stacks] = {}
    for entry in node.stacks:
        if len(entry[0]) == depth:
            own += entry[1]
        else:
            groups.setdefault(entry[0][depth], []).append(entry)
    children = [
        _Node(name, depth + 1, stacks, sum(weight for _, weight in stacks))
        for name, stacks in groups.items()
    ]
    return own, sorted(children, key=lambda child: (-abs(child.total), child.name))
