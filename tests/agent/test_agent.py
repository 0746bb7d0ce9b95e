"""`ebpfprof agent`, on load whose amount is known."""

import base64
import configparser
import gzip
import os
import signal
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import Matcher, WindowSelection

from support.agents import RunningAgent, with_store
from support.containers import in_cgroup, new_cgroup, remove_cgroup
from support.profiler import EBPFPROF, cpu_ns, wait_until
from support.profiles import Recorded
from support.push_servers import Pyroscope
from support.tools import REPOSITORY, go_pprof
from support.wire import Message, Pprof

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

BRISK = ("--interval", "200ms", "--listen", "0", "--cpu-budget", "200%")
FOR_EVER_MS = 600_000
POD = "0b5e3f52-1f4c-4c57-9d0e-7a1f6a2b9c11"
CONTAINER = "ab" * 32


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def spinner(profiler, build):
    return profiler.spawn_ready(build("chain.c"), FOR_EVER_MS)


def weights(store, kind="cpu", **labels):
    matchers = tuple(Matcher(*pair) for pair in labels.items())
    return StoreSource(str(store)).label_weights(WindowSelection(kind, 0, 1 << 62, matchers))


def test_windows_adjoin_and_add_up(profiler, build, store):
    command = ("--", build("weights.c"), "split")
    options = ("-F", 999, "--store", store, "--offcpu", "--label", "env=test", "--node", "n1")
    server = profiler.enter_context(Pyroscope())
    agent = RunningAgent(profiler, *BRISK, *options, "--push", server.url, *command)
    agent.finish()
    truth = float(agent.process.stdout.read()) * 1e9
    found = weights(store)
    assert found["service"] == {"weights": pytest.approx(truth, rel=0.1)}
    assert found["service"]["weights"] == found["env"]["test"] == found["host"]["n1"]
    assert found.keys().isdisjoint({"pid", "tid"})
    assert weights(store, "offcpu").get("state", {}).keys() <= {"runnable", "sleeping", "io"}

    assert 0 < server.total("cpu", env="test") <= found["env"]["test"]  # the rest is spooled
    batches = [Message(each.body).messages(1)[0].messages(2)[0] for each in server.requests]
    windows = [Pprof(gzip.decompress(batch.bytes(1))) for batch in batches]
    spans = sorted({(each.time_ns, each.time_ns + each.duration_ns) for each in windows})
    gaps = [second[0] - first[1] for first, second in pairwise(spans)]
    assert 0 in gaps
    assert all(gap == 0 or gap >= 0.2e9 for gap in gaps)  # a window without samples is not sent


def test_sigterm_delivers_the_open_window(profiler, spinner, store):
    agent = RunningAgent(profiler, "--pid", spinner.pid, "--store", store, "--interval", "1h")
    start = cpu_ns(spinner.pid)
    wait_until(lambda: cpu_ns(spinner.pid) > start + 0.7e9)
    agent.stop()
    assert weights(store)["service"].keys() == {"chain"}


def test_routes(profiler, spinner, store, tmp_path):
    options = ("--pid", spinner.pid, "--store", store, "-F", 499, "--offcpu", "--label", "a=b")
    agent = RunningAgent(profiler, *options, "--listen", "0")
    assert agent.get("/healthz") == (200, b"ok\n")
    pulled = tmp_path / "pulled.pb.gz"
    environment = os.environ | {"PPROF_TMPDIR": str(tmp_path), "NO_PROXY": "*"}
    url = f"{agent.url}/debug/pprof/profile?seconds=1"
    go_pprof("-symbolize=none", "-proto", f"-output={pulled}", url, env=environment)
    recorded = Recorded(pulled)
    assert recorded.message.duration_nanos >= 1e9
    assert {stack.labels["a"] for stack in recorded.through("leaf")} == {"b"}
    assert agent.get("/debug/pprof/offcpu?seconds=0.1")[0] == 200

    assert (
        agent.metric("ebpfprof_stacks_total", kind="cpu", unwind="complete") >= recorded.samples()
    )
    assert agent.metric("ebpfprof_frequency_hertz") == 499
    assert agent.metric("process_cpu_seconds_total") > 0
    for seconds in ("0", "-1", "601", "nan", "1e3"):
        assert agent.get(f"/debug/pprof/profile?seconds={seconds}")[0] == 400
    assert agent.get("/debug/pprof/heap")[0] == 404
    assert agent.get("/metrics", Host="rebound.example")[0] == 403
    agent.stop()
    assert sum(weights(store)["service"].values()) >= recorded.weight("leaf")


