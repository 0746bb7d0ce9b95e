"""Lays out the screen and the plain tables, as lines of styled text."""

import codecs
import textwrap
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from ebpfprof.report.amounts import time_text
from ebpfprof.session.statistics import loss_warnings
from ebpfprof.text import printable
from ebpfprof.top.keys import BINDINGS
from ebpfprof.top.state import (
    ORDERS,
    Page,
    PageView,
    Prompt,
    TableRow,
    TopState,
    file_of,
    place_cursor,
    rows_of,
)
from ebpfprof.unwind.outcome import ADVICE, Outcome

_BUSIEST = 5
_NAME_LINES = 3
_HINTS = {
    Page.FUNCTIONS: "Enter callers,Tab processes,<> sort,/ filter,t time,p pause,s save",
    Page.PROCESSES: "Enter only this,Tab functions,<> sort,/ filter,t time,p pause",
    Page.CALLS: "Enter follow,Esc back,<> sort,/ filter,t time,p pause",
}
_GAP = 2
_BAR_WIDTH = 10
_PLAIN_NAME_WIDTH = 56  # a longer name shifts its file to the right


class Style(Enum):
    PLAIN = auto()
    STRONG = auto()
    FAINT = auto()
    HEADING = auto()
    SORTED = auto()
    SELECTED = auto()
    BAR = auto()
    KERNEL = auto()
    WARNING = auto()
    ALERT = auto()


class TextSpan(NamedTuple):
    text: str
    style: Style = Style.PLAIN


StyledLine = list[TextSpan]


