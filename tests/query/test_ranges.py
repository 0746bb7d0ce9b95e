"""An agent's windows lie on round times, and a query takes those that overlap its range."""

import os
import re
import subprocess
from datetime import UTC, datetime

import pytest

from ebpfprof.store import blocks

from support.agents import RunningAgent
from support.chdb_server import chdb_node
from support.clickhouse import cluster
from support.fleet_store import Store
from support.profiler import EBPFPROF, Profiler
from support.windows import HOUR, NOON, sample, store, window

pytestmark = pytest.mark.live

MIDNIGHT = NOON + 12 * HOUR


def test_windows_lie_on_round_times(tmp_path, build):
    with Profiler(tmp_path) as profiler:
        pid = profiler.spawn(build("steps.c"), 100_000, 0).pid
        agent = RunningAgent(profiler, "--pid", pid, "--interval", "300ms", "--listen", "0")
        agent.await_windows(4)
        agent.stop()
    spans = []
    for path in sorted(tmp_path.glob("store/cpu/[0-9]*")):
        with path.open("rb") as file:
            spans += [
                (each.times.first_start_ns, each.times.end_ns) for each in blocks.read_blocks(file)
            ]
    assert [start for start, _ in spans[1:]] == [end for _, end in spans[:-1]]
    # A cut that comes over a second late stays where it is.
    assert sum(start % 300_000_000 == 0 for start, _ in spans) >= 3


def windows():
    """Off the round times, as the first release cut them. One is idle, and then comes a gap."""
    idle = window(MIDNIGHT + 17)
    return [
        window(MIDNIGHT - 3, sample("main;first", 10), sample("main;scan", 5, "db")),
        window(MIDNIGHT + 7, sample("main;second", 8)),
        idle._replace(profile=idle.profile._replace(samples=[])),
        window(MIDNIGHT + 29, sample("main;third", 6)),
    ]


@pytest.fixture(
    scope="module",
    params=[
        "store",
        "ClickHouse",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("shards", "chdb")),
    ],
)
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    if request.param == "store":
        store(folder, windows())
        yield ["--store", folder]
    elif request.param == "chdb":
        with chdb_node(folder) as node:
            yield filled([node])
    else:
        with cluster(folder) as nodes:
            yield filled(nodes if request.param == "shards" else nodes[:1])


def filled(nodes):
    database = Store(nodes)
    database.send(*windows())
    return ["--from", database.url]


def time(offset):
    return datetime.fromtimestamp(MIDNIGHT + offset, UTC).isoformat()


def query(source, since, until, *more):
    command = [EBPFPROF, "query", *source, "--since", time(since), "--until", time(until), *more]
    environment = os.environ | {"TZ": "UTC"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    return done.stdout + done.stderr


def test_a_query_takes_the_windows_that_overlap_and_says_so(source):
    for asked, seconds, covered, bounds in [
        ((8, 15), 8, 10, (7, 17)),
        ((7, 8, "--by", "service"), 8, 10, (7, 17)),
        ((1, 2), 15, 10, (-3, 7)),  # it starts on the day before
        ((-3, 39, "--label", "service=db"), 5, 40, (-3, 39)),
    ]:
        shown = query(source, *asked)
        assert shown.startswith(f"{seconds}.00 s of CPU time in {covered}.00 s recorded"), shown
        assert re.search(r"from (\S+) to (\S+00:00)", shown).groups() == tuple(map(time, bounds))
    assert "was idle" in query(source, 18, 20)
    assert "was idle" not in query(source, 27, 29)
    assert "scaled by 2, to" in query(
        source, 7, 27, "--diff-since", time(0), "--diff-until", time(1)
    )
