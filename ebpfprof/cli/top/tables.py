"""Rows as lines, in as many columns as there is room for."""

from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.cli.top.cells import Alphabet, Line, Span, Style, padded, width_of
from ebpfprof.cli.top.rows import Row
from ebpfprof.cli.top.state import Page, State, View
from ebpfprof.report.amounts import time_text

_GAP = 2
_BAR_WIDTH = 10
_USUAL_NAME_WIDTH = 56  # where there is no edge, a longer name pushes its file aside


class _Column(NamedTuple):
    title: str
    width: int
    text: Callable[[Row], str]
    order: str = ""
    shown_from: int = 0  # this width of the terminal
    style: Style = Style.PLAIN


class Table:
    """Figures, then a name, then its place. Without a `width`, nothing is cut and nothing drawn."""

    def __init__(
        self, state: State, view: View, rows: list[Row], alphabet: Alphabet, width: int | None
    ) -> None:
        self._view, self._alphabet, self._has_edge = view, alphabet, width is not None
        is_of_processes = view.page is Page.PROCESSES
        self._whole = (state.sums.overall if is_of_processes else state.tally).weight or 1
        self._titles = ("PROCESS", "UNIT") if is_of_processes else ("FUNCTION", "FILE")
        self._columns = [
            column
            for column in self._all_columns(state)
            if (column.style is not Style.BAR if width is None else width >= column.shown_from)
        ]
        self._place_width = max((len(row.place) for row in rows), default=0)
        if width is None:
            longest = max((width_of(alphabet.text(row.name)) for row in rows), default=0)
            self._name_width = min(max(longest, len(self._titles[0])), _USUAL_NAME_WIDTH)
        else:  # these widths go by the terminal alone, so that nothing jumps about
            room = width - sum(column.width + _GAP for column in self._columns)
            has_places = room >= 36 and (self._place_width or not is_of_processes)
            self._place_width = min(room // 3, 28) if has_places else 0
            self._name_width = room - (self._place_width + _GAP if has_places else 0)

    def heading(self) -> Line:
        cells = [(self._title(c.title, c.order).rjust(c.width), c.order) for c in self._columns]
        cells.append((self._title(self._titles[0], "name").ljust(self._name_width), "name"))
        if self._place_width:
            cells.append((self._title(self._titles[1], "file").ljust(self._place_width), "file"))
        line: Line = []
        for text, order in cells:
            line.append(Span(text, Style.SORTED if order == self._view.order else Style.HEADING))
            line.append(Span(" " * _GAP, Style.HEADING))
        return line

    def line(self, row: Row, is_selected: bool = False) -> Line:
        line = [Span(c.text(row).rjust(c.width) + " " * _GAP, c.style) for c in self._columns]
        line.append(Span(self._fitted(row.name, self._name_width) + " " * _GAP, _style_of(row)))
        line.append(Span(self._fitted(row.place, self._place_width), Style.FAINT))
        return [Span(span.text, Style.SELECTED) for span in line] if is_selected else line

    def _all_columns(self, state: State) -> list[_Column]:
        def time(weight: Callable[[Row], int], shown_from: int) -> _Column:
            return _Column("TIME", 10, lambda row: _time_text(weight(row)), "", shown_from)

        def bar(own: Callable[[Row], int]) -> _Column:
            return _Column("", _BAR_WIDTH, lambda r: self._bar(own(r), r.total), "", 72, Style.BAR)

        share = _Column("SHARE", 6, lambda row: self._share(row.total), "share")
        if self._view.page is Page.FUNCTIONS:
            return [
                _Column("SELF", 6, lambda row: self._share(row.own), "self"),
                time(lambda row: row.own, 100),
                _Column("TOTAL", 6, lambda row: self._share(row.total), "total", 28),
                time(lambda row: row.total, 120),
                bar(lambda row: row.own),
            ]
        if self._view.page is Page.CALLS:
            role = _Column("", 6, lambda row: row.role, style=Style.FAINT)
            return [role, share, time(lambda row: row.total, 100), bar(lambda row: row.total)]
        title, duration_ns = "WAIT" if state.is_of_waits else "CPU", state.sums.duration_ns or 1
        return [
            share,
            time(lambda row: row.total, 100),
            _Column(title, 6, lambda row: load_text(state, row.total / duration_ns), "", 40),
            bar(lambda row: row.total),
            _Column("PID", 7, lambda row: str(row.pid or ""), "pid", 24),
        ]

    def _title(self, title: str, order: str) -> str:
        if order != self._view.order or not self._has_edge:
            return title
        descends = (order in ("self", "total", "share")) != self._view.is_reversed
        return title + (self._alphabet.down if descends else self._alphabet.up)

    def _share(self, weight: int) -> str:
        return f"{weight / self._whole:.1%}" if weight else "-"

    def _bar(self, own: int, total: int) -> str:
        full, reach = (round(_BAR_WIDTH * weight / self._whole) for weight in (own, total))
        drawn = self._alphabet.full * full + self._alphabet.light * (reach - full)
        return drawn[:_BAR_WIDTH].ljust(_BAR_WIDTH)

    def _fitted(self, raw: str, width: int) -> str:
        text = self._alphabet.text(raw)
        return padded(self._alphabet.cut(text, width) if self._has_edge else text, width)


def load_text(state: State, load: float) -> str:
    """The share of one CPU, or the mean number of threads that wait."""
    return f"{load:.{1 if load < 1000 else 0}f}" if state.is_of_waits else f"{load:.0%}"


def _time_text(nanoseconds: int) -> str:
    """In one unit as far as possible, so that a column reads at a glance."""
    return f"{nanoseconds / 1e9:,.2f} s" if 5e6 < nanoseconds < 1e12 else time_text(nanoseconds)


def _style_of(row: Row) -> Style:
    if row.name.startswith(("[incomplete", "[trimmed")):
        return Style.WARNING
    return Style.KERNEL if row.place == "[kernel]" else Style.PLAIN
