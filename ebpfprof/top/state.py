"""What the user has chosen to see, and the table rows that follow from it."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ebpfprof.top.history import History, Scope
from ebpfprof.top.options import FUNCTION_ORDERS
from ebpfprof.top.totals import FunctionTotals, ProcessKey, Totals

_MAX_WARNINGS = 50


class Page(Enum):
    FUNCTIONS = auto()
    PROCESSES = auto()
    CALLS = auto()
    HELP = auto()
    DETAILS = auto()
    OUTPUT = auto()


# The pages that are tables, and the columns by which each can be sorted.
ORDERS = {
    Page.FUNCTIONS: FUNCTION_ORDERS,
    Page.PROCESSES: ("share", "pid", "name"),
    Page.CALLS: ("share", "name", "file"),
}


@dataclass
class PageView:
    """A page with its order, filter and scroll position."""

    page: Page
    order: str = "share"
    is_reversed: bool = False
    filter_words: str = ""
    function: str = ""  # on the page of callers and callees
    cursor: int = 0  # on a page of text, the first line
    selected_key: object = None  # the key of the row that the cursor was moved to
    first: int = 0  # the first visible row
    height: int = 1  # visible rows at the last redraw


@dataclass
class Prompt:
    """A line of input or, if `on_yes` is set, a yes/no question."""

    label: str
    text: str = ""
    on_change: Callable[[str], None] = lambda text: None
    on_enter: Callable[[str], None] = lambda text: None
    on_tab: Callable[[str], str] = lambda text: text
    on_cancel: Callable[[], None] = lambda: None
    on_yes: Callable[[], None] | None = None


@dataclass
class TopState:
    live: History
    target: str = ""  # its description
    shows_waits: bool = False
    frequency: int = 0
    scope: Scope = field(default_factory=lambda: Scope(is_cumulative=False))
    functions: PageView = field(default_factory=lambda: PageView(Page.FUNCTIONS, "self"))
    processes: PageView = field(default_factory=lambda: PageView(Page.PROCESSES))
    opened: list[PageView] = field(default_factory=list)  # a stack over the functions page
    paused: History | None = None
    prompt: Prompt | None = None
    message: str = ""  # until the next key
    stop_message: str = ""  # why sampling has stopped
    warnings: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_WARNINGS))
    command_output: Callable[[], Sequence[str]] | None = None
    saved: list[str] = field(default_factory=list)
    wants_to_quit: bool = False

    @property
    def view(self) -> PageView:
        return self.opened[-1] if self.opened else self.functions

    @property
    def history(self) -> History:
        return self.paused or self.live

    @property
    def totals(self) -> Totals:
        return self.history.totals(self.scope.is_cumulative)

    @property
    def weights(self) -> FunctionTotals:
        return self.totals.of(self.scope.process)

    def narrow(self, process: ProcessKey | None) -> None:
        self.scope = self.scope._replace(process=process)
        self.functions.cursor, self.functions.selected_key = 0, None

    def mark_stopped(self, message: str) -> None:
        """Switches to the cumulative view, since there will be no recent samples."""
        self.stop_message = message
        if not self.paused:
            self.scope = self.scope._replace(is_cumulative=True)


CALLER, CALLEE = "caller", "callee"


class TableRow(NamedTuple):
    name: str
    location: str  # a function's file, or a process's container or unit
    own: int
    total: int
    pid: int = 0
    role: str = ""

    @property
    def key(self) -> object:
        return self.name, self.pid, self.role


_SORT_KEYS: dict[str, Callable[[TableRow], tuple[object, ...]]] = {
    "self": lambda row: (-row.own, -row.total, row.name),
    "total": lambda row: (-row.total, row.own, row.name),  # a caller before its only callee
    "share": lambda row: (-row.total, row.name, row.pid),
    "name": lambda row: (row.name.casefold(), -row.total),
    "file": lambda row: (row.location.casefold(), -row.own, -row.total, row.name),
    "pid": lambda row: (row.pid, row.name),
}


def rows_of(state: TopState, view: PageView) -> list[TableRow]:
    if view.page is Page.PROCESSES:
        processes = state.totals.processes.items()
        return _filtered_and_sorted(
            view, [TableRow(p.name, t.owner, 0, t.weight, p.pid) for p, t in processes]
        )
    if view.page is Page.FUNCTIONS:
        return _filtered_and_sorted(view, _function_rows(state, state.weights.total))
    callers, callees = state.history.calls(view.function, state.scope)
    return [
        *_filtered_and_sorted(view, _function_rows(state, callers, CALLER)),
        *_filtered_and_sorted(view, _function_rows(state, callees, CALLEE)),
    ]


def place_cursor(view: PageView, rows: list[TableRow]) -> TableRow | None:
    """Keeps the cursor on the selected row as rows move. Returns that row."""
    if view.selected_key is not None:
        found = (index for index, row in enumerate(rows) if row.key == view.selected_key)
        view.cursor = next(found, view.cursor)
    view.cursor = max(min(view.cursor, len(rows) - 1), 0)
    return rows[view.cursor] if rows else None


def file_of(state: TopState, function: str) -> str:
    files = state.totals.files.get(function, ())
    return "(several)" if len(files) > 1 else "".join(files)


def _function_rows(state: TopState, totals: Counter[str], role: str = "") -> list[TableRow]:
    own = state.weights.own
    return [
        TableRow(name, file_of(state, name), own.get(name, 0), total, 0, role)
        for name, total in totals.items()
    ]


def _filtered_and_sorted(view: PageView, rows: Iterable[TableRow]) -> list[TableRow]:
    for word in view.filter_words.casefold().split():
        is_wanted, text = not word.startswith("!"), word.removeprefix("!")
        if text:
            rows = [
                row
                for row in rows
                if (text in f"{row.name} {row.location} {row.pid or ''}".casefold()) == is_wanted
            ]
    return sorted(rows, key=_SORT_KEYS[view.order], reverse=view.is_reversed)
