"""Answers queries. The server sums the samples, and sends each stack and frame once."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.export.clickhouse import encoding, rowbinary, schema
from ebpfprof.export.clickhouse.encoding import stacks_of
from ebpfprof.export.clickhouse.schema import DAY_NS, database_of
from ebpfprof.export.clickhouse.server import ClickHouseServer, ExternalTable, ServerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import RetryError
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample
from ebpfprof.report.labels import LabelWeights, Matcher
from ebpfprof.store.window import KINDS, Coverage, WindowSelection

_LIGHTER = Location(Function("[lighter stacks]", ""), None, 0)
_MIN_TIMEOUT_S = 300
_MAX_REPLY_BYTES = 1 << 30
_UNREACHABLE = {32, 209, 210, 279}  # a hang-up, a timeout, a network error, all tries failed
# Rows are wide. Blocks that fit the CPU's cache halve the time.
_SMALL_BLOCKS = "SETTINGS max_block_size = 1024"
_Sum = tuple[int, int, int]  # a stack's hash, count and weight
_LAST_NS = 49_000 * DAY_NS  # the dates of old servers end in 2105
_MAX_WINDOW_NS = schema.DAY_NS  # above any --interval, since an agent may be suspended
_MAX_STEPS = 100_000
_MAX_STEP_NS = 10**10


class SqlCondition:
    """A selection as SQL. Its values go in a one-row table, whose columns become constants."""

    def __init__(self, selection: WindowSelection, earliest_ns: int | None = None) -> None:
        """`earliest_ns` is when the first window starts, if it starts before the range."""
        self._columns: list[str] = []
        self._row = b""
        since_ns, until_ns = selection.since_ns, selection.until_ns
        bounds = (since_ns if earliest_ns is None else earliest_ns, since_ns, until_ns)
        earliest, since, until = (min(max(ns, 0), _LAST_NS) for ns in bounds)
        self.days = f"day >= {self._day(earliest)} AND day <= {self._day(max(until - 1, 0))}"
        terms = [
            self.days,
            f"kind = {self._string(encoding.label_bytes(selection.kind))}",
            f"start_ns >= {self._time(earliest)}",
            f"start_ns + greatest(duration_ns, 1) > {self._time(since)}",
            f"start_ns < {self._time(until)}",
            *map(self._match, selection.matchers),
        ]
        self.samples = " AND ".join(terms)
        self.values = ExternalTable(", ".join(self._columns), self._row)

    def _match(self, matcher: Matcher) -> str:
        name, value, is_negated = matcher
        if name == "service":  # which the rows are sorted by
            operator = "!=" if is_negated else "="
            return f"service {operator} {self._string(encoding.label_bytes(value))}"
        line = b"\n" + encoding.label_line(name, value) + (b"\n" if value else b"")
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


class ClickHouseSource:
    def __init__(self, endpoint: Endpoint, max_stacks: int = 500_000) -> None:
        try:
            self._database = database_of(endpoint)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._name = endpoint.name
        self._max_stacks = max_stacks
        with_timeout = endpoint._replace(timeout_s=max(endpoint.timeout_s, _MIN_TIMEOUT_S))
        self._client = HttpClient(with_timeout, max_reply_bytes=_MAX_REPLY_BYTES)
        self._server = ClickHouseServer(self._client)
        self._last_read: dict[WindowSelection, Coverage] = {}

    def merged(self, selection: WindowSelection) -> Profile:
        empty = KINDS[selection.kind].empty_profile()
        types = empty.sample_types
        with self._query(selection) as query:
            sums = query.sums(self._max_stacks)
            stacks, mappings = stacks_of([key for key, _, _ in sums], query.bodies)
            samples = [
                Sample(stacks[key], (count, weight)[-len(types) :], ())
                for key, count, weight in sums
            ]
            if len(sums) == self._max_stacks and any(rest := query.rest(sums)):
                samples.append(Sample([_LIGHTER], rest[-len(types) :], ()))
            coverage, period = query.coverage()
        self._last_read[selection] = coverage
        _put_main_program_first(mappings, samples)
        timed = empty._replace(
            period=period, time_ns=coverage.start_ns, duration_ns=coverage.covered_ns
        )
        return timed._replace(mappings=mappings, samples=samples, losses=coverage.losses)

    def coverage(self, selection: WindowSelection) -> Coverage:
        """Describes the last profile of the selection, even if agents have added windows since."""
        if known := self._last_read.get(selection):
            return known
        with self._query(selection) as query:
            return query.coverage()[0]

    def label_weights(self, selection: WindowSelection) -> LabelWeights:
        with self._query(selection) as query:
            return query.label_weights()

    def close(self) -> None:
        self._client.close()

    def _tables(self) -> schema.Tables:
        """Detects shards even if the URL names no cluster: one shard's totals would be too low."""
        whole = schema.Tables(self._database.name, is_sharded=True)
        is_sharded = self._server.select(f"EXISTS TABLE {whole.version}") == b"\1"
        tables = schema.Tables(self._database.name, is_sharded or bool(self._database.cluster))
        schema.check_version(self._server, tables)
        return tables

    @contextmanager
    def _query(self, selection: WindowSelection) -> Iterator["_Query"]:
        """Turns the errors of its block into ProfilerError."""
        try:
            yield _Query(self._server, self._tables(), selection)
        except ServerError as error:
            cause = str(error)
            if error.lacks_schema:
                cause = f"tables are missing; check the URL, or let an agent create them ({cause})"
            elif error.code in _UNREACHABLE:
                cause = f"a shard is down, and totals without it would be too low ({cause})"
            raise ProfilerError(f"{self._name}: {cause}") from None
        except (RetryError, schema.SchemaError) as error:
            raise ProfilerError(f"{self._name}: {error}") from None
        except (ValueError, TypeError, IndexError, struct.error) as error:
            raise ProfilerError(f"{self._name}: invalid reply: {error}") from None


