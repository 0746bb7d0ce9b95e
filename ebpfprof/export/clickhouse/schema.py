"""The database that a URL names, its tables, and their creation on every shard."""

import re
from contextlib import closing
from typing import NamedTuple

from ebpfprof.export.clickhouse import rowbinary
from ebpfprof.export.clickhouse.server import ClickHouseServer, ExternalTable, ServerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import Endpoint, parse
from ebpfprof.export.exporter import RetryError

VERSION = 1
DAY_NS = 86_400 * 10**9
# A row whose kind ends in this has no stacks. Its service names a loss, and its weight counts it.
LOSS_SUFFIX = "-lost"

# A row holds one window's samples with one set of labels. Arrays, rather than a row for each stack,
# leave so few rows that every query can afford FINAL, which hides duplicates.
_SAMPLES = """(
    day Date, route UInt32, kind String, service String, start_ns Int64, id UInt64,
    duration_ns Int64, period Int64, labels String, weight UInt64,
    stacks Array(UInt64), counts Array(UInt32), weights Array(UInt64)
) ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY (kind, service, start_ns, id)
SETTINGS index_granularity = 1024"""

# Each day has every definition that its samples use, so that days expire independently.
_DEFINITIONS = """(day Date, route UInt32, hash UInt64, body String)
ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY hash SETTINGS index_granularity = 256"""
_DATABASE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_CLUSTER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,99}")
_HOST_AND_PORT = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")


class Database(NamedTuple):
    """Its names are the only input that goes into a statement's text, so they are validated."""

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
        raise ValueError("the URL lists shards but no cluster: add cluster=NAME")
    listed = parameters["shards"].split(",") if "shards" in parameters else []
    urls = tuple(shard_url(endpoint, address) for address in listed)
    return Database(name, parameters.get("cluster", ""), urls)


def shard_url(endpoint: Endpoint, address: str) -> str:
    """A shard uses the endpoint's transport, and its port unless `address` has one."""
    match = _HOST_AND_PORT.fullmatch(address)
    if not match:
        raise ValueError(f"invalid shard address {address!r}: expected shards=HOST:PORT,HOST:PORT")
    transport, *_, port = endpoint.url.split(":")
    return parse(f"clickhouse+{transport}://{address}{'' if match[2] else f':{port}'}").url


class SchemaError(Exception):
    """Its message gives the cause and the remedy."""


class Tables:
    def __init__(self, database: str, is_sharded: bool) -> None:
        prefix = f"`{database}`.{'all_' if is_sharded else ''}"
        self.version = f"{prefix}version"
        self.samples = f"{prefix}samples"
        self.definitions = f"{prefix}definitions"


def check_version(server: ClickHouseServer, tables: Tables) -> None:
    found = server.select(f"SELECT DISTINCT toUInt32(version) FROM {tables.version}")
    if found == rowbinary.UINT32.pack(VERSION):
        return
    if not found or len(found) % rowbinary.UINT32.size:
        raise SchemaError(f"{tables.version} is not ebpfprof's: name another database")
    other = max({version for [version] in rowbinary.UINT32.iter_unpack(found)} - {VERSION})
    raise SchemaError(
        f"the tables have format {other}, and this ebpfprof knows format {VERSION}: "
        "upgrade it, or name another database"
    )


def create(server: ClickHouseServer, endpoint: Endpoint, database: Database) -> None:
    """Any number of agents may do this at once, and each step can be repeated."""
    if database.cluster:
        # ON CLUSTER would need ZooKeeper.
        for url in _shard_urls(server, endpoint, database):
            with closing(HttpClient(endpoint._replace(url=url))) as client:
                try:
                    _create_on(ClickHouseServer(client), database)
                except (RetryError, ServerError) as error:
                    raise SchemaError(
                        f"cannot create the tables on the shard at {url}: {error}; "
                        "if that is not its address, add shards=HOST:PORT,... to the URL"
                    ) from None
    _create_on(server, database)


def _create_on(server: ClickHouseServer, database: Database) -> None:
    local, distributed = Tables(database.name, False), Tables(database.name, True)
    server.execute(f"CREATE DATABASE IF NOT EXISTS `{database.name}`")
    # A view gets its name and its content in one atomic step.
    server.execute(
        f"CREATE VIEW IF NOT EXISTS {local.version} AS SELECT toUInt32({VERSION}) AS version"
    )
    check_version(server, local)
    server.execute(f"CREATE TABLE IF NOT EXISTS {local.definitions} {_DEFINITIONS}")
    server.execute(f"CREATE TABLE IF NOT EXISTS {local.samples} {_SAMPLES}")
    if not database.cluster:
        return
    engine = f"ENGINE = Distributed('{database.cluster}', '{database.name}'"
    for statement in (
        f"{distributed.version} (version UInt32) {engine}, 'version')",
        f"{distributed.definitions} AS {local.definitions} {engine}, 'definitions', route)",
        f"{distributed.samples} AS {local.samples} {engine}, 'samples', route)",
    ):
        server.execute(f"CREATE TABLE IF NOT EXISTS {statement}")


def _shard_urls(server: ClickHouseServer, endpoint: Endpoint, database: Database) -> list[str]:
    """The server knows its shards' hosts, but not their HTTP ports."""
    rows = server.select(
        "SELECT toUInt64(replica_num), host_name FROM system.clusters WHERE cluster IN wanted",
        wanted=ExternalTable("name String", rowbinary.string(database.cluster.encode())),
    )
    nodes = list(rowbinary.numbered_strings(rows))
    if not nodes:
        raise SchemaError(
            f"the server has no cluster {database.cluster}: name one from its remote_servers"
        )
    if any(replica > 1 for replica, _ in nodes):
        raise SchemaError(
            f"cluster {database.cluster} has replicas, which these tables would not keep in step: "
            "name a cluster with one node to a shard"
        )
    if database.shard_urls:
        urls = set(database.shard_urls)
    else:
        hosts = [host.decode(errors="backslashreplace") for _, host in nodes]
        urls = {shard_url(endpoint, f"[{host}]" if ":" in host else host) for host in hosts}
    if len(urls) != len(nodes):
        raise SchemaError(
            f"cluster {database.cluster} has {len(nodes)} shards, and {len(urls)} addresses are "
            "known: list every shard's in the URL, as shards=HOST:PORT,HOST:PORT"
        )
    return sorted(urls)
