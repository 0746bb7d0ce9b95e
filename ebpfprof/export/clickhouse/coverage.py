"""Which windows a selection takes in ClickHouse, and the time that they cover."""

import struct

from ebpfprof.export.clickhouse import schema
from ebpfprof.export.clickhouse.condition import Condition
from ebpfprof.export.clickhouse.server import External, Server
from ebpfprof.profile.losses import Losses
from ebpfprof.store.source import Coverage, Selection

_LONGEST_WINDOW_NS = schema.DAY_NS  # over any --interval, since an agent may be stopped meanwhile
_MOST_STEPS = 100_000
_LONGEST_STEP_NS = 10**10


def condition_of(server: Server, tables: schema.Tables, selection: Selection) -> Condition:
    return Condition(selection, _earliest_start(server, tables, selection))


def coverage_of(
    server: Server, tables: schema.Tables, selection: Selection
) -> tuple[Coverage, int]:
    """Of all windows of the agents that have selected samples. Also gives the period."""
    earliest_ns = _earliest_start(server, tables, selection)
    of_agents, agents = "", {}
    if selection.matchers:  # an agent is told by its route
        chosen = Condition(selection, earliest_ns)
        query = f"SELECT DISTINCT route FROM {tables.samples} WHERE {chosen.samples}"
        if not (routes := server.select(query, given=chosen.values)):
            return Coverage(), 0
        of_agents, agents = "AND route IN agents", {"agents": External("number UInt32", routes)}

    # Windows that start in one step are joined, which bounds the answer however many hosts ran.
    step_ns = min((selection.until_ns - selection.since_ns) // _MOST_STEPS + 1, _LONGEST_STEP_NS)
    every = Condition(selection._replace(matchers=()), earliest_ns)
    rows = server.select(
        "SELECT min(start_ns), max(start_ns + duration_ns), max(period) "
        f"FROM {tables.samples} WHERE {every.samples} {of_agents} "
        f"GROUP BY intDiv(start_ns, {step_ns})",
        given=every.values,
        **agents,
    )
    spans = sorted(struct.iter_unpack("<qqq", rows)) or [(0, 0, 0)]
    covered, reached = 0, spans[0][0]
    for start, end, _ in spans:
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)

    kind = selection.kind + schema.LOSS_SUFFIX
    lost = Condition(selection._replace(kind=kind, matchers=()), earliest_ns)
    sums = ", ".join(f"sumIf(weight, service = '{name}')" for name in Losses._fields)
    row = server.select(
        f"SELECT {sums} FROM {tables.samples} FINAL WHERE {lost.samples} {of_agents}",
        given=lost.values,
        **agents,
    )
    losses = Losses(*[count for [count] in struct.iter_unpack("<Q", row)])
    return Coverage(spans[0][0], reached, covered, losses), max(span[2] for span in spans)


def _earliest_start(server: Server, tables: schema.Tables, selection: Selection) -> int:
    """Rows are sorted by their start, so this narrow query spares the wide ones a day of rows."""
    since_ns = selection.since_ns
    at_start = Condition(
        Selection(selection.kind, since_ns, since_ns), since_ns - _LONGEST_WINDOW_NS
    )
    rows = server.select(
        f"SELECT min(start_ns) FROM {tables.samples} WHERE {at_start.samples} GROUP BY kind",
        given=at_start.values,
    )
    return min([since_ns, *[start for [start] in struct.iter_unpack("<q", rows)]])
