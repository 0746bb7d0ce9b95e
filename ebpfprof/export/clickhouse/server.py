"""Runs statements over HTTP. Values travel beside them, as binary tables."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ebpfprof.export.client import excerpt
from ebpfprof.export.exporter import Client, Reply

_ERROR_CODE = re.compile(rb"Code: (\d{1,9})")
_UNKNOWN_NAME = {60, 81}  # of a table, of a database
_ALWAYS = {
    # Otherwise an error can follow a status of 200 and half a result.
    "wait_end_of_query": "1",
    # Whatever the user's profile says: a part of the truth would pass for all of it.
    "skip_unavailable_shards": "0",
    "insert_distributed_sync": "1",
    **{f"{limit}_overflow_mode": "throw" for limit in ("read", "group_by", "sort", "set")},
    **{f"{limit}_overflow_mode": "throw" for limit in ("result", "timeout")},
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
        words = reply.body.partition(b"Exception: ")[2] or reply.body
        source = f"error {self.code}" if self.code else f"HTTP {self.status}"
        super().__init__(f"{source}: {excerpt(words.partition(b', e.what()')[0])}")


class ClickHouseServer:
    """Raises ServerError for a refusal, and the client's RetryError for silence."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def execute(self, statement: str) -> None:
        self._post(statement, b"", {}, {})

    def insert(self, table: str, rows: bytes, settings: Mapping[str, str]) -> None:
        self._post(f"INSERT INTO {table} FORMAT RowBinary", rows, {}, settings)

    def select(self, query: str, **tables: ExternalTable) -> bytes:
        boundary = os.urandom(16).hex()
        body = bytearray()
        parameters: dict[str, str] = {}
        for name, table in tables.items():
            parameters |= {f"{name}_structure": table.columns, f"{name}_format": "RowBinary"}
            disposition = f'Content-Disposition: form-data; name="{name}"; filename="{name}"'
            body += f"--{boundary}\r\n{disposition}\r\n\r\n".encode() + table.rows + b"\r\n"
        headers = {}
        if tables:
            body += f"--{boundary}--\r\n".encode()
            headers["Content-Type"] = f"multipart/form-data; boundary={boundary}"
        return self._post(f"{query} FORMAT RowBinary", bytes(body), headers, parameters)

    def _post(
        self, statement: str, body: bytes, headers: Mapping[str, str], more: Mapping[str, str]
    ) -> bytes:
        reply = self._client.post("/", body, headers, {"query": statement, **_ALWAYS, **more})
        if reply.status != 200:
            raise ServerError(reply)
        return reply.body
