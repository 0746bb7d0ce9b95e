"""The writer and the reader against Debian's ClickHouse, and against today's engine."""

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.export.clickhouse.schema import DAY_NS
from ebpfprof.export.exporter import RetryError
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import Function, Line, Location, Mapping, Sample, ValueType
from ebpfprof.store.window import Matcher, WindowSelection

from support.chdb_server import chdb_node
from support.clickhouse import cluster
from support.fleet_store import (
    CPU,
    EVER,
    NOON,
    SECOND,
    Sender,
    Store,
    label_weights,
    merged,
    of_many_hosts,
    sample,
    stack_weights,
    window,
)
from support.profiler import wait_until
from support.tools import PROGRAMS

pytestmark = pytest.mark.live

HOSTILE = [
    "'); DROP TABLE samples; --",
    'a"b`c\\',
    "\\n",
    "\nhost=a\n",
    "nul\0after",
    "stray \udcff\udc80",
    "ends in \r",
    "żółw 🐢",
    "long" * 20_000,
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("clickhouse")) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def chdb(tmp_path_factory):
    with chdb_node(tmp_path_factory.mktemp("chdb")) as node:
        yield node


@pytest.fixture(params=["one node", "two shards", "chdb"])
def store(request):
    if request.param == "chdb":
        return Store([request.getfixturevalue("chdb")])
    return Store(request.getfixturevalue("shards")[: 1 if request.param == "one node" else 2])


def test_a_stack_comes_back_whole_and_is_the_same_on_every_host(store):
    outer, inner = Function("f<int>", "_Z1fIiEv", "f.cc", 3), Function("g", "", "g.h", 8)
    for host, base in (("a", 0x1000), ("b", 0x9000)):
        mapping = Mapping("/bin/shop", base, base + 99, 0, "c0ffee")
        leaf = Location(outer, mapping, base + 1, 12, (Line(inner, 9),))
        store.send(window(sample([leaf, Location(inner, None, 0)], 5), host=host))
    profile = merged(store.url)
    assert profile[:6] == (CPU, 1, CPU[1], 7, NOON, 10 * SECOND)
    [one] = profile.samples
    leaf, root = one.stack
    assert (one.values, one.labels, root.function, root.mapping) == ((2, 10), (), inner, None)
    assert (leaf.function, leaf.line) == (outer, 12)
    assert [(line.function, line.number) for line in leaf.inlined] == [(inner, 9)]
    assert profile.mappings == [leaf.mapping] == [Mapping("/bin/shop", 0, 0, 0, "c0ffee")]


def test_selection_by_time_kind_and_labels(store):
    midnight = NOON + DAY_NS // 2
    waits, off_cpu = window(), (ValueType("off_cpu", "nanoseconds"),)
    waits.profile.samples.append(Sample(sample("w", 0).stack, (16,), (("service", "shop"),)))
    store.send(
        window(sample("a", 1, pod="p"), sample("b", 2, service="db"), start_ns=midnight - 1),
        window(sample("c", 4, pod="pp"), sample("", 8), start_ns=midnight, host="b"),
        waits._replace(
            kind="offcpu", profile=waits.profile._replace(sample_types=off_cpu, default_type=0)
        ),
    )
    for selection, expected in [
        (EVER._replace(until_ns=midnight), {"a": 1, "b": 2}),
        (EVER._replace(since_ns=midnight), {"a": 1, "b": 2, "c": 4, "": 8}),
        (EVER._replace(since_ns=midnight - 1 + 10 * SECOND), {"c": 4, "": 8}),
        (EVER._replace(until_ns=NOON), {}),
        (EVER._replace(matchers=(Matcher("service", "db"),)), {"b": 2}),
        (EVER._replace(matchers=(Matcher("service", "db", True), Matcher("host", "a"))), {"a": 1}),
        (EVER._replace(matchers=(Matcher("pod", "p"),)), {"a": 1}),
        (EVER._replace(matchers=(Matcher("pod", "p", True),)), {"b": 2, "c": 4, "": 8}),
        (EVER._replace(matchers=(Matcher("pod", ""),)), {"b": 2, "": 8}),
        (EVER._replace(matchers=(Matcher("pod", "", True),)), {"a": 1, "c": 4}),
    ]:
        assert stack_weights(store.url, selection) == expected, selection
    profile = merged(store.url, WindowSelection("offcpu", 0, midnight))
    assert (profile.sample_types, [s.values for s in profile.samples]) == (off_cpu, [(16,)])
    assert label_weights(store.url) == {
        "host": {"a": 3, "b": 12},
        "service": {"shop": 13, "db": 2},
        "pod": {"p": 1, "pp": 4},
    }
    assert stack_weights(store.url, max_stacks=2) == {"": 8, "c": 4, "[lighter stacks]": 3}


