"""Two real shards: their creation, their outages, and clusters that will not do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.export.exporter import RetryError

from support.clickhouse import cluster
from support.fleet_store import (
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

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("clickhouse")) as nodes:
        yield nodes


@pytest.fixture
def sharded(shards):
    return Store(shards)


def test_a_user_who_may_only_read(sharded):
    sharded.send(*of_many_hosts())
    assert label_weights(sharded.url, user="reader", password="sesame")["service"] == {"shop": 30}
    with pytest.raises(ProfilerError, match="Wrong password"):
        label_weights(sharded.url, user="reader", password="barley")


def test_agents_that_start_together_create_one_schema(sharded):
    def insist(one):
        def is_delivered():
            try:
                Sender(sharded.url).send(one)
            except RetryError:
                return False
            return True

        wait_until(is_delivered)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(insist, of_many_hosts()))
    assert all(sharded.rows("samples"))
    for node in sharded.nodes:  # without being told of the cluster
        assert stack_weights(node.url(sharded.name)) == {"work main": 30}


def test_a_shard_is_killed_and_restarted(sharded, shards):
    before, during, unborn = of_many_hosts(), of_many_hosts(), Store(shards)
    sharded.send(*before)
    assert all(sharded.rows("samples"))
    with shards[1].down():
        for one in during:
            with pytest.raises(RetryError):
                sharded.send(one)
        for query in (merged, label_weights):
            with pytest.raises(ProfilerError, match="a shard is down"):
                query(sharded.url)
        with pytest.raises(RetryError, match=f"tables on the shard at http://{shards[1].address}"):
            unborn.send(before[0])
    assert stack_weights(sharded.url) == {"work main": 30}
    sharded.send(*during, *before)
    assert stack_weights(sharded.url) == {"work main": 60}
    unborn.send(*before)
    assert stack_weights(unborn.url) == {"work main": 30}


def test_a_shard_that_comes_back_empty_gets_its_tables_again(sharded, shards):
    windows = of_many_hosts()
    sharded.send(*windows)
    shards[1].sql(f"DROP DATABASE {sharded.name}")
    with pytest.raises(ProfilerError, match="tables are missing"):
        merged(sharded.url)
    sharded.send(*reversed(windows))
    assert stack_weights(sharded.url) == {"work main": 30}


def test_agents_may_write_straight_to_their_shards(shards, sharded):
    listed = ",".join(node.address for node in shards)
    Sender(f"{sharded.url}&shards={listed}").send(window(sample("f", 1)))
    for node in shards:
        Sender(node.url(sharded.name)).send(window(sample("f", 2)))
    assert stack_weights(shards[0].url(sharded.name)) == {"f": 5}


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("cluster=other", "no cluster other"),
        ("cluster=mirrored", "has replicas"),
        ("cluster=pair&shards=127.0.0.1", "has 2 shards, and 1 addresses"),
    ],
)
def test_an_unfit_cluster_keeps_the_batch(shards, sharded, query, complaint):
    with pytest.raises(RetryError, match=complaint):
        Sender(f"{shards[0].url(sharded.name)}?{query}").send(window(sample("f", 1)))
