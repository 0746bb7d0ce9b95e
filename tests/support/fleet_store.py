"""Hand-made windows, and both ends of ClickHouse as an agent and a query use them."""

import os
from collections import Counter
from contextlib import closing

from ebpfprof.export.clickhouse.reader import ClickHouseSource
from ebpfprof.export.clickhouse.writer import ClickHouseExporter
from ebpfprof.export.client import HttpClient
from ebpfprof.export.endpoint import parse
from ebpfprof.profile.model import Function, Location, Profile, Sample, ValueType
from ebpfprof.store.window import ProfileWindow, WindowSelection

from support.profiler import TIMEOUT_S

SECOND = 10**9
NOON = 1_700_049_600 * SECOND  # of 2023-11-15
CPU = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
EVER = WindowSelection("cpu", 0, 2**63)


def sample(stack, weight, **labels):
    """`stack` is a list of locations, or names with the leaf first."""
    if isinstance(stack, str):
        stack = [Location(Function(name, name), None, 0) for name in stack.split()]
    return Sample(stack, (1, weight), tuple(({"service": "shop"} | labels).items()))


def window(*samples, start_ns=NOON, host="a"):
    profile = Profile(CPU, 1, CPU[1], 7, start_ns, 10 * SECOND, [], list(samples))
    return ProfileWindow(os.urandom(16).hex(), "cpu", {"host": host}, profile)


class Sender:
    def __init__(self, url):
        endpoint = parse(url)._replace(timeout_s=TIMEOUT_S)
        self.ClickHouseExporter, self.client = ClickHouseExporter(endpoint), HttpClient(endpoint)

    def send(self, *windows):
        for one in windows:
            for batch in self.ClickHouseExporter.pack(one):
                self.ClickHouseExporter.deliver(batch, self.client)


def merged(url, selection=EVER, **options):
    with closing(ClickHouseSource(parse(url), **options)) as source:
        return source.merged(selection)


def label_weights(url, selection=EVER, **credentials):
    with closing(ClickHouseSource(parse(url)._replace(**credentials))) as source:
        return source.label_weights(selection)


def stack_weights(url, selection=EVER, **options):
    weights = Counter()
    for one in merged(url, selection, **options).samples:
        weights[" ".join(location.function.name for location in one.stack)] += one.values[-1]
    return weights


def of_many_hosts():
    return [window(sample("work main", 5), host=f"host{n}") for n in range(6)]


class Store:
    """A new database, on one node or across several."""

    def __init__(self, nodes):
        self.nodes, self.name = nodes, f"test_{os.urandom(4).hex()}"
        self.url = nodes[0].url(self.name) + ("?cluster=pair" if len(nodes) > 1 else "")
        self.send = Sender(self.url).send

    def on_each(self, statement):
        return [node.sql(statement.format(db=self.name)) for node in self.nodes]

    def rows(self, table):
        return [int(count) for count in self.on_each(f"SELECT count() FROM {{db}}.{table}")]
