"""Three agents, two shards and a query, checked against the load's own CPU clock."""

import signal
import subprocess
from contextlib import ExitStack

import pytest

from support.agents import RunningAgent
from support.clickhouse import cluster
from support.containers import in_cgroup, new_cgroup
from support.fleet_store import label_weights
from support.profiler import EBPFPROF, TIMEOUT_S, Profiler, cpu_ns, process_state, wait_until
from support.profiles import MAIN, Recorded

pytestmark = [pytest.mark.live, pytest.mark.full, pytest.mark.timeout(600)]

TOLERANCE = 0.03
# Each preemption is a rounding error. At this rate they come to well under the tolerance.
OPTIONS = ("-F", 999, "--interval", "500ms", "--listen", "0", "--cpu-budget", "200%")
FOR_EVER_MS = 600_000


class Host:
    """A cgroup with a load that runs only when it is told to, and an agent."""

    def __init__(self, name, profiler, cgroup, program, url):
        self.name, self._profiler = name, profiler
        self._load = profiler.spawn_ready(*in_cgroup(cgroup, program, FOR_EVER_MS))
        self.pause()
        self._unseen_ns = cpu_ns(self._load.pid)
        spool = profiler.folder / name
        self._options = ("--cgroup", cgroup, "--node", name, "--push", url, "--spool", spool)
        self.start_agent()

    def start_agent(self):
        self.agent = RunningAgent(self._profiler, *OPTIONS, *self._options)

    def resume(self):
        self._load.send_signal(signal.SIGCONT)

    def pause(self):
        self._load.send_signal(signal.SIGSTOP)
        wait_until(lambda: process_state(self._load.pid) == "T")

    def used_ns(self):
        return cpu_ns(self._load.pid) - self._unseen_ns

    def queued(self):
        return self.agent.metric("ebpfprof_push_queue_parcels")


@pytest.fixture
def shards(tmp_path):
    with cluster(tmp_path / "clickhouse") as nodes:
        yield nodes


@pytest.fixture
def url(shards):
    return f"{shards[0].url('fleet')}?cluster=pair"


@pytest.fixture
def hosts(tmp_path, build, url):
    with ExitStack() as stack:
        cgroups = {name: stack.enter_context(new_cgroup(2, tmp_path)) for name in "abc"}
        profiler = stack.enter_context(Profiler(tmp_path))
        yield [Host(name, profiler, path, build("chain.c"), url) for name, path in cgroups.items()]


def work(hosts, *seconds):
    goals = {host: host.used_ns() + s * 1e9 for host, s in zip(hosts, seconds, strict=True)}
    for host in hosts:
        host.resume()
    for host, goal in goals.items():
        wait_until(lambda: host.used_ns() >= goal)  # noqa: B023
        host.pause()
    for host in hosts:
        host.agent.await_windows(2)


def query(url, *arguments):
    command = [EBPFPROF, "query", "--from", url, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)


def stored_ns(url, host):
    return label_weights(url).get("host", {}).get(host.name, 0)


def assert_totals(url, folder, hosts, least_ns):
    """Of each host: no less than `least_ns`, and no more than it has used."""
    for host in hosts:
        # After a long outage, an agent may pause for a minute before it tries again.
        wait_until(lambda: not host.queued(), interval_s=0.1, timeout_s=180)  # noqa: B023
        enough = least_ns[host] * (1 - TOLERANCE)
        wait_until(lambda: stored_ns(url, host) >= enough, interval_s=0.1)  # noqa: B023
        done = query(url, "--label", f"host={host.name}", "-o", folder / "merged.pb.gz")
        assert done.returncode == 0, done.stderr
        recorded = Recorded(folder / "merged.pb.gz", {}, done.stdout, done.stderr)
        total = sum(stack.weight for stack in recorded.stacks)
        assert enough <= total <= host.used_ns() * (1 + TOLERANCE)
        assert recorded.chains().most_common(1)[0][0] == (*MAIN, "outer", "middle", "leaf")
        assert recorded.strings[recorded.message.mapping[0].filename].endswith("/chain")


def test_totals_outlast_a_killed_shard_and_a_killed_agent(tmp_path, shards, url, hosts):
    work(hosts, 1.6, 1.8, 2.0)
    assert_totals(url, tmp_path, hosts, {host: host.used_ns() for host in hosts})
    assert all(int(node.sql("SELECT count() FROM fleet.samples")) for node in shards)

    killed_host = hosts[0]
    with shards[1].down():
        work(hosts, 0.5, 0.5, 0.5)
        in_closed_windows = {host: host.used_ns() for host in hosts}
        # Those windows are on the disk once later ones have followed them there.
        queued = killed_host.queued()
        killed_host.resume()
        wait_until(lambda: killed_host.queued() >= queued + 2)
        killed_host.agent.process.kill()
        killed_host.pause()
        killed_host.agent.process.wait()
        refused = query(url)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "a shard is down" in refused.stderr
    killed_host.start_agent()
    assert_totals(url, tmp_path, hosts, in_closed_windows)
    for host in hosts:
        host.agent.stop()
