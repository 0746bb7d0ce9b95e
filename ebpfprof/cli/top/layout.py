"""A whole screen, as lines of styled text."""

import textwrap
from collections.abc import Iterable

from ebpfprof.cli.top import wording
from ebpfprof.cli.top.cells import Alphabet, Line, Span, Style, head, width_of
from ebpfprof.cli.top.rows import file_of, place_cursor, rows_of
from ebpfprof.cli.top.state import ORDERS, Page, Prompt, State, View
from ebpfprof.cli.top.tables import Table

_BUSIEST = 5
_NAME_LINES = 3
_HINTS = {
    Page.FUNCTIONS: "Enter callers,Tab processes,<> sort,/ filter,t time,p pause,s save",
    Page.PROCESSES: "Enter only this,Tab functions,<> sort,/ filter,t time,p pause",
    Page.CALLS: "Enter follow,Esc back,<> sort,/ filter,t time,p pause",
}


class Layout:
    """Drawing moves nothing but a view's cursor and scrolling, to keep them in range."""

    def __init__(self, state: State, alphabet: Alphabet, width: int, height: int) -> None:
        self._state, self._alphabet, self._width, self._height = state, alphabet, width, height

    def lines(self) -> list[Line]:
        """Exactly as many as the screen has. As it shrinks, the rows are the last to go."""
        state, height = self._state, self._height
        top = [self._title(), wording.health(state), self._choices()][: max(height - 3, 0) // 2]
        bottom = [[self._span(state.message, Style.WARNING)]] if state.message else []
        if state.prompt:
            bottom.append(self._prompt(state.prompt))
        elif not bottom and height > 4:
            bottom.append(self._hints())
        room = max(height - len(top) - len(bottom), 0)
        body = (self._tables(room) if state.view.page in ORDERS else self._text(room))[:room]
        return [*top, *body, *[[]] * (room - len(body)), *bottom][-height:]

    def _title(self) -> Line:
        state = self._state
        right = [Span(f" {wording.span_text(state)}", Style.STRONG)]
        if self._width >= 60:
            right.append(Span(f" at {state.hertz} Hz", Style.FAINT))
        if state.paused:
            right.insert(0, Span(" PAUSED ", Style.ALERT))
        left = [Span("ebpfprof top  ", Style.STRONG)] if self._width >= 50 else []
        room = self._width - sum(len(span.text) for span in left + right)
        target = self._alphabet.cut(self._alphabet.text(state.target), room)
        return [*left, Span(target + " " * (room - width_of(target))), *right]

    def _choices(self) -> Line:
        state, line = self._state, []
        if state.ending:
            line.append(self._span(f"{state.ending}  ", Style.WARNING))
        if process := state.scope.process:
            line.append(self._span(f"Only {process.name} ({process.pid})  ", Style.BAR))
        if state.view.words:
            line.append(self._span(f"Filter: {state.view.words}", Style.BAR))
        return line

    def _tables(self, room: int) -> list[Line]:
        state, view, above = self._state, self._state.view, []
        if view.page is Page.CALLS and room > 5:
            above = self._subject(view.function, _NAME_LINES if room > 10 else 1)
        elif view.page is Page.FUNCTIONS and not state.scope.process:
            # By the processes of all time, so that its height does not waver.
            known = len(state.history.sums(is_cumulative=True).processes)
            if count := min(known, _BUSIEST, max(room - 8, 0) // 3):
                rows = rows_of(state, busiest := View(Page.PROCESSES))[:count]
                table = Table(state, busiest, rows, self._alphabet, self._width)
                above = [table.heading(), *map(table.line, rows), *[[]] * (count + 1 - len(rows))]
        return above + self._table(view, room - len(above))

    def _table(self, view: View, room: int) -> list[Line]:
        rows = rows_of(self._state, view)
        table = Table(self._state, view, rows, self._alphabet, self._width)
        heading = [table.heading()] if room > 1 else []
        if not (selected := place_cursor(view, rows)):
            return [*heading, [Span(wording.why_empty(self._state), Style.FAINT)]]
        view.height = height = max(room - len(heading), 1)
        first = min(view.first, view.cursor, max(len(rows) - height, 0))
        view.first = first = max(first, view.cursor - height + 1)
        return heading + [table.line(row, row is selected) for row in rows[first : first + height]]

    def _subject(self, function: str, most_lines: int) -> list[Line]:
        name, lines = self._alphabet.text(function), list[str]()
        while len(lines) < most_lines - 1 and (part := head(name, self._width)) not in ("", name):
            lines.append(part)
            name = name[len(part) :]
        lines.append(self._alphabet.cut(name, self._width))
        tally = self._state.tally
        own, total = (each[function] / (tally.weight or 1) for each in (tally.own, tally.total))
        figures = f"self {own:.1%}, total {total:.1%}  {file_of(self._state, function)}"
        return [*([Span(line, Style.STRONG)] for line in lines), [self._span(figures)]]

    def _text(self, room: int) -> list[Line]:
        state, view = self._state, self._state.view
        if view.page is Page.OUTPUT and state.output:
            lines = list(state.output()) or ["The command has printed nothing."]
        else:
            text = wording.help_text(state) if view.page is Page.HELP else wording.details(state)
            lines = self._wrapped(text)
        last = max(len(lines) - room, 0)
        if view.page is Page.OUTPUT and (view.cursor >= last or view.followed):
            view.cursor, view.followed = last, True  # at the end, it stays at the end
        view.cursor, view.height = min(view.cursor, last), room
        return [[self._span(line)] for line in lines[view.cursor : view.cursor + room]]

    def _wrapped(self, text: Iterable[str]) -> list[str]:
        width = max(self._width, 10)
        return [part for line in text for part in textwrap.wrap(line, width) or [""]]

    def _prompt(self, prompt: Prompt) -> Line:
        if prompt.on_yes:
            return [self._span(prompt.label, Style.ALERT)]
        label = head(f"{prompt.label}: ", self._width * 2 // 3)
        tail = head(self._alphabet.text(prompt.text)[::-1], self._width - len(label) - 1)[::-1]
        return [Span(label, Style.STRONG), Span(tail), Span(" ", Style.SELECTED)]

    def _hints(self) -> Line:
        hints = _HINTS.get(self._state.view.page, "Esc back").split(",")
        always = ["? help", "q quit"]
        while hints and len("  ".join(hints + always)) > self._width:
            hints.pop()
        line: Line = []
        for key, _, meaning in (hint.partition(" ") for hint in hints + always):
            line += [Span(key, Style.STRONG), Span(f" {meaning}  ", Style.FAINT)]
        return line

    def _span(self, raw: str, style: Style = Style.PLAIN) -> Span:
        return Span(self._alphabet.text(raw), style)
