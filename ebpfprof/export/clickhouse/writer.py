"""Inserts windows: first the definitions that the server lacks, then the samples."""

import os
from collections.abc import Iterable

from ebpfprof.export.clickhouse import rowbinary, schema
from ebpfprof.export.clickhouse.encoding import HASH_BYTES, WindowRows, pack_window, unpack_window
from ebpfprof.export.clickhouse.schema import database_of
from ebpfprof.export.clickhouse.server import ClickHouseServer, ExternalTable, ServerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint
from ebpfprof.export.exporter import RejectedError, RetryError
from ebpfprof.store.window import ProfileWindow

_MAX_REMEMBERED = 65_000

_HTTP_TOO_LARGE = 413
_BAD_ROWS = {117, 128, 131, 469}  # incorrect data, array or string too large, a constraint
_ROWS_CUT_SHORT = 33  # by the network, or because the table has other columns
_OVERLOADED = {202, 241, 252}  # too many queries, too little memory, too many parts


class ClickHouseExporter:
    """Sends each definition once, as long as the server still has it.

    Every insert of definitions ends with a receipt: a row with a random hash. If the server has
    dropped the day, or was restored from a backup, the latest receipt is missing too.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._database = database_of(endpoint)
        self._local = schema.Tables(self._database.name, is_sharded=False)
        self._tables = schema.Tables(self._database.name, bool(self._database.cluster))
        self._sent: set[int] = set()
        self._receipt = b""  # the row, without its body
        self._settings: dict[str, str] = {}

    def pack(self, window: ProfileWindow) -> Iterable[bytes]:
        return [pack_window(window)]

    def deliver(self, batch: bytes, client: HttpClient) -> None:
        server, content = ClickHouseServer(client), unpack_window(batch)
        try:
            try:
                self._insert(server, content)
            except ServerError as error:
                if not error.lacks_schema:
                    raise
                schema.create(server, self._endpoint, self._database)
                self._insert(server, content)
        except ServerError as error:
            raise _delivery_error(error) from None
        except schema.SchemaError as error:
            raise RetryError(str(error)) from None
        except ValueError as error:
            raise RetryError(f"the answer is not ClickHouse's: {error}") from None

    def _insert(self, server: ClickHouseServer, batch: WindowRows) -> None:
        if len(self._sent) > _MAX_REMEMBERED or not self._has_receipt(server, batch.prefix):
            self._reset(server)
        if new := batch.definitions.keys() - self._sent:
            receipt = batch.prefix + os.urandom(HASH_BYTES)
            rows = [
                batch.prefix + rowbinary.UINT64.pack(key) + rowbinary.string(batch.definitions[key])
                for key in new
            ]
            rows.append(receipt + rowbinary.string(b""))
            server.insert(self._tables.definitions, b"".join(rows), self._settings)
            self._sent |= new
            self._receipt = receipt
        server.insert(self._tables.samples, batch.sample_rows, self._settings)

    def _has_receipt(self, server: ClickHouseServer, prefix: bytes) -> bool:
        """Also checks that the tables still have our version."""
        if not self._receipt.startswith(prefix):
            return False
        found = server.select(
            f"SELECT count() FROM {self._tables.definitions} "
            "WHERE day = toDate((SELECT day_number FROM receipt)) "
            "AND hash = (SELECT number FROM receipt) "
            f"AND (SELECT max(version) FROM {self._local.version}) = {schema.VERSION}",
            receipt=ExternalTable("day_number UInt16, shard UInt32, number UInt64", self._receipt),
        )
        # The length rules out a proxy's page.
        return len(found) == rowbinary.UINT64.size and any(found)

    def _reset(self, server: ClickHouseServer) -> None:
        self._sent, self._receipt = set(), b""
        schema.check_version(server, self._tables)
        # New servers can be set to acknowledge what is only queued. Old ones refuse the name.
        name = "wait_for_async_insert"
        is_known = server.select(f"SELECT 1 FROM system.settings WHERE name = '{name}'")
        self._settings = {name: "1"} if is_known else {}


def _delivery_error(error: ServerError) -> Exception:
    """Duplicates are harmless, so a batch is retried unless its own content is at fault."""
    if error.code in _BAD_ROWS or (error.status == _HTTP_TOO_LARGE and not error.code):
        return RejectedError(str(error))
    if error.code == _ROWS_CUT_SHORT:
        return RetryError(str(error), max_attempts=10)
    return RetryError(str(error), after_s=10 if error.code in _OVERLOADED else 0)