def test_token(profiler, spinner, store, tmp_path):
    secret = tmp_path / "token"
    secret.write_text("first-s3cret\n")
    options = ("--pid", spinner.pid, "--store", store, "--listen-token-file", secret)
    agent = RunningAgent(profiler, *BRISK, *options)
    basic = base64.b64encode(b"anyone:first-s3cret").decode()
    answers = {"": 401, "Bearer wrong": 401, "Bearer first-s3cret": 200, f"Basic {basic}": 200}
    assert {given: agent.get("/metrics", Authorization=given)[0] for given in answers} == answers
    assert agent.get("/debug/pprof/profile?seconds=1")[0] == 401
    assert agent.get("/healthz")[0] == 200

    secret.write_text("second-s3cret")
    agent.process.send_signal(signal.SIGHUP)
    agent.await_log("Reloaded")
    assert agent.get("/metrics", Authorization="Bearer first-s3cret")[0] == 401
    assert agent.get("/metrics", Authorization="Bearer second-s3cret")[0] == 200
    assert "s3cret" not in agent.log()


def test_command_does_not_inherit_secrets(profiler, store):
    environment = {"EBPFPROF_TOKEN": "s3cret", "KEPT": "1", "EBPFPROF_STOR": "x"}
    agent = RunningAgent(profiler, "--store", store, "--", "env", environment=environment)
    agent.finish()
    printed = agent.process.stdout.read()
    assert (b"KEPT=1" in printed, b"s3cret" in printed) == (True, False)
    assert "unknown variable EBPFPROF_STOR; is it EBPFPROF_STORE?" in agent.log()


def test_reload(profiler, spinner, store, tmp_path):
    config = tmp_path / "agent.toml"
    config.write_text('frequency = 499\nlabel = {stage = "first"}')
    agent = RunningAgent(
        profiler, *BRISK, "--config", config, "--pid", spinner.pid, "--store", store
    )
    wait_until(lambda: "stage" in weights(store))

    config.write_text("frequenzy = 1")
    agent.process.send_signal(signal.SIGHUP)
    agent.await_log("unknown key frequenzy; is it frequency?")
    assert agent.metric("ebpfprof_frequency_hertz") == 499

    config.write_text('frequency = 299\noffcpu = true\nlabel = {stage = "second"}')
    agent.process.send_signal(signal.SIGHUP)
    agent.await_log("take a restart: offcpu")
    assert agent.metric("ebpfprof_frequency_hertz") == 299
    wait_until(lambda: weights(store)["stage"].keys() == {"first", "second"})
    agent.stop()


def test_reload_of_destinations(profiler, spinner, tmp_path):
    server, config = profiler.enter_context(Pyroscope()), tmp_path / "agent.toml"
    config.write_text(f'push = "{server.url}"\ntenant = "a"')
    options = ("--config", config, "--pid", spinner.pid, "--spool", tmp_path / "spool", "-F", 999)
    agent = RunningAgent(profiler, *options, "--interval", "1h")

    def reload(text, answer):
        start = cpu_ns(spinner.pid)
        wait_until(lambda: cpu_ns(spinner.pid) > start + 0.1e9)
        config.write_text(text)
        agent.process.send_signal(signal.SIGHUP)
        agent.await_log(answer)

    reload("", "no destination is left")
    reload(f'push = "{server.url.replace("://", "+https://")}"\nca-file = "missing"', "missing")
    reload(f'push = "{server.url}"\ntenant = "b"', "Reloaded")
    # The open window belongs to the old tenant, whether it has been sent or is still spooled.
    assert "b" not in [request.headers["X-Scope-OrgID"] for request in server.requests]
    reload(f'push = "{server.url}"\ntenant = "b"\nloader = "bcc"\ninline = true', "restart: inline")
    agent.stop()  # ends the random delay before a push, which is up to a minute here
    assert "b" in [request.headers["X-Scope-OrgID"] for request in server.requests]


def test_pods_rules_and_a_cgroup_that_comes_and_goes(profiler, build, store, tmp_path):
    (tmp_path / "pods" / f"shop_cart-7d4b9c8f6d-x2x7q_{POD}").mkdir(parents=True)
    (tmp_path / "containers").mkdir()
    (tmp_path / "containers" / f"cart-7d4b9c8f6d-x2x7q_shop_web-app-{CONTAINER}.log").touch()
    with new_cgroup(2, tmp_path) as top:
        node = top / "node"
        places = [node / f"pod{POD}" / CONTAINER, node / "db.service", node / "noisy.service"]
        for place in places:
            place.mkdir(parents=True)
        options = ("--cgroup", node, "--store", store, "--pod-logs", tmp_path, "-F", 999)
        in_container = ("unshare", "--cgroup", EBPFPROF)
        options = (*options, "--drop", "service=nois*")
        agent = RunningAgent(profiler, *BRISK, *options, program=in_cgroup(top, *in_container))
        for load in [profiler.spawn(*in_cgroup(place, build("chain.c"), 500)) for place in places]:
            load.wait()
        agent.await_windows(2)
        remove_cgroup(node)
        wait_until(lambda: agent.get("/healthz")[0] == 503)
        node.mkdir()
        wait_until(lambda: agent.get("/healthz")[0] == 200)
        agent.stop()
    assert weights(store, comm="chain")["service"].keys() == {"cart", "db"}
    assert weights(store, service="db")["cgroup"].keys() == {f"/{top.name}/node/db.service"}
    of_pod = weights(store, service="cart")
    assert [[*of_pod[name]] for name in ("namespace", "container")] == [["shop"], ["web-app"]]


