"""What each key does to the state. A key is a character, or a name such as "enter"."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ebpfprof.cli.top.rows import place_cursor, rows_of
from ebpfprof.cli.top.saving import ask_where_to_save
from ebpfprof.cli.top.state import ORDERS, Page, Prompt, State, View
from ebpfprof.top.history import Scope
from ebpfprof.top.totals import OTHERS, ProcessKey

_MAX_TRAIL = 100
_MAX_TYPED = 4096


def press(state: State, key: str) -> None:
    state.message = ""
    if state.prompt:
        _type(state, state.prompt, key)
    elif action := _ACTIONS.get(key):
        action(state)


def _type(state: State, prompt: Prompt, key: str) -> None:
    if prompt.on_yes or key == "escape":
        state.prompt = None
        (prompt.on_yes if prompt.on_yes and key in ("y", "Y") else prompt.on_cancel)()
    elif key == "enter":
        state.prompt = None
        prompt.on_enter(prompt.text)
    else:
        if key == "tab":
            prompt.text = prompt.on_tab(prompt.text)
        elif key in ("backspace", "ctrl-u"):
            prompt.text = prompt.text[:-1] if key == "backspace" else ""
        elif len(key) == 1 and key.isprintable():
            prompt.text = (prompt.text + key)[:_MAX_TYPED]
        prompt.on_change(prompt.text)


def _move(state: State, lines: int = 0, pages: int = 0) -> None:
    view = state.view
    step = lines + pages * view.height
    if view.page not in ORDERS:
        view.cursor, view.followed = max(view.cursor + step, 0), None
        return
    rows = rows_of(state, view)
    place_cursor(view, rows)
    view.cursor, view.followed = view.cursor + step, None
    if (row := place_cursor(view, rows)) and view.cursor:  # at the top it stays at the top
        view.followed = row.key


def _open(state: State) -> None:
    view = state.view
    if view.page not in ORDERS or not (row := place_cursor(view, rows_of(state, view))):
        return
    if view.page is not Page.PROCESSES:
        state.trail = [*state.trail[-_MAX_TRAIL:], View(Page.CALLS, function=row.name)]
    elif (process := ProcessKey(row.pid, row.name)) == OTHERS:
        state.message = "Nothing is kept of these but their time."
    else:
        state.narrow(process)
        state.trail.clear()


def _go_back(state: State) -> None:
    if state.view.words:
        _set_filter(state.view, "")
    elif state.trail:
        state.trail.pop()
    else:
        state.narrow(None)


def _switch_tables(state: State) -> None:
    state.trail = [] if state.view is state.processes else [state.processes]


def _show_text(state: State, page: Page) -> None:
    shown = state.view.page
    if shown not in ORDERS:
        state.trail.pop()
    if page is Page.OUTPUT and state.output is None:
        state.message = "There is output only from a command that was launched on this terminal."
    elif page is not shown:
        state.trail.append(View(page, cursor=sys.maxsize if page is Page.OUTPUT else 0))


def _sort(state: State, step: int) -> None:
    view = state.view
    if orders := ORDERS.get(view.page):
        view.order = orders[(orders.index(view.order) + step) % len(orders)]
        view.is_reversed = not view.is_reversed if step == 0 else False
        view.cursor, view.followed = 0, None


def _ask_for_filter(state: State) -> None:
    view = state.view
    if view.page in ORDERS:
        change = partial(_set_filter, view)
        state.prompt = Prompt("Filter", view.words, change, on_cancel=partial(change, view.words))


def _set_filter(view: View, words: str) -> None:
    view.words, view.cursor, view.followed = words, 0, None


def _switch_span(state: State) -> None:
    state.scope = state.scope._replace(is_cumulative=not state.scope.is_cumulative)


def _pause(state: State) -> None:
    state.paused = None if state.paused else state.live.frozen()


def _ask_to_start_afresh(state: State) -> None:
    def start_afresh() -> None:
        state.paused = None
        state.live.clear()

    state.prompt = Prompt("Forget all that has been seen? (y/n)", on_yes=start_afresh)


def _quit(state: State) -> None:
    state.wants_to_quit = True


class Binding(NamedTuple):
    label: str
    meaning: str
    actions: dict[str, Callable[[State], None]]


def _for(keys: str, action: Callable[..., None], **more: object) -> dict[str, Callable[..., None]]:
    return dict.fromkeys(keys.split(","), partial(action, **more))


BINDINGS = (
    Binding(
        "Up Down k j",
        "move; also PgUp, PgDn, Home and End",
        _for("up,k", _move, lines=-1)
        | _for("down,j", _move, lines=1)
        | _for("page-up", _move, pages=-1)
        | _for("page-down", _move, pages=1)
        | _for("home,g", _move, lines=-sys.maxsize)
        | _for("end,G", _move, lines=sys.maxsize),
    ),
    Binding(
        "Enter c", "a function's callers and callees; only this process", _for("enter,c", _open)
    ),
    Binding("Tab", "processes, or functions", _for("tab", _switch_tables)),
    Binding("Esc", "back: from a filter, a page or a process", _for("escape,backspace", _go_back)),
    Binding(
        "Left Right < >",
        "sort by another column",
        _for("left,<", _sort, step=-1) | _for("right,>", _sort, step=1),
    ),
    Binding("r", "reverse the order", _for("r", _sort, step=0)),
    Binding("/", "filter by words of a name or file; !word leaves out", _for("/", _ask_for_filter)),
    Binding("t", "the recent time, or all since the start", _for("t", _switch_span)),
    Binding("Space p", "pause the figures; sampling goes on", _for(" ,p", _pause)),
    Binding("z", "forget all, and start afresh", _for("z", _ask_to_start_afresh)),
    Binding("s", "save the whole profile", _for("s", ask_where_to_save, scope=Scope())),
    Binding(
        "S",
        "save only the time and the process in view",
        _for("S", lambda state: ask_where_to_save(state, state.scope)),
    ),
    Binding("i", "incomplete stacks and losses", _for("i", _show_text, page=Page.DETAILS)),
    Binding("o", "the launched command's output", _for("o", _show_text, page=Page.OUTPUT)),
    Binding("? h", "this help", _for("?,h,f1", _show_text, page=Page.HELP)),
    Binding("q", "quit, and end a launched command", _for("q,Q", _quit)),
)
_ACTIONS = {key: action for binding in BINDINGS for key, action in binding.actions.items()}
