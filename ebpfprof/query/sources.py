"""Opens the store or the ClickHouse server that a query reads."""

import os
from collections.abc import Callable

from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.export import endpoint
from ebpfprof.export.text_files import read_secret
from ebpfprof.store.layout import DEFAULT_FOLDER
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import WindowSource


def open_store(folder: str, log: Callable[[str], None]) -> WindowSource:
    if folder == DEFAULT_FOLDER and not os.path.lexists(folder):
        raise ProfilerError(
            f"there is no store at {folder}: start an agent, or give --store or --from"
        )
    return StoreSource(folder, warn=lambda problem: log(f"Warning: {problem}."))


def open_server(
    url: str,
    *,
    user: str | None,
    password_file: str | None,
    ca_file: str | None,
    cert_file: str | None,
    key_file: str | None,
) -> WindowSource:
    try:
        server = endpoint.parse(url)
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None
    if server.kind != "clickhouse":
        raise UsageError(f"--from reads ClickHouse only: query {server.kind} with its own tools")
    server = server._replace(
        user=user or "",
        password=read_secret(password_file, os.environ.get("EBPFPROF_PASSWORD"), ProfilerError),
        ca_file=ca_file or "",
        cert_file=cert_file or "",
        key_file=key_file or "",
    )
    from ebpfprof.export.clickhouse.reader import ClickHouseSource  # noqa: PLC0415 - imports HTTP

    return ClickHouseSource(server)
