"""The tables, their version, and how they come to exist on every shard."""

from contextlib import closing

from ebpfprof.export.clickhouse import rowbinary
from ebpfprof.export.clickhouse.database import Database, shard_url
from ebpfprof.export.clickhouse.server import External, Server, ServerError
from ebpfprof.export.client import HttpClient
from ebpfprof.export.dialect import RetryError
from ebpfprof.export.endpoint import Endpoint

VERSION = 1
DAY_NS = 86_400 * 10**9
# A row whose kind ends in this has no stacks. Its service names a loss, and its weight counts it.
LOSS_SUFFIX = "-lost"

# A row is one window's samples of one set of labels. With arrays, rather than a row for each
# stack, there are few enough rows for every query to afford FINAL, which hides repeated ones.
_SAMPLES = """(
    day Date, route UInt32, kind String, service String, start_ns Int64, id UInt64,
    duration_ns Int64, period Int64, labels String, weight UInt64,
    stacks Array(UInt64), counts Array(UInt32), weights Array(UInt64)
) ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY (kind, service, start_ns, id)
SETTINGS index_granularity = 1024"""

# Each day has all that its samples refer to, so that days expire independently.
_DEFINITIONS = """(day Date, route UInt32, hash UInt64, body String)
ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY hash SETTINGS index_granularity = 256"""


class SchemaError(Exception):
    """Names the cause and the cure."""


class Tables:
    def __init__(self, database: str, is_sharded: bool) -> None:
        prefix = f"`{database}`.{'all_' if is_sharded else ''}"
        self.version = f"{prefix}version"
        self.samples = f"{prefix}samples"
        self.definitions = f"{prefix}definitions"


def check_version(server: Server, tables: Tables) -> None:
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


def create(server: Server, endpoint: Endpoint, database: Database) -> None:
    """Any number of agents may do this at once, and each step can be repeated."""
    if database.cluster:
        # ON CLUSTER would need ZooKeeper.
        for url in _shard_urls(server, endpoint, database):
            with closing(HttpClient(endpoint._replace(url=url))) as client:
                try:
                    _create_on(Server(client), database)
                except (RetryError, ServerError) as error:
                    raise SchemaError(
                        f"cannot create the tables on the shard at {url}: {error}; "
                        "if that is not its address, add shards=HOST:PORT,... to the URL"
                    ) from None
    _create_on(server, database)


def _create_on(server: Server, database: Database) -> None:
    own, whole = Tables(database.name, False), Tables(database.name, True)
    server.execute(f"CREATE DATABASE IF NOT EXISTS `{database.name}`")
    # A view gets its content in the same step as its name.
    server.execute(
        f"CREATE VIEW IF NOT EXISTS {own.version} AS SELECT toUInt32({VERSION}) AS version"
    )
    check_version(server, own)
    server.execute(f"CREATE TABLE IF NOT EXISTS {own.definitions} {_DEFINITIONS}")
    server.execute(f"CREATE TABLE IF NOT EXISTS {own.samples} {_SAMPLES}")
    if not database.cluster:
        return
    spread = f"ENGINE = Distributed('{database.cluster}', '{database.name}'"
    for statement in (
        f"{whole.version} (version UInt32) {spread}, 'version')",
        f"{whole.definitions} AS {own.definitions} {spread}, 'definitions', route)",
        f"{whole.samples} AS {own.samples} {spread}, 'samples', route)",
    ):
        server.execute(f"CREATE TABLE IF NOT EXISTS {statement}")


def _shard_urls(server: Server, endpoint: Endpoint, database: Database) -> list[str]:
    """The server knows its shards' hosts, but not their HTTP ports."""
    rows = server.select(
        "SELECT toUInt64(replica_num), host_name FROM system.clusters WHERE cluster IN wanted",
        wanted=External("name String", rowbinary.string(database.cluster.encode())),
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
        hosts = [host.decode(errors="replace") for _, host in nodes]
        urls = {shard_url(endpoint, f"[{host}]" if ":" in host else host) for host in hosts}
    if len(urls) != len(nodes):
        raise SchemaError(
            f"cluster {database.cluster} has {len(nodes)} shards, and {len(urls)} addresses are "
            "known: list every shard's in the URL, as shards=HOST:PORT,HOST:PORT"
        )
    return sorted(urls)
