"""Answers queries. The server sums the samples, and sends each stack and frame once."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.export.clickhouse import labels, rowbinary, schema
from ebpfprof.export.clickhouse.condition import Condition
from ebpfprof.export.clickhouse.coverage import condition_of, coverage_of
from ebpfprof.export.clickhouse.database import database_of
from ebpfprof.export.clickhouse.definitions import stacks_of
from ebpfprof.export.clickhouse.server import External, Server, ServerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.dialect import RetryError
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample
from ebpfprof.store.source import Coverage, Selection
from ebpfprof.store.window import SAMPLE_TYPES

_LIGHTER = Location(Function("[lighter stacks]", ""), None, 0)

_LEAST_PATIENCE_S = 300
_MOST_REPLY_BYTES = 1 << 30
_UNREACHABLE = {32, 209, 210, 279}  # a hang-up, a timeout, a network error, all tries failed
# Rows are wide. Blocks that fit the CPU's cache halve the time.
_SMALL_BLOCKS = "SETTINGS max_block_size = 1024"

_Sum = tuple[int, int, int]  # a stack's hash, count and weight


class ClickHouseSource:
    def __init__(self, endpoint: Endpoint, most_stacks: int = 500_000) -> None:
        try:
            self._database = database_of(endpoint)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._name = endpoint.name
        self._most_stacks = most_stacks
        patient = endpoint._replace(timeout_s=max(endpoint.timeout_s, _LEAST_PATIENCE_S))
        self._client = HttpClient(patient, max_reply_bytes=_MOST_REPLY_BYTES)
        self._server = Server(self._client)
        self._last_read: dict[Selection, Coverage] = {}

    def merged(self, selection: Selection) -> Profile:
        types = SAMPLE_TYPES[selection.kind]
        with self._explained():
            tables = self._tables()
            condition = condition_of(self._server, tables, selection)
            sums = self._sums(tables, condition)
            stacks, mappings = stacks_of(
                [key for key, _, _ in sums], partial(self._bodies, tables, condition)
            )
            samples = [
                Sample(stacks[key], (count, weight)[-len(types) :], ())
                for key, count, weight in sums
            ]
            if len(sums) == self._most_stacks and any(rest := self._rest(tables, condition, sums)):
                samples.append(Sample([_LIGHTER], rest[-len(types) :], ()))
            coverage, period = coverage_of(self._server, tables, selection)
        self._last_read[selection] = coverage
        _put_main_program_first(mappings, samples)
        weight = len(types) - 1
        times = coverage.start_ns, coverage.covered_ns
        return Profile(
            types, weight, types[weight], period, *times, mappings, samples, losses=coverage.losses
        )

    def coverage(self, selection: Selection) -> Coverage:
        """As of the last profile of the selection: agents may have added windows since."""
        if known := self._last_read.get(selection):
            return known
        with self._explained():
            return coverage_of(self._server, self._tables(), selection)[0]

    def label_weights(self, selection: Selection) -> dict[str, dict[str, int]]:
        weights: dict[str, dict[str, int]] = {}
        with self._explained():
            tables = self._tables()
            condition = condition_of(self._server, tables, selection)
            rows = self._server.select(
                "SELECT sum(total), line FROM ("
                f"SELECT labels, sum(weight) AS total FROM {tables.samples} FINAL "
                f"WHERE {condition.samples} GROUP BY labels"
                r") ARRAY JOIN splitByChar('\n', labels) AS line WHERE line != '' GROUP BY line",
                given=condition.values,
            )
            for weight, line in rowbinary.numbered_strings(rows):
                name, value = labels.parse_line(line)
                weights.setdefault(name, {})[value] = weight
        return weights

    def close(self) -> None:
        self._client.close()

    def _tables(self) -> schema.Tables:
        """Whether the URL says so or not: one shard's totals must not pass for the fleet's."""
        whole = schema.Tables(self._database.name, is_sharded=True)
        is_sharded = self._server.select(f"EXISTS TABLE {whole.version}") == b"\1"
        tables = schema.Tables(self._database.name, is_sharded or bool(self._database.cluster))
        schema.check_version(self._server, tables)
        return tables

    def _sums(self, tables: schema.Tables, condition: Condition) -> list[_Sum]:
        rows = self._server.select(
            f"SELECT stack, sum(n), sum(ns) AS total FROM {tables.samples} FINAL "
            "ARRAY JOIN stacks AS stack, counts AS n, weights AS ns "
            f"PREWHERE {condition.samples} GROUP BY stack "  # old servers join before WHERE
            f"ORDER BY total DESC LIMIT {self._most_stacks} {_SMALL_BLOCKS}",
            given=condition.values,
        )
        return list(struct.iter_unpack("<QQQ", rows))

    def _rest(
        self, tables: schema.Tables, condition: Condition, sums: list[_Sum]
    ) -> tuple[int, int]:
        row = self._server.select(
            f"SELECT sum(arraySum(counts)), sum(weight) FROM {tables.samples} FINAL "
            f"WHERE {condition.samples} {_SMALL_BLOCKS}",
            given=condition.values,
        )
        count, weight = struct.unpack("<QQ", row)
        return max(count - sum(s[1] for s in sums), 0), max(weight - sum(s[2] for s in sums), 0)

    def _bodies(
        self, tables: schema.Tables, condition: Condition, hashes: Collection[int]
    ) -> Iterator[tuple[int, bytes]]:
        if not hashes:
            return iter(())
        rows = self._server.select(
            f"SELECT hash, any(body) FROM {tables.definitions} "
            f"WHERE {condition.days} AND hash IN wanted GROUP BY hash",
            given=condition.values,
            wanted=External("number UInt64", struct.pack(f"<{len(hashes)}Q", *hashes)),
        )
        return rowbinary.numbered_strings(rows)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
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
            raise ProfilerError(f"{self._name}: the answer makes no sense: {error}") from None


def _put_main_program_first(mappings: list[Mapping], samples: list[Sample]) -> None:
    """pprof names a profile after it. Of several, it is the one with the heaviest stack."""
    heaviest = {frame.mapping for sample in samples[:1] for frame in sample.stack}
    mappings.sort(key=lambda m: (m.path.startswith("["), ".so" in m.path, m not in heaviest))
