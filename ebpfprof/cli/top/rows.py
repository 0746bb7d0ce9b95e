"""The rows of each table, filtered and in order, and the cursor's place among them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ebpfprof.cli.top.state import Page, State, View

CALLER, CALLEE = "caller", "callee"


class Row(NamedTuple):
    name: str
    place: str  # a function's file, or a process's container or unit
    own: int
    total: int
    pid: int = 0
    role: str = ""

    @property
    def key(self) -> object:
        return self.name, self.pid, self.role


_SORT_KEYS: dict[str, Callable[[Row], tuple[object, ...]]] = {
    "self": lambda row: (-row.own, -row.total, row.name),
    "total": lambda row: (-row.total, row.own, row.name),  # a caller before its only callee
    "share": lambda row: (-row.total, row.name, row.pid),
    "name": lambda row: (row.name.casefold(), -row.total),
    "file": lambda row: (row.place.casefold(), -row.own, -row.total, row.name),
    "pid": lambda row: (row.pid, row.name),
}


def rows_of(state: State, view: View) -> list[Row]:
    if view.page is Page.PROCESSES:
        tallies = state.sums.processes.items()
        return _arranged(view, [Row(p.name, t.owner, 0, t.weight, p.pid) for p, t in tallies])
    if view.page is Page.FUNCTIONS:
        return _arranged(view, _function_rows(state, state.tally.total))
    callers, callees = state.history.calls(view.function, state.scope)
    return [
        *_arranged(view, _function_rows(state, callers, CALLER)),
        *_arranged(view, _function_rows(state, callees, CALLEE)),
    ]


def place_cursor(view: View, rows: list[Row]) -> Row | None:
    """It stays on the row that it was moved to, wherever that has gone."""
    if view.followed is not None:
        found = (index for index, row in enumerate(rows) if row.key == view.followed)
        view.cursor = next(found, view.cursor)
    view.cursor = max(min(view.cursor, len(rows) - 1), 0)
    return rows[view.cursor] if rows else None


def file_of(state: State, function: str) -> str:
    files = state.sums.files.get(function, ())
    return "(several)" if len(files) > 1 else "".join(files)


def _function_rows(state: State, totals: Counter[str], role: str = "") -> list[Row]:
    own = state.tally.own
    return [
        Row(name, file_of(state, name), own.get(name, 0), total, 0, role)
        for name, total in totals.items()
    ]


def _arranged(view: View, rows: Iterable[Row]) -> list[Row]:
    for word in view.words.casefold().split():
        is_wanted, text = not word.startswith("!"), word.removeprefix("!")
        if text:
            rows = [
                row
                for row in rows
                if (text in f"{row.name} {row.place} {row.pid or ''}".casefold()) == is_wanted
            ]
    return sorted(rows, key=_SORT_KEYS[view.order], reverse=view.is_reversed)