class Charset:
    """The characters that a terminal can show. Others are escaped."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        is_unicode = codecs.lookup(encoding).name == "utf-8"
        self.full, self.light, self.down, self.up, self.more = "█░▼▲…" if is_unicode else "#-v^~"

    def text(self, raw: str) -> str:
        return printable(raw).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def cut(self, text: str, width: int) -> str:
        """Shortens a result of `text` to `width` cells, with an ellipsis."""
        if width_of(text[: 4 * width + 1]) <= width and len(text) <= 4 * width:
            return text
        return head(text, width - 1) + self.more if width > 0 else ""


def width_of(text: str) -> int:
    """In terminal cells."""
    return len(text) if text.isascii() else sum(map(_cells, text))


def head(text: str, width: int) -> str:
    """The prefix that fits in `width` cells. Long runs of combining marks are cut too."""
    text = text[: 4 * max(width, 0)]
    if text.isascii():
        return text[:width]
    for index, character in enumerate(text):
        width -= _cells(character)
        if width < 0:
            return text[:index]
    return text


def _padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me") or "\u1160" <= character <= "\u11ff":
        return 0  # marks, and the vowels and finals that join a Hangul syllable
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


class ScreenLayout:
    """Drawing changes only a view's cursor and scroll position, to keep them in range."""

    def __init__(self, state: TopState, charset: Charset, width: int, height: int) -> None:
        self._state, self._charset, self._width, self._height = state, charset, width, height

    def lines(self) -> list[StyledLine]:
        """One for each screen line. On a small screen, table rows have priority."""
        state, height = self._state, self._height
        top = [self._title(), _health_line(state), self._status_line()][: max(height - 3, 0) // 2]
        bottom = [[self._span(state.message, Style.WARNING)]] if state.message else []
        if state.prompt:
            bottom.append(self._prompt(state.prompt))
        elif not bottom and height > 4:
            bottom.append(self._hints())
        room = max(height - len(top) - len(bottom), 0)
        body = (self._tables(room) if state.view.page in ORDERS else self._text(room))[:room]
        return [*top, *body, *[[]] * (room - len(body)), *bottom][-height:]

    def _title(self) -> StyledLine:
        state = self._state
        right = [TextSpan(f" {_time_span_text(state)}", Style.STRONG)]
        if self._width >= 60:
            right.append(TextSpan(f" at {state.frequency} Hz", Style.FAINT))
        if state.paused:
            right.insert(0, TextSpan(" PAUSED ", Style.ALERT))
        left = [TextSpan("ebpfprof top  ", Style.STRONG)] if self._width >= 50 else []
        room = self._width - sum(len(span.text) for span in left + right)
        target = self._charset.cut(self._charset.text(state.target), room)
        return [*left, TextSpan(_padded(target, room)), *right]

    def _status_line(self) -> StyledLine:
        state, line = self._state, []
        if state.stop_message:
            line.append(self._span(f"{state.stop_message}  ", Style.WARNING))
        if process := state.scope.process:
            line.append(self._span(f"Only {process.name} ({process.pid})  ", Style.BAR))
        if state.view.filter_words:
            line.append(self._span(f"Filter: {state.view.filter_words}", Style.BAR))
        return line

    def _tables(self, room: int) -> list[StyledLine]:
        state, view, above = self._state, self._state.view, []
        if view.page is Page.CALLS and room > 5:
            above = self._function_header(view.function, _NAME_LINES if room > 10 else 1)
        elif view.page is Page.FUNCTIONS and not state.scope.process:
            # Sized by all processes so far, so that the height does not jump.
            known = len(state.history.totals(is_cumulative=True).processes)
            if count := min(known, _BUSIEST, max(room - 8, 0) // 3):
                rows = rows_of(state, busiest := PageView(Page.PROCESSES))[:count]
                table = _TableFormatter(state, busiest, rows, self._charset, self._width)
                above = [table.heading(), *map(table.line, rows), *[[]] * (count + 1 - len(rows))]
        return above + self._table(view, room - len(above))

    def _table(self, view: PageView, room: int) -> list[StyledLine]:
        rows = rows_of(self._state, view)
        table = _TableFormatter(self._state, view, rows, self._charset, self._width)
        heading = [table.heading()] if room > 1 else []
        if not (selected := place_cursor(view, rows)):
            return [*heading, [TextSpan(_why_empty(self._state), Style.FAINT)]]
        view.height = height = max(room - len(heading), 1)
        first = min(view.first, view.cursor, max(len(rows) - height, 0))
        view.first = first = max(first, view.cursor - height + 1)
        return heading + [table.line(row, row is selected) for row in rows[first : first + height]]

    def _function_header(self, function: str, most_lines: int) -> list[StyledLine]:
        name, lines = self._charset.text(function), list[str]()
        while len(lines) < most_lines - 1 and (part := head(name, self._width)) not in ("", name):
            lines.append(part)
            name = name[len(part) :]
        lines.append(self._charset.cut(name, self._width))
        weights = self._state.weights
        own, total = (
            each[function] / (weights.weight or 1) for each in (weights.own, weights.total)
        )
        figures = f"self {own:.1%}, total {total:.1%}  {file_of(self._state, function)}"
        return [*([TextSpan(line, Style.STRONG)] for line in lines), [self._span(figures)]]

    def _text(self, room: int) -> list[StyledLine]:
        state, view = self._state, self._state.view
        if view.page is Page.OUTPUT and state.command_output:
            lines = list(state.command_output()) or ["The command has printed nothing."]
        else:
            text = _help_text(state) if view.page is Page.HELP else _details(state)
            lines = self._wrapped(text)
        last = max(len(lines) - room, 0)
        if view.page is Page.OUTPUT and (view.cursor >= last or view.selected_key):
            view.cursor, view.selected_key = last, True  # follows new output
        view.cursor, view.height = min(view.cursor, last), room
        return [[self._span(line)] for line in lines[view.cursor : view.cursor + room]]

    def _wrapped(self, text: Iterable[str]) -> list[str]:
        width = max(self._width, 10)
        return [part for line in text for part in textwrap.wrap(line, width) or [""]]

    def _prompt(self, prompt: Prompt) -> StyledLine:
        if prompt.on_yes:
            return [self._span(prompt.label, Style.ALERT)]
        label = head(f"{prompt.label}: ", self._width * 2 // 3)
        tail = head(self._charset.text(prompt.text)[::-1], self._width - len(label) - 1)[::-1]
        return [TextSpan(label, Style.STRONG), TextSpan(tail), TextSpan(" ", Style.SELECTED)]

    def _hints(self) -> StyledLine:
        hints = _HINTS.get(self._state.view.page, "Esc back").split(",")
        always = ["? help", "q quit"]
        while hints and len("  ".join(hints + always)) > self._width:
            hints.pop()
        line: StyledLine = []
        for key, _, meaning in (hint.partition(" ") for hint in hints + always):
            line += [TextSpan(key, Style.STRONG), TextSpan(f" {meaning}  ", Style.FAINT)]
        return line

    def _span(self, raw: str, style: Style = Style.PLAIN) -> TextSpan:
        return TextSpan(self._charset.text(raw), style)


class _Column(NamedTuple):
    title: str
    width: int
    text: Callable[[TableRow], str]
    order: str = ""
    shown_from: int = 0  # the least terminal width
    style: Style = Style.PLAIN


class _TableFormatter:
    """Formats figures, a name and a location. Without `width`, there are no cuts and no bars."""

    def __init__(
        self,
        state: TopState,
        view: PageView,
        rows: list[TableRow],
        charset: Charset,
        width: int | None,
    ) -> None:
        self._view, self._charset, self._has_width = view, charset, width is not None
        lists_processes = view.page is Page.PROCESSES
        self._whole = (state.totals.overall if lists_processes else state.weights).weight or 1
        self._titles = ("PROCESS", "UNIT") if lists_processes else ("FUNCTION", "FILE")
        self._columns = [
            column
            for column in self._all_columns(state)
            if (column.style is not Style.BAR if width is None else width >= column.shown_from)
        ]
        self._location_width = max((len(row.location) for row in rows), default=0)
        if width is None:
            longest = max((width_of(charset.text(row.name)) for row in rows), default=0)
            self._name_width = min(max(longest, len(self._titles[0])), _PLAIN_NAME_WIDTH)
        else:  # these widths depend only on the terminal, so that columns stay put
            room = width - sum(column.width + _GAP for column in self._columns)
            has_locations = room >= 36 and (self._location_width or not lists_processes)
            self._location_width = min(room // 3, 28) if has_locations else 0
            self._name_width = room - (self._location_width + _GAP if has_locations else 0)

    def heading(self) -> StyledLine:
        cells = [(self._title(c.title, c.order).rjust(c.width), c.order) for c in self._columns]
        cells.append((self._title(self._titles[0], "name").ljust(self._name_width), "name"))
        if self._location_width:
            cells.append((self._title(self._titles[1], "file").ljust(self._location_width), "file"))
        line: StyledLine = []
        for text, order in cells:
            style = Style.SORTED if order == self._view.order else Style.HEADING
            line += [TextSpan(text, style), TextSpan(" " * _GAP, Style.HEADING)]
        return line

    def line(self, row: TableRow, is_selected: bool = False) -> StyledLine:
        line = [TextSpan(c.text(row).rjust(c.width) + " " * _GAP, c.style) for c in self._columns]
        line.append(TextSpan(self._fitted(row.name, self._name_width) + " " * _GAP, _style_of(row)))
        line.append(TextSpan(self._fitted(row.location, self._location_width), Style.FAINT))
        return [TextSpan(span.text, Style.SELECTED) for span in line] if is_selected else line

    def _all_columns(self, state: TopState) -> list[_Column]:
        own, total = attrgetter("own"), attrgetter("total")

        def time_column(weight: Callable[[TableRow], int], shown_from: int) -> _Column:
            return _Column("TIME", 10, lambda row: _time_text(weight(row)), "", shown_from)

        def bar(own: Callable[[TableRow], int]) -> _Column:
            return _Column("", _BAR_WIDTH, lambda r: self._bar(own(r), r.total), "", 72, Style.BAR)

        if self._view.page is Page.FUNCTIONS:
            return [
                _Column("SELF", 6, lambda row: self._share(row.own), "self"),
                time_column(own, 100),
                _Column("TOTAL", 6, lambda row: self._share(row.total), "total", 28),
                time_column(total, 120),
                bar(own),
            ]
        share = _Column("SHARE", 6, lambda row: self._share(row.total), "share")
        if self._view.page is Page.CALLS:
            role = _Column("", 6, lambda row: row.role, style=Style.FAINT)
            return [role, share, time_column(total, 100), bar(total)]
        title, duration_ns = "WAIT" if state.shows_waits else "CPU", state.totals.duration_ns or 1
        load = _Column(title, 6, lambda row: _load_text(state, row.total / duration_ns), "", 40)
        pid = _Column("PID", 7, lambda row: str(row.pid or ""), "pid", 24)
        return [share, time_column(total, 100), load, bar(total), pid]

    def _title(self, title: str, order: str) -> str:
        if order != self._view.order or not self._has_width:
            return title
        descends = (order in ("self", "total", "share")) != self._view.is_reversed
        return title + (self._charset.down if descends else self._charset.up)

    def _share(self, weight: int) -> str:
        return f"{weight / self._whole:.1%}" if weight else "-"

    def _bar(self, own: int, total: int) -> str:
        full, reach = (round(_BAR_WIDTH * weight / self._whole) for weight in (own, total))
        drawn = self._charset.full * full + self._charset.light * (reach - full)
        return drawn[:_BAR_WIDTH].ljust(_BAR_WIDTH)

    def _fitted(self, raw: str, width: int) -> str:
        text = self._charset.text(raw)
        return _padded(self._charset.cut(text, width) if self._has_width else text, width)


def plain_table(state: TopState, charset: Charset, max_functions: int) -> list[str]:
    """The processes and functions as unstyled lines, for pipes and files."""
    title = TextSpan(f"{time.strftime('%H:%M:%S')}  {_time_span_text(state)}: ")
    lines = [[title, *_health_line(state)]]
    for view, limit in ((state.processes, _BUSIEST), (state.functions, max_functions or None)):
        if rows := rows_of(state, view)[:limit]:
            table = _TableFormatter(state, view, rows, charset, None)
            lines += [table.heading(), *map(table.line, rows)]
    return ["".join(span.text for span in line).rstrip() for line in [*lines, []]]


def _load_text(state: TopState, load: float) -> str:
    """The share of one CPU, or the mean number of threads that wait."""
    return f"{load:.{1 if load < 1000 else 0}f}" if state.shows_waits else f"{load:.0%}"


def _time_text(nanoseconds: int) -> str:
    """Prefers seconds, so that the values in a column are easy to compare."""
    return f"{nanoseconds / 1e9:,.2f} s" if 5e6 < nanoseconds < 1e12 else time_text(nanoseconds)


def _style_of(row: TableRow) -> Style:
    if row.name.startswith(("[incomplete", "[trimmed")):
        return Style.WARNING
    return Style.KERNEL if row.location == "[kernel]" else Style.PLAIN


def _time_span_text(state: TopState) -> str:
    seconds = state.totals.duration_ns / 1e9
    minutes, rest = divmod(round(seconds), 60)
    if minutes:
        length = f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    else:
        length = f"{round(seconds, 1 if seconds < 10 else 0):g} s"
    return f"all {length}" if state.scope.is_cumulative else f"last {length}"


def _health_line(state: TopState) -> StyledLine:
    """The counts of samples, losses and stacks cover the whole target, whatever the scope."""
    totals, weights, counts = state.totals, state.weights, state.totals.counts
    load = _load_text(state, weights.weight / (totals.duration_ns or 1))
    failures, stacks = sum(_failures(state).values()), _user_stacks(state)
    parts = [TextSpan(f"{load} threads wait" if state.shows_waits else f"CPU {load}", Style.STRONG)]
    parts.append(TextSpan(f"{totals.outcomes.total():,} samples"))
    parts.append(
        TextSpan(f"{counts.lost:,} lost", Style.ALERT) if counts.lost else TextSpan("none lost")
    )
    style = Style.WARNING if failures else Style.PLAIN
    parts.append(TextSpan(f"{_percent(failures, stacks)} incomplete", style))
    others = {
        "events lost": counts.lost_events,
        "mappings lost": counts.lost_records,
        "throttled": counts.throttled,
    }
    parts += [TextSpan(f"{count:,} {what}", Style.ALERT) for what, count in others.items() if count]
    states = (+weights.states).most_common()
    parts += [TextSpan(f"{name} {ns / weights.weight:.0%}", Style.FAINT) for name, ns in states]
    return [span for part in parts for span in (TextSpan(", "), part)][1:]


def _details(state: TopState) -> Iterator[str]:
    stacks, failures = _user_stacks(state), _failures(state)
    yield f"{sum(failures.values()):,} of {stacks:,} user stacks are incomplete."
    for outcome, count in failures.items():
        yield f"  {_percent(count, stacks):>6}  {outcome}: {ADVICE[outcome]}"
    yield ""
    yield from list(loss_warnings(state.totals.counts, state.shows_waits)) or ["Nothing was lost."]
    if weight := state.history.trimmed_weight:
        share = _percent(weight, state.history.totals(is_cumulative=True).overall.weight)
        yield ""
        yield (
            f"To bound memory, the rarest stacks, with {share} of all time, have lost their outer "
            "frames. That shows in callers and in saved profiles, and not in the main table."
        )
    if state.warnings:
        yield from ("", *state.warnings)


def _help_text(state: TopState) -> Iterator[str]:
    width = max(len(binding.label) for binding in BINDINGS)
    yield from (f"{binding.label:>{width}}  {binding.meaning}" for binding in BINDINGS)
    yield ""
    if state.shows_waits:
        yield "SELF is the time that a function waits in the C library or the kernel."
    else:
        yield "SELF is the time in a function itself."
    yield "TOTAL adds the time in its callees. The bar shows both."


def _why_empty(state: TopState) -> str:
    if not state.totals.duration_ns:
        return "Waiting for the first samples."
    if state.view.filter_words and state.weights.weight:
        return "Nothing matches the filter."
    if state.view.function:
        return "The function has no callers or callees in this time."
    return "No waits in this time." if state.shows_waits else "No samples: idle, or blocked."


def _failures(state: TopState) -> dict[Outcome, int]:
    counted = (+state.totals.outcomes).most_common()
    return {Outcome(name): count for name, count in counted if Outcome(name).is_failure}


def _user_stacks(state: TopState) -> int:
    return state.totals.outcomes.total() - state.totals.outcomes[Outcome.KERNEL_ONLY]


def _percent(part: int, whole: int) -> str:
    if not part:
        return "none"
    return "<0.1%" if part * 1000 < whole else f"{part / whole:.1%}"
