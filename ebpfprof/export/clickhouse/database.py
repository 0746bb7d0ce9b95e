"""What a clickhouse:// URL names. These names are all that ever gets into a statement's text."""

import re
from typing import NamedTuple

from ebpfprof.export.endpoint import Endpoint, parse

_DATABASE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_CLUSTER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,99}")
_HOST_AND_PORT = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")


class Database(NamedTuple):
    name: str
    cluster: str  # empty for a single node
    shard_urls: tuple[str, ...]  # empty unless the user has listed them


def database_of(endpoint: Endpoint) -> Database:
    """Raises ValueError."""
    name, parameters = endpoint.path or "ebpfprof", endpoint.parameters
    if not _DATABASE.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a database: use up to 100 letters, digits and underscores, "
            "and no digit first"
        )
    if unknown := parameters.keys() - {"cluster", "shards"}:
        raise ValueError(f"ClickHouse's URL has no {min(unknown)!r}: it takes cluster and shards")
    if "cluster" in parameters and not _CLUSTER.fullmatch(parameters["cluster"]):
        raise ValueError(
            f"{parameters['cluster']!r} cannot name a cluster: give a name from the server's "
            "remote_servers, made of letters, digits, underscores and hyphens"
        )
    if "shards" in parameters and "cluster" not in parameters:
        raise ValueError("the URL lists shards, but not whose: add cluster=NAME")
    listed = parameters["shards"].split(",") if "shards" in parameters else []
    urls = tuple(shard_url(endpoint, address) for address in listed)
    return Database(name, parameters.get("cluster", ""), urls)


def shard_url(endpoint: Endpoint, address: str) -> str:
    """A shard is reached as the endpoint is, and at the same port unless it has its own."""
    match = _HOST_AND_PORT.fullmatch(address)
    if not match:
        raise ValueError(f"{address!r} is no shard's address: write shards=HOST:PORT,HOST:PORT")
    transport, *_, port = endpoint.url.split(":")
    return parse(f"clickhouse+{transport}://{address}{'' if match[2] else f':{port}'}").url
