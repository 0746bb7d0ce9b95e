"""What the user has chosen to see."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ebpfprof.cli.top.arguments import FUNCTION_ORDERS
from ebpfprof.top.history import History, Scope
from ebpfprof.top.totals import FunctionTotals, ProcessKey, Totals

_MAX_NOTES = 50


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
class View:
    page: Page
    order: str = "share"
    is_reversed: bool = False
    words: str = ""  # the filter
    function: str = ""  # whose calls these are
    cursor: int = 0  # on a page of text, the first line
    followed: object = None  # the key of the row that the cursor was moved to
    first: int = 0  # the first row in sight
    height: int = 1  # how many were in sight when it was last drawn


@dataclass
class Prompt:
    """A line that is being typed, or with `on_yes` a question."""

    label: str
    text: str = ""
    on_change: Callable[[str], None] = lambda text: None
    on_enter: Callable[[str], None] = lambda text: None
    on_tab: Callable[[str], str] = lambda text: text
    on_cancel: Callable[[], None] = lambda: None
    on_yes: Callable[[], None] | None = None


@dataclass
class State:
    live: History
    target: str = ""  # in words
    is_of_waits: bool = False
    hertz: int = 0
    scope: Scope = field(default_factory=lambda: Scope(is_cumulative=False))
    functions: View = field(default_factory=lambda: View(Page.FUNCTIONS, "self"))
    processes: View = field(default_factory=lambda: View(Page.PROCESSES))
    trail: list[View] = field(default_factory=list)  # opened over the functions, the latest last
    paused: History | None = None
    prompt: Prompt | None = None
    message: str = ""  # until the next key
    ending: str = ""  # why sampling has stopped
    notes: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_NOTES))
    output: Callable[[], Sequence[str]] | None = None  # a launched command's
    saved: list[str] = field(default_factory=list)
    wants_to_quit: bool = False

    @property
    def view(self) -> View:
        return self.trail[-1] if self.trail else self.functions

    @property
    def history(self) -> History:
        return self.paused or self.live

    @property
    def sums(self) -> Totals:
        return self.history.sums(self.scope.is_cumulative)

    @property
    def tally(self) -> FunctionTotals:
        return self.sums.of(self.scope.process)

    def narrow(self, process: ProcessKey | None) -> None:
        self.scope = self.scope._replace(process=process)
        self.functions.cursor, self.functions.followed = 0, None

    def end(self, why: str) -> None:
        """Nothing is recent any more."""
        self.ending = why
        if not self.paused:
            self.scope = self.scope._replace(is_cumulative=True)
