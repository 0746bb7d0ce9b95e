"""What the first release wrote opens whole. That release itself writes it, and reads it back."""

import os
import shutil
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.agents import RunningAgent
from support.clickhouse import cluster
from support.profiler import EBPFPROF, Profiler, let_spin, wait_until
from support.profiles import MAIN, Recorded
from support.push_servers import Otlp, Parca, Pyroscope
from support.released import install_release
from support.tools import run, skip_without

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")
FOR_EVER_MS = 600_000
SERVICES = {"cpu": "chain", "offcpu": "sleep"}  # of the agent's targets, by the kind of window
# A mode's workload, and a function that it is known to be found in.
WORK = {
    "cpu": (("chain.c",), "leaf"),
    "offcpu": (("waits.c", "naps", 5, 20), "main"),
    "wall": (("waits.c", "naps", 5, 20), "main"),
    "heap": (("heap.c", "kinds", 1), "keeps_grown_10_to_5000"),
}


def contents(recorded):
    """Each value, by frames and labels. Addresses are left out: newer files hide some."""
    found = Counter()
    for stack in recorded.stacks:
        places = tuple((each.name, each.file, each.line) for each in recorded.source(stack))
        files = tuple(map(recorded.file_of, stack.locations))
        for name, value in stack.values.items():
            found[places, stack.kernel, files, frozenset(stack.labels.items()), name] += value
    return +found


def written_by(program, folder, *arguments):
    run(program, *arguments, "-o", folder / "read.pb.gz")
    return Recorded(folder / "read.pb.gz")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if os.geteuid():
        skip_without("root")
    return install_release(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("mode", WORK)
def test_a_raw_capture_and_a_profile(release, build, tmp_path, mode):
    (source, *arguments), function = WORK[mode]
    options = ("--sample-bytes", 1) if mode == "heap" else ("-F", 999)
    files = ("--raw", tmp_path / "old.raw", "-o", tmp_path / "old.pb.gz")
    run(release, "--mode", mode, *options, *files, "--", build(source, "-g"), *arguments)
    old = Recorded(tmp_path / "old.pb.gz")
    assert old.through(function)

    for command in (("replay", tmp_path / "old.raw"), ("report", old.path)):
        new = written_by(EBPFPROF, tmp_path, *command)
        assert contents(new) == contents(old), command
        assert new.message.time_nanos == old.message.time_nanos
        assert new.message.duration_nanos == old.message.duration_nanos


def run_agent(profiler, program, workload, node, *options):
    """For a few windows, in each of which the target has run."""
    target = profiler.spawn_ready(workload, FOR_EVER_MS)
    sleeper = profiler.spawn("sleep", "infinity")
    sampling = ("--pid", f"{target.pid},{sleeper.pid}", "--offcpu", "-F", 499, "--node", node)
    pace = ("--interval", "300ms", "--cpu-budget", "200%", "--listen", "0")
    agent = RunningAgent(profiler, *sampling, *pace, *options, program=(program,))
    for _ in range(2):
        let_spin(target.pid, 100)
        agent.await_windows(1)
    target.kill()
    return agent


def pushing_to(*urls):
    return [word for url in urls for word in ("--push", url)]


@pytest.fixture(scope="module")
def old(release, build, tmp_path_factory):
    """The release's agent has run twice: as `delivered`, and as `spooled` with all servers down."""
    folder = tmp_path_factory.mktemp("agent")
    with ExitStack() as stack:
        [node] = stack.enter_context(cluster(folder / "clickhouse", 1))
        profiler = stack.enter_context(Profiler(folder))
        chain = build("chain.c")
        servers, database = [Pyroscope(), Parca(), Otlp()], node.url("fleet")
        for server in servers:
            stack.callback(server.stop)
        pushes = pushing_to(database, *(server.url for server in servers))

        first = run_agent(profiler, release, chain, "delivered", "--push", database)
        wait_until(lambda: first.metric("ebpfprof_push_parcels_total", result="sent"))
        first.stop()
        wanted = {"store": folder / "store", "database": database, "pushes": pushes}
        with node.down():
            run_agent(profiler, release, chain, "spooled", *pushes).stop()
        shutil.copytree(folder / "store", folder / "untouched")
        yield SimpleNamespace(
            profiler=profiler, servers=servers, copy=folder / "untouched", **wanted
        )


@pytest.fixture(scope="module")
def upgraded(old, build):
    """Today's agent has then run in the same store, with the servers up."""
    for server in old.servers:
        server.start()
    agent = run_agent(old.profiler, EBPFPROF, build("chain.c"), "upgraded", *old.pushes)
    wait_until(lambda: not agent.metric("ebpfprof_push_queue_parcels"), interval_s=0.1)
    for fate in ("rejected", "dropped"):
        assert not agent.metric("ebpfprof_push_parcels_total", result=fate), agent.log()
    agent.stop()


def query(program, folder, kind, host, *source):
    """By filters, since a query's profile has no labels."""
    labels = ("--label", f"host={host}", "--label", f"service={SERVICES[kind]}")
    return written_by(program, folder, "query", "--since", "3h", "--mode", kind, *labels, *source)


def weights(recorded):
    found = Counter()
    for stack in recorded.stacks:
        found[stack.user, stack.kernel] += stack.weight
    return found


@pytest.fixture(scope="module", params=SERVICES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def truth(release, old, kind, tmp_path_factory):
    """What the release finds in its own store, by host."""
    folder, hosts = tmp_path_factory.mktemp("truth"), ("delivered", "spooled")
    found = {host: query(release, folder, kind, host, "--store", old.copy) for host in hosts}
    assert all(CHAIN in each.chains() if kind == "cpu" else each.stacks for each in found.values())
    return found


def test_a_store_is_read_and_continued(old, upgraded, truth, kind, tmp_path):
    assert list(old.copy.glob("rollups/*/*.pb.gz"))
    for host, wanted in truth.items():
        for store in (old.copy, old.store):
            found = query(EBPFPROF, tmp_path, kind, host, "--store", store)
            assert contents(found) == contents(wanted)
    assert query(EBPFPROF, tmp_path, kind, "upgraded", "--store", old.store).stacks


def test_clickhouse_tables_are_read_and_continued(old, upgraded, truth, kind, tmp_path):
    added = {"upgraded": query(EBPFPROF, tmp_path, kind, "upgraded", "--store", old.store)}
    for host, wanted in (truth | added).items():
        found = query(EBPFPROF, tmp_path, kind, host, "--from", old.database)
        assert weights(found) == weights(wanted), host


def test_a_spool_is_delivered(old, upgraded, truth, kind):
    """ClickHouse's part of it is the host `spooled` above."""
    assert len({path.parent for path in old.copy.glob("spool/*/*.parcel")}) == 4
    assert not [server.refusals for server in old.servers if server.refusals]
    total, service = weights(truth["spooled"]).total(), SERVICES[kind]
    sample_type = kind.replace("off", "off_")
    pyroscope, parca, otlp = old.servers
    assert pyroscope.total(sample_type, host="spooled", service_name=service) == total
    assert parca.total(sample_type, host="spooled", service=service) == total
    rounded = otlp.total(sample_type, **{"host.name": "spooled", "service.name": service})
    assert rounded == pytest.approx(total, rel=0.05)  # to whole periods