def test_a_repeated_batch_counts_once_before_any_merge(store):
    windows = of_many_hosts()
    store.send(windows[0])
    store.on_each("SYSTEM STOP MERGES")
    try:
        store.send(*windows)
        Sender(store.url).send(*windows)
        assert sum(store.rows("samples")) == 13
        assert stack_weights(store.url) == {"work main": 30}
        assert label_weights(store.url)["service"] == {"shop": 30}
    finally:
        store.on_each("SYSTEM START MERGES")


def test_hostile_text_survives(store):
    frames = {text: [Location(Function(text, text, text), None, 0)] for text in HOSTILE}
    store.send(window(*[sample(frames[text], 1, service=text, pod=text) for text in HOSTILE]))
    each = dict.fromkeys(HOSTILE, 1)
    assert label_weights(store.url) == {"host": {"a": len(each)}, "service": each, "pod": each}
    for text in HOSTILE:
        matchers = (Matcher("service", text), Matcher("pod", text), Matcher(text, ""))
        assert stack_weights(store.url, EVER._replace(matchers=matchers)) == {text: 1}


def test_definitions_are_sent_once_and_again_when_the_server_has_lost_them(store):
    store.send(window(sample("old main", 1)))
    store.on_each("CREATE TABLE {db}.backup ENGINE = Memory AS SELECT * FROM {db}.definitions")
    before = sum(store.rows("definitions"))
    store.send(window(sample("old main", 1)))
    assert sum(store.rows("definitions")) == before

    store.send(window(sample("new main", 1)))
    store.on_each("TRUNCATE TABLE {db}.definitions")
    store.on_each("INSERT INTO {db}.definitions SELECT * FROM {db}.backup")
    assert stack_weights(store.url) == {"old main": 2, "[missing from the database]": 1}
    store.send(window(sample("new main", 1)))
    assert stack_weights(store.url) == {"old main": 2, "new main": 2}

    store.on_each("DROP DATABASE {db}")
    store.send(window(sample("new main", 1)))
    assert stack_weights(store.url) == {"new main": 1}


def test_dropping_a_day_leaves_the_next_whole(store):
    store.send(window(sample("f main", 1)), window(sample("f main", 2), start_ns=NOON + DAY_NS))
    for table in ("samples", "definitions"):
        store.on_each(f"ALTER TABLE {{db}}.{table} DROP PARTITION '2023-11-15'")
    assert stack_weights(store.url) == {"f main": 2}


def test_a_new_server_expires_days_by_itself(chdb):
    store, today = Store([chdb]), int(chdb.sql("SELECT toUnixTimestamp(now())")) * SECOND
    store.send(window(sample("f main", 1)), window(sample("f main", 2), start_ns=today))
    for table, days in (("samples", 30), ("definitions", 31)):
        store.on_each(f"ALTER TABLE {{db}}.{table} MODIFY TTL day + INTERVAL {days} DAY")
    wait_until(lambda: stack_weights(store.url) == {"f main": 2})


@pytest.mark.parametrize("store", ["one node", "chdb"], indirect=True)
def test_tables_of_format_1_stay_readable(store):
    for statement in (PROGRAMS / "clickhouse_format_1.sql").read_text().split(";\n")[:-1]:
        store.on_each(statement)
    assert label_weights(store.url) == {"host": {"a\nb": 14}, "service": {"shop": 14}}
    profile = merged(store.url)
    [one] = profile.samples
    [leaf] = one.stack
    assert (profile[3:6], one.values) == ((7, NOON, 10), (2, 14))
    assert (leaf.function, leaf.line, leaf.innermost().name) == (("f", "_f", "f.c", 3), 12, "g")
    assert (leaf.mapping.path, leaf.mapping.build_id) == ("/bin/x", "c0")


def test_another_format_is_neither_read_nor_written(store):
    store.send(window(sample("f", 1)))
    store.on_each("DROP TABLE {db}.version")
    store.on_each("CREATE VIEW {db}.version AS SELECT toUInt32(2) AS version")
    for send in (store.send, Sender(store.url).send):
        with pytest.raises(RetryError, match="have format 2, and this ebpfprof knows format 1"):
            send(window(sample("f", 1)))
    with pytest.raises(ProfilerError, match="have format 2"):
        merged(store.url)
    assert sum(store.rows("samples")) == 1


def test_a_database_that_nobody_has_written_to(store):
    with pytest.raises(ProfilerError, match="tables are missing"):
        merged(store.url)


def test_losses_are_those_of_the_hosts_with_selected_samples(store):
    for host, service, losses in [
        ("a", "shop", Losses(1, 2, 3, 4)),
        ("b", "bank", Losses(samples=10)),
    ]:
        whole = window(sample("work", 5, service=service), host=host)
        store.send(whole._replace(profile=whole.profile._replace(losses=losses)))
    assert merged(store.url).losses == Losses(11, 2, 3, 4)
    of_bank = EVER._replace(matchers=(Matcher("service", "bank", False),))
    assert merged(store.url, of_bank).losses == Losses(samples=10)
    assert stack_weights(store.url) == {"work": 10}
    assert label_weights(store.url)["service"] == {"shop": 5, "bank": 5}
