"""Runs statements over HTTP. Values are sent beside them as binary tables, never in their text.

clickhouse-connect is not used: version 1.14 cannot connect to Debian's ClickHouse 18.16, and
importing it takes 50 ms and 7 MiB. This also shares the other exporters' deadlines and redaction.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from urllib3 import encode_multipart_formdata

from ebpfprof.export.client import HttpClient, excerpt
from ebpfprof.export.exporter import Reply

_ERROR_CODE = re.compile(rb"Code: (\d{1,9})")
_UNKNOWN_NAME = {60, 81}  # of a table, of a database
_LIMITS = ("read", "group_by", "sort", "set", "result", "timeout")
_SETTINGS = {
    # Otherwise an error can follow a status of 200 and half a result.
    "wait_end_of_query": "1",
    # Override the user's profile, so that a partial result never looks complete.
    "skip_unavailable_shards": "0",
    "insert_distributed_sync": "1",
    **{f"{limit}_overflow_mode": "throw" for limit in _LIMITS},
}


class ExternalTable(NamedTuple):
    """A table that lasts for one query."""

    columns: str
    rows: bytes


class ServerError(Exception):
    def __init__(self, reply: Reply) -> None:
        match = _ERROR_CODE.search(reply.body)
        self.status = reply.status
        self.code = int(match[1]) if match else 0  # 0 if a proxy has answered
        # A shard without a table is reported under the same code as one that is down.
        self.lacks_schema = self.code in _UNKNOWN_NAME or b"There is no table" in reply.body
        message = reply.body.partition(b"Exception: ")[2] or reply.body
        source = f"error {self.code}" if self.code else f"HTTP {self.status}"
        super().__init__(f"{source}: {excerpt(message.partition(b', e.what()')[0])}")


class ClickHouseServer:
    """Raises ServerError for an error reply, and RetryError if no reply comes."""

    def __init__(self, client: HttpClient) -> None:
        self._client = client

    def execute(self, statement: str) -> None:
        self._post(statement, b"", {}, {})

    def insert(self, table: str, rows: bytes, settings: Mapping[str, str]) -> None:
        self._post(f"INSERT INTO {table} FORMAT RowBinary", rows, {}, settings)

    def select(self, query: str, **tables: ExternalTable) -> bytes:
        body, headers = b"", {}
        parameters: dict[str, str] = {}
        for name, table in tables.items():
            parameters |= {f"{name}_structure": table.columns, f"{name}_format": "RowBinary"}
        if parts := {name: (name, table.rows, "") for name, table in tables.items()}:
            body, headers["Content-Type"] = encode_multipart_formdata(parts)
        return self._post(f"{query} FORMAT RowBinary", body, headers, parameters)

    def _post(
        self, statement: str, body: bytes, headers: Mapping[str, str], parameters: Mapping[str, str]
    ) -> bytes:
        reply = self._client.post(
            "/", body, headers, {"query": statement, **_SETTINGS, **parameters}
        )
        if reply.status != 200:
            raise ServerError(reply)
        return reply.body
