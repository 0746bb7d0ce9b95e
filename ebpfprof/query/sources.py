"""Opens the store or the ClickHouse server that a query reads."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.store.layout import DEFAULT_FOLDER
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import WindowSource


def open_store(folder: str, log: Callable[[str], None]) -> WindowSource:
    if folder == DEFAULT_FOLDER and not os.path.lexists(folder):
        raise ProfilerError(
            f"there is no store at {folder}: start an agent, or give --store or --from"
        )
    return StoreSource(folder, warn=lambda problem: log(f"Warning: {problem}."))


def open_server(url: str, options: Mapping[str, str | None]) -> WindowSource:
    """`options` has a password_file, and otherwise fields of `Endpoint`."""
    from ebpfprof.export import endpoint  # noqa: PLC0415 - not for a store
    from ebpfprof.export.text_files import read_secret  # noqa: PLC0415

    try:
        server = endpoint.parse(url)
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None
    if server.kind != "clickhouse":
        raise UsageError(f"--from reads ClickHouse only: query {server.kind} with its own tools")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    path, variable = given.pop("password_file", None), os.environ.get("EBPFPROF_PASSWORD")
    server = server._replace(password=read_secret(path, variable, ProfilerError), **given)
    from ebpfprof.export.clickhouse.reader import ClickHouseSource  # noqa: PLC0415 - imports HTTP

    return ClickHouseSource(server)
