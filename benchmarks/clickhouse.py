"""A simulated hour of a fleet in Debian's ClickHouse: what it takes to store, and to query.

python benchmarks/clickhouse.py [--hosts 1000] [--shards 2]
"""

import argparse
import gc
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from ebpfprof.export.clickhouse import rowbinary
from ebpfprof.export.clickhouse.encoding import StackDefinitions
from ebpfprof.export.clickhouse.server import ClickHouseServer
from ebpfprof.profile.model import Function, Location, Mapping
from ebpfprof.store.window import Matcher, WindowSelection

from support.clickhouse import cluster
from support.fleet_store import NOON, SECOND, Sender, label_weights, merged, sample, window

SERVICES, SERVICES_PER_HOST = 50, 8
STACKS_PER_SERVICE, FRAMES_PER_SERVICE, DEPTH, MOST_OWN_FRAMES = 2000, 1000, 30, 8
STACKS_PER_ROW, SAMPLES_PER_ROW = 32, 50
WINDOWS, WINDOWS_PER_INSERT = 360, 20
PERIOD = SECOND // 19
SCATTER = 0x9E3779B97F4A7C15  # makes of a stack's number a hash that compresses no better
HOUR = WindowSelection("cpu", NOON, NOON + 3600 * SECOND)

# Cubing a uniform number favours a service's first stacks.
ROWS = f"""
WITH number + {{first}} AS n, n % {SERVICES_PER_HOST} AS slot,
    intDiv(n, {SERVICES_PER_HOST}) % {{hosts}} * {{shards}} + {{shard}} AS host,
    intDiv(n, {SERVICES_PER_HOST} * {{hosts}}) AS tick, (host * 7 + slot) % {SERVICES} AS s,
    concat('service-', toString(s)) AS name, lower(hex(intHash64(host * 100 + slot))) AS pod,
    arrayMap(i -> toUInt32(1 + (i < {SAMPLES_PER_ROW - STACKS_PER_ROW})),
        range({STACKS_PER_ROW})) AS samples
SELECT toDate({NOON // SECOND // 86400}), host, 'cpu', name,
    {NOON} + tick * {10 * SECOND} + intHash32(host), intHash64(n), {10 * SECOND}, {PERIOD},
    concat('\\ncomm=', name, '\\ncontainer=', pod, '\\nhost=host-', toString(host),
        '\\npod=', name, '-', pod, '\\nservice=', name, '\\n'),
    {SAMPLES_PER_ROW * PERIOD},
    arrayMap(u -> {SCATTER} * toUInt64(s * {STACKS_PER_SERVICE} + u * u * u * {STACKS_PER_SERVICE}),
        arrayMap(i -> intHash32(n * 64 + i) / 4294967296, range({STACKS_PER_ROW}))),
    samples, arrayMap(count -> toUInt64(count) * {PERIOD}, samples)
FROM numbers({{count}})"""


def stacks_of(service):
    mapping = Mapping(f"/srv/service-{service}/bin/server", 0, 0, 0, random.randbytes(20).hex())
    frames = []
    for number in range(FRAMES_PER_SERVICE):
        name = f"service{service}::Handler{number // 8}::step{number}(Request const&)"
        function = Function(name, f"_ZN{name}", f"src/handlers/handler{number // 8}.cc", 10)
        frames.append(Location(function, mapping, number, 20))
    stacks = [random.choices(frames, k=DEPTH)]
    while len(stacks) < STACKS_PER_SERVICE:  # each branches off an earlier one
        own = random.randint(1, MOST_OWN_FRAMES)
        stacks.append(random.choices(frames, k=own) + random.choice(stacks)[own:])
    return stacks


