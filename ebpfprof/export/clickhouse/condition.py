"""A selection as SQL. Its text follows the number of matchers, never what they hold."""

from ebpfprof.export.clickhouse import labels, rowbinary
from ebpfprof.export.clickhouse.schema import DAY_NS
from ebpfprof.export.clickhouse.server import External
from ebpfprof.store.source import Matcher, Selection

_LAST_NS = 49_000 * DAY_NS  # the dates of old servers end in 2105


class Condition:
    """Values are the columns of a table of one row. To the server they become constants."""

    def __init__(self, selection: Selection, earliest_ns: int | None = None) -> None:
        """`earliest_ns` is when the first window starts, if it starts before the range."""
        self._columns: list[str] = []
        self._row = b""
        bounds = (
            selection.since_ns if earliest_ns is None else earliest_ns,
            selection.since_ns,
            selection.until_ns,
        )
        earliest, since, until = (min(max(ns, 0), _LAST_NS) for ns in bounds)
        self.days = f"day >= {self._day(earliest)} AND day <= {self._day(max(until - 1, 0))}"
        terms = [
            self.days,
            f"kind = {self._string(labels.raw(selection.kind))}",
            f"start_ns >= {self._time(earliest)}",
            f"start_ns + greatest(duration_ns, 1) > {self._time(since)}",
            f"start_ns < {self._time(until)}",
            *map(self._match, selection.matchers),
        ]
        self.samples = " AND ".join(terms)
        self.values = External(", ".join(self._columns), self._row)

    def _match(self, matcher: Matcher) -> str:
        name, value, is_negated = matcher
        if name == "service":  # which the rows are sorted by
            return f"service {'!=' if is_negated else '='} {self._string(labels.raw(value))}"
        line = b"\n" + labels.line(name, value) + (b"\n" if value else b"")
        is_wanted = bool(value) != is_negated
        return f"position(labels, {self._string(line)}) {'>' if is_wanted else '='} 0"

    def _time(self, time_ns: int) -> str:
        return self._value("Int64", rowbinary.INT64.pack(time_ns))

    def _day(self, time_ns: int) -> str:
        return f"toDate({self._value('UInt16', rowbinary.UINT16.pack(time_ns // DAY_NS))})"

    def _string(self, content: bytes) -> str:
        return self._value("String", rowbinary.string(content))

    def _value(self, type_name: str, encoded: bytes) -> str:
        column = f"value{len(self._columns)}"
        self._columns.append(f"{column} {type_name}")
        self._row += encoded
        return f"(SELECT {column} FROM given)"
