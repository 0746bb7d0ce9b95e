"""Opens the store or the server that a query names."""

import os

from ebpfprof.cli.query.arguments import Remote, Request
from ebpfprof.cli.terminal import log
from ebpfprof.errors import ProfilerError, UsageError, reason_of
from ebpfprof.export import endpoint
from ebpfprof.store.layout import DEFAULT_FOLDER
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import WindowSource

_MAX_PASSWORD_LENGTH = 4096


def source_of(request: Request) -> WindowSource:
    if isinstance(request.source, Remote):
        return _server(request.source)
    if request.source == DEFAULT_FOLDER and not os.path.lexists(DEFAULT_FOLDER):
        raise ProfilerError(
            f"there is no store at {DEFAULT_FOLDER}: start an agent, or give --store or --from"
        )
    return StoreSource(request.source, warn=lambda problem: log(f"Warning: {problem}."))


def _server(remote: Remote) -> WindowSource:
    try:
        server = endpoint.parse(remote.url)
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None
    if server.kind != "clickhouse":
        raise UsageError(f"--from reads ClickHouse only: ask {server.kind} with its own tools")
    server = server._replace(
        user=remote.user or "",
        password=password_from(remote.password_file),
        ca_file=remote.ca_file or "",
        cert_file=remote.cert_file or "",
        key_file=remote.key_file or "",
    )
    from ebpfprof.export.clickhouse.reader import ClickHouseSource  # noqa: PLC0415

    return ClickHouseSource(server)


def password_from(path: str | None) -> str:
    if path is None:
        return os.environ.get("EBPFPROF_PASSWORD", "").strip()
    try:
        with open(path, encoding="utf-8-sig") as file:
            password = file.read(_MAX_PASSWORD_LENGTH).strip()
    except OSError as error:
        raise ProfilerError(f"cannot read {path}: {reason_of(error)}; check the path") from None
    except UnicodeDecodeError:
        password = ""
    if not password or not password.isprintable():
        raise ProfilerError(f"{path} holds no password: write it alone, on one line, in UTF-8")
    return password