def definition_rows(stacks):
    definer = StackDefinitions()
    for number, stack in enumerate(stacks):
        body = definer.bodies.pop(definer.define(stack))
        definer.bodies[rowbinary.UINT64.pack(number * SCATTER % 2**64)] = body
    place = rowbinary.UINT16.pack(NOON // SECOND // 86400) + bytes(4)
    return b"".join(place + key + rowbinary.string(body) for key, body in definer.bodies.items())


def load(nodes, url, stacks, hosts):
    Sender(url).send(window(sample("creates_the_schema", 1), start_ns=NOON - 86400 * SECOND))
    definitions, hosts = definition_rows(stacks), hosts // len(nodes)
    count = hosts * SERVICES_PER_HOST * WINDOWS_PER_INSERT
    for shard, node in enumerate(nodes):
        ClickHouseServer(Sender(node.url("fleet")).client).insert(
            "fleet.definitions", definitions, {}
        )
        for first in range(0, count * WINDOWS // WINDOWS_PER_INSERT, count):
            rows = ROWS.format(
                first=first, count=count, hosts=hosts, shards=len(nodes), shard=shard
            )
            node.sql(f"INSERT INTO fleet.samples {rows}")
    while any(node.sql("SELECT count() FROM system.merges") != "0" for node in nodes):
        time.sleep(1)


def report_sizes(nodes):
    for table in ("samples", "definitions"):
        query = "SELECT count(), sum(rows), sum(bytes_on_disk) FROM system.parts"
        query += f" WHERE active AND database = 'fleet' AND table = '{table}'"
        shards = [map(int, node.sql(query).split()) for node in nodes]
        parts, rows, size = map(sum, zip(*shards, strict=True))
        print(f"{table}: {rows} rows in {parts} parts, {size / 1e6:.0f} MB, {size // rows} B a row")


def clocks(nodes):
    """Seconds: of the wall, of our CPU, and of the servers'."""
    stats = [Path(f"/proc/{node.process.pid}/stat").read_text().split() for node in nodes]
    ticks = sum(int(stat[13]) + int(stat[14]) for stat in stats)
    return time.perf_counter(), time.process_time(), ticks / os.sysconf("SC_CLK_TCK")


def timed(title, nodes, action, times=1):
    before = clocks(nodes)
    result = action()
    wall, own, servers = (
        (b - a) * 1000 / times for a, b in zip(before, clocks(nodes), strict=True)
    )
    print(f"{title}: {wall:.0f} ms; CPU {own:.1f} ms here, {servers:.1f} ms in the servers")
    return result


def hottest(url, selection):
    weights = Counter()
    for one in merged(url, selection).samples:
        weights[one.stack[0].innermost().name] += one.values[1]
    return dict(weights.most_common())


def time_queries(nodes, url, hosts):
    one_service = HOUR._replace(matchers=(Matcher("service", "service-7"),))
    total = hosts * WINDOWS * SERVICES_PER_HOST * SAMPLES_PER_ROW * PERIOD
    for _ in range(3):
        of_one = timed("hottest functions, one service", nodes, lambda: hottest(url, one_service))
        of_all = timed("hottest functions, all services", nodes, lambda: hottest(url, HOUR))
        ranks = timed("ranking", nodes, lambda: label_weights(url, HOUR)["service"])
        assert sum(of_all.values()) == sum(ranks.values()) == total
        assert sum(of_one.values()) == ranks["service-7"]


def time_inserts(nodes, url, stacks, count=200):
    def row(service):
        own = stacks[service * STACKS_PER_SERVICE :][:STACKS_PER_SERVICE]
        drawn = random.choices(own, k=STACKS_PER_ROW)
        return [sample(stack, PERIOD, service=f"service-{service}") for stack in drawn]

    sender = Sender(url)
    windows = [
        window(*[one for service in range(SERVICES_PER_HOST) for one in row(service)])
        for _ in range(count)
    ]
    pack, deliver = sender.dialect.pack, sender.dialect.deliver
    batches = timed("packing a window", nodes, lambda: [p for w in windows for p in pack(w)], count)
    print(f"a batch: {len(batches[-1]) // 1000} kB")
    for title in ("with new stacks", "with none new"):
        timed(
            f"delivering a window {title}",
            nodes,
            lambda: [deliver(batch, sender.client) for batch in batches],
            count,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=2)
    options = parser.parse_args()
    if options.hosts % options.shards:
        parser.error("the shards must divide the hosts")
    random.seed(0)
    gc.set_threshold(1_000_000)  # as the command does
    stacks = [stack for service in range(SERVICES) for stack in stacks_of(service)]
    with tempfile.TemporaryDirectory() as folder, cluster(Path(folder), options.shards) as nodes:
        url = f"{nodes[0].url('fleet')}?cluster=pair"
        timed("loading", nodes, lambda: load(nodes, url, stacks, options.hosts))
        report_sizes(nodes)
        time_queries(nodes, url, options.hosts)
        print("through the Distributed tables:")
        time_inserts(nodes, url, stacks)
        print("straight to a shard:")
        time_inserts(nodes, nodes[0].url("fleet"), stacks)


if __name__ == "__main__":
    main()