def _put_main_program_first(mappings: list[Mapping], samples: list[Sample]) -> None:
    """pprof names a profile after its first mapping. Prefers the program of the heaviest stack."""
    heaviest = {frame.mapping for sample in samples[:1] for frame in sample.stack}
    mappings.sort(key=lambda m: (m.path.startswith("["), ".so" in m.path, m not in heaviest))


class _Query:
    """The statements for one selection."""

    def __init__(
        self, server: ClickHouseServer, tables: schema.Tables, selection: WindowSelection
    ) -> None:
        self._server, self._tables, self._selection = server, tables, selection
        self._earliest_ns = self._earliest_start()
        self._where = SqlCondition(selection, self._earliest_ns)
        self._select = partial(server.select, given=self._where.values)

    def sums(self, limit: int) -> list[_Sum]:
        rows = self._select(
            f"SELECT stack, sum(n), sum(ns) AS total FROM {self._tables.samples} FINAL "
            "ARRAY JOIN stacks AS stack, counts AS n, weights AS ns "
            f"PREWHERE {self._where.samples} GROUP BY stack "  # old servers join before WHERE
            f"ORDER BY total DESC LIMIT {limit} {_SMALL_BLOCKS}"
        )
        return list(struct.iter_unpack("<QQQ", rows))

    def rest(self, sums: list[_Sum]) -> tuple[int, int]:
        row = self._select(
            f"SELECT sum(arraySum(counts)), sum(weight) FROM {self._tables.samples} FINAL "
            f"WHERE {self._where.samples} {_SMALL_BLOCKS}"
        )
        count, weight = struct.unpack("<QQ", row)
        return max(count - sum(s[1] for s in sums), 0), max(weight - sum(s[2] for s in sums), 0)

    def bodies(self, hashes: Collection[int]) -> Iterator[tuple[int, bytes]]:
        if not hashes:
            return iter(())
        rows = self._select(
            f"SELECT hash, any(body) FROM {self._tables.definitions} "
            f"WHERE {self._where.days} AND hash IN wanted GROUP BY hash",
            wanted=ExternalTable("number UInt64", struct.pack(f"<{len(hashes)}Q", *hashes)),
        )
        return rowbinary.numbered_strings(rows)

    def label_weights(self) -> LabelWeights:
        rows = self._select(
            "SELECT sum(total), line FROM ("
            f"SELECT labels, sum(weight) AS total FROM {self._tables.samples} FINAL "
            f"WHERE {self._where.samples} GROUP BY labels"
            r") ARRAY JOIN splitByChar('\n', labels) AS line WHERE line != '' GROUP BY line"
        )
        weights: LabelWeights = {}
        for weight, line in rowbinary.numbered_strings(rows):
            name, value = encoding.parse_label_line(line)
            weights.setdefault(name, {})[value] = weight
        return weights

    def coverage(self) -> tuple[Coverage, int]:
        """Covers all windows of the agents that have selected samples. Also returns the period."""
        selection, table = self._selection, self._tables.samples
        of_agents, agents = "", {}
        if selection.matchers:  # the route identifies an agent
            routes = self._select(f"SELECT DISTINCT route FROM {table} WHERE {self._where.samples}")
            if not routes:
                return Coverage(), 0
            of_agents = "AND route IN agents"
            agents = {"agents": ExternalTable("number UInt32", routes)}

        def select(kind: str, head: str, tail: str = "") -> bytes:
            where = SqlCondition(selection._replace(kind=kind, matchers=()), self._earliest_ns)
            query = f"SELECT {head} WHERE {where.samples} {of_agents}{tail}"
            return self._server.select(query, given=where.values, **agents)

        # Windows that start in one step are joined, which bounds the answer however many hosts ran.
        step_ns = min((selection.until_ns - selection.since_ns) // _MAX_STEPS + 1, _MAX_STEP_NS)
        bounds = f"min(start_ns), max(start_ns + duration_ns), max(period) FROM {table}"
        rows = select(selection.kind, bounds, f" GROUP BY intDiv(start_ns, {step_ns})")
        spans = sorted(struct.iter_unpack("<qqq", rows)) or [(0, 0, 0)]
        covered, reached = 0, spans[0][0]
        for start, end, _ in spans:
            covered += max(end - max(start, reached), 0)
            reached = max(reached, end)

        sums = ", ".join(f"sumIf(weight, service = '{name}')" for name in Losses._fields)
        row = select(selection.kind + schema.LOSS_SUFFIX, f"{sums} FROM {table} FINAL")
        losses = Losses(*[count for [count] in struct.iter_unpack("<Q", row)])
        return Coverage(spans[0][0], reached, covered, losses), max(span[2] for span in spans)

    def _earliest_start(self) -> int:
        """Rows are sorted by start, so this cheap query saves the others from reading a day."""
        kind, since_ns, table = self._selection.kind, self._selection.since_ns, self._tables.samples
        where = SqlCondition(WindowSelection(kind, since_ns, since_ns), since_ns - _MAX_WINDOW_NS)
        query = f"SELECT min(start_ns) FROM {table} WHERE {where.samples} GROUP BY kind"
        rows = self._server.select(query, given=where.values)
        return min([since_ns, *[start for [start] in struct.iter_unpack("<q", rows)]])
