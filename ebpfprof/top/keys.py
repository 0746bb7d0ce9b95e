"""What each key does to the state. A key is a character, or a name such as "enter"."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.output import write_whole
from ebpfprof.profile.formats import FORMATS
from ebpfprof.profile.model import Profile
from ebpfprof.report.unique_names import encode_file
from ebpfprof.top.history import Scope
from ebpfprof.top.state import ORDERS, Page, PageView, Prompt, TopState, place_cursor, rows_of
from ebpfprof.top.totals import OTHERS, ProcessKey

_MAX_OPENED = 100
_MAX_TYPED = 4096


def press(state: TopState, key: str) -> None:
    state.message = ""
    if state.prompt:
        _type(state, state.prompt, key)
    elif action := _ACTIONS.get(key):
        action(state)


def _type(state: TopState, prompt: Prompt, key: str) -> None:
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


def _move(state: TopState, lines: int = 0, pages: int = 0) -> None:
    view = state.view
    step = lines + pages * view.height
    if view.page not in ORDERS:
        view.cursor, view.selected_key = max(view.cursor + step, 0), None
        return
    rows = rows_of(state, view)
    place_cursor(view, rows)
    view.cursor, view.selected_key = view.cursor + step, None
    if (row := place_cursor(view, rows)) and view.cursor:  # a cursor on the first row stays there
        view.selected_key = row.key


def _open(state: TopState) -> None:
    view = state.view
    if view.page not in ORDERS or not (row := place_cursor(view, rows_of(state, view))):
        return
    if view.page is not Page.PROCESSES:
        state.opened = [*state.opened[-_MAX_OPENED:], PageView(Page.CALLS, function=row.name)]
    elif (process := ProcessKey(row.pid, row.name)) == OTHERS:
        state.message = "Only the total time of these processes is kept."
    else:
        state.narrow(process)
        state.opened.clear()


def _go_back(state: TopState) -> None:
    if state.view.filter_words:
        _set_filter(state.view, "")
    elif state.opened:
        state.opened.pop()
    else:
        state.narrow(None)


def _switch_tables(state: TopState) -> None:
    state.opened = [] if state.view is state.processes else [state.processes]


def _show_text(state: TopState, page: Page) -> None:
    shown = state.view.page
    if shown not in ORDERS:
        state.opened.pop()
    if page is Page.OUTPUT and state.command_output is None:
        state.message = "There is no output: top has not launched a command on this terminal."
    elif page is not shown:
        state.opened.append(PageView(page, cursor=sys.maxsize if page is Page.OUTPUT else 0))


def _sort(state: TopState, step: int) -> None:
    view = state.view
    if orders := ORDERS.get(view.page):
        view.order = orders[(orders.index(view.order) + step) % len(orders)]
        view.is_reversed = not view.is_reversed if step == 0 else False
        view.cursor, view.selected_key = 0, None


def _ask_for_filter(state: TopState) -> None:
    view = state.view
    if view.page in ORDERS:
        change = partial(_set_filter, view)
        state.prompt = Prompt(
            "Filter", view.filter_words, change, on_cancel=partial(change, view.filter_words)
        )


def _set_filter(view: PageView, words: str) -> None:
    view.filter_words, view.cursor, view.selected_key = words, 0, None


def _toggle_cumulative(state: TopState) -> None:
    state.scope = state.scope._replace(is_cumulative=not state.scope.is_cumulative)


def _pause(state: TopState) -> None:
    state.paused = None if state.paused else state.live.frozen()


def _ask_to_clear(state: TopState) -> None:
    def clear() -> None:
        state.paused = None
        state.live.clear()

    state.prompt = Prompt("Discard all samples? (y/n)", on_yes=clear)


def _quit(state: TopState) -> None:
    state.wants_to_quit = True


def _ask_where_to_save(state: TopState, scope: Scope) -> None:
    """Takes the profile now, so that it does not change while the user types."""
    if profile := state.history.profile(scope):
        _ask_for_path(state, profile, _free_name())
    else:
        state.message = "There is nothing to save yet."


def _ask_for_path(state: TopState, profile: Profile, name: str) -> None:
    label = f"Save {profile.duration_ns / 1e9:,.1f} s as (Tab: format)"
    state.prompt = Prompt(
        label, name, on_enter=partial(_confirm_path, state, profile), on_tab=_next_format
    )


def _confirm_path(state: TopState, profile: Profile, name: str) -> None:
    path = os.path.expanduser(name.strip())
    if path and os.path.lexists(path):
        state.prompt = Prompt(
            f"Overwrite? (y/n) {path} exists",
            on_yes=partial(_save, state, profile, path),
            on_cancel=partial(_ask_for_path, state, profile, name),
        )
    elif path:
        _save(state, profile, path)


def _save(state: TopState, profile: Profile, path: str) -> None:
    try:
        write_whole(path, encode_file(profile, path))
    except ProfilerError as error:
        state.message = str(error)
        _ask_for_path(state, profile, path)
    else:
        state.message = f"Wrote {path}."
        state.saved.append(path)


def _free_name() -> str:
    names = (f"profile{f'-{number}' * (number > 1)}.pb.gz" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _next_format(name: str) -> str:
    endings = list(FORMATS)
    for ending, following in zip(endings, endings[1:] + endings[:1], strict=True):
        if name.endswith(ending):
            return name.removesuffix(ending) + following
    return name + endings[0]


class KeyBinding(NamedTuple):
    label: str
    meaning: str
    actions: dict[str, Callable[[TopState], None]]


def _bind(keys: str, action: Callable[..., None], **more: object) -> dict[str, Callable[..., None]]:
    return dict.fromkeys(keys.split(","), partial(action, **more))


BINDINGS = (
    KeyBinding(
        "Up Down k j",
        "move; also PgUp, PgDn, Home and End",
        _bind("up,k", _move, lines=-1)
        | _bind("down,j", _move, lines=1)
        | _bind("page-up", _move, pages=-1)
        | _bind("page-down", _move, pages=1)
        | _bind("home,g", _move, lines=-sys.maxsize)
        | _bind("end,G", _move, lines=sys.maxsize),
    ),
    KeyBinding(
        "Enter c",
        "show a function's callers and callees, or only one process",
        _bind("enter,c", _open),
    ),
    KeyBinding("Tab", "switch between processes and functions", _bind("tab", _switch_tables)),
    KeyBinding("Esc", "leave a filter, a page or a process", _bind("escape,backspace", _go_back)),
    KeyBinding(
        "Left Right < >",
        "sort by another column",
        _bind("left,<", _sort, step=-1) | _bind("right,>", _sort, step=1),
    ),
    KeyBinding("r", "reverse the order", _bind("r", _sort, step=0)),
    KeyBinding(
        "/", "filter by words of a name or file; !word excludes", _bind("/", _ask_for_filter)
    ),
    KeyBinding("t", "switch between recent and all samples", _bind("t", _toggle_cumulative)),
    KeyBinding("Space p", "freeze the display; sampling continues", _bind(" ,p", _pause)),
    KeyBinding("z", "discard all samples", _bind("z", _ask_to_clear)),
    KeyBinding("s", "save the whole profile", _bind("s", _ask_where_to_save, scope=Scope())),
    KeyBinding(
        "S",
        "save only the time and the process in view",
        _bind("S", lambda state: _ask_where_to_save(state, state.scope)),
    ),
    KeyBinding("i", "incomplete stacks and losses", _bind("i", _show_text, page=Page.DETAILS)),
    KeyBinding("o", "the launched command's output", _bind("o", _show_text, page=Page.OUTPUT)),
    KeyBinding("? h", "this help", _bind("?,h,f1", _show_text, page=Page.HELP)),
    KeyBinding("q", "quit, and end a launched command", _bind("q,Q", _quit)),
)
_ACTIONS = {key: action for binding in BINDINGS for key, action in binding.actions.items()}