def test_budgets_keep_the_weights_right(profiler, spinner, store):
    spinner.send_signal(signal.SIGSTOP)
    options = ("--pid", spinner.pid, "--store", store, "--interval", "1s", "--listen", "0")
    budgets = ("--cpu-budget", "0.001%", "--memory-budget", "1M", "-F", 8000)
    agent = RunningAgent(profiler, *options, *budgets)
    start = cpu_ns(spinner.pid)
    spinner.send_signal(signal.SIGCONT)
    agent.await_log("Weights stay right", count=2)
    spinner.send_signal(signal.SIGSTOP)
    wait_until(lambda: agent.metric("ebpfprof_frequency_hertz") <= 500)
    assert agent.metric("ebpfprof_cache_sheddings_total") >= 1
    lost_ns = agent.metric("ebpfprof_lost_total", what="samples") * 1e9 / 500
    agent.stop()
    assert "dropped the caches" in agent.log()
    truth = cpu_ns(spinner.pid) - start
    assert 0.85 * truth - lost_ns < weights(store)["service"]["chain"] < 1.15 * truth


# The host's clock is not ours to set, so the agent gets one that a file moves.
WITH_STEPPING_CLOCK = """
import os, sys, time
true_ns = time.time_ns
time.time_ns = lambda: true_ns() - 3600 * 10**9 * os.path.exists("step")
time.time = lambda: time.time_ns() / 1e9
from ebpfprof.cli.main import main
sys.exit(main())
"""


def test_clock_step(profiler, spinner, store, tmp_path):
    program = (sys.executable, "-c", WITH_STEPPING_CLOCK)
    options = ("--pid", spinner.pid, "--store", store, "-F", 499)
    agent = RunningAgent(profiler, *BRISK, *options, program=program)
    wait_until(lambda: weights(store))
    (tmp_path / "step").touch()
    agent.await_log("The clock has stepped by -3600.0 s")
    agent.await_windows(2)
    spinner.kill()
    agent.finish()
    assert agent.log().count("The clock has stepped by") == 1
    windows = [Recorded(path).message.time_nanos for path in (store / "cpu").rglob("*.pb.gz")]
    assert max(windows) - min(windows) > 3500e9


def test_a_store_or_port_in_use_is_refused(profiler, spinner, store, tmp_path):
    target, dead = ("--pid", spinner.pid), profiler.enter_context(socket.socket())
    dead.bind(("127.0.0.1", 0))
    push = (
        "--push",
        f"pyroscope://127.0.0.1:{dead.getsockname()[1]}",
        "--spool",
        tmp_path / "spool",
    )
    agent = RunningAgent(profiler, *BRISK, *target, *push, "--store", store, "-F", 499)
    for options, message in (
        (("--store", store), "another agent"),
        (push, "give this one its own --spool"),
        (("--store", tmp_path / "other", "--listen", agent.url), "address already in use"),
    ):
        command = (EBPFPROF, "agent", *target, *options)
        second = profiler.spawn(*command, stderr=subprocess.PIPE, env=with_store(""))
        [line] = second.communicate()[1].decode().splitlines()
        assert (second.returncode, message in line) == (1, True), line
    # A dead destination holds up neither sampling nor the store.
    wait_until(lambda: agent.metric("ebpfprof_push_queue_parcels") > 1 and weights(store))
    assert agent.get("/healthz")[0] == 200


def test_with_the_units_capabilities_alone(profiler, spinner, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(REPOSITORY / "deploy" / "ebpfprof.service")
    names = unit["Service"]["AmbientCapabilities"].lower().replace("cap_", "+").split()
    if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) <= 2:
        names.remove("+sys_admin")
    capabilities = ",".join(["-all", *names])
    program = (
        *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"),
        *(f"--{kind}={capabilities}" for kind in ("inh-caps", "ambient-caps", "bounding-set")),
        EBPFPROF,
    )
    (store := tmp_path / "store").mkdir()
    os.chown(store, 65534, 65534)
    agent = RunningAgent(profiler, *BRISK, "--pid", spinner.pid, "--store", store, program=program)
    wait_until(lambda: agent.metric("ebpfprof_stacks_total", unwind="complete") > 3)
    agent.stop()
    assert weights(store)["service"].keys() == {"chain"}
