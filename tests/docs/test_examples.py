"""A test for each page of the manual, which runs its examples: see support/manual."""

import json
import re
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

import pytest

from ebpfprof.store.writer import Retention

from support import fleet_store, windows
from support.chdb_server import chdb_node
from support.clickhouse import Node, server_program
from support.manual.stage import HOME
from support.profiler import wait_until
from support.push_http import PrivateCa
from support.push_servers import Pyroscope
from support.servers import mock_server
from support.tools import PROGRAMS, REPOSITORY, run, tool

pytestmark = pytest.mark.live

PARSE = r"%.* parse\b"  # a row of a table
AGENT_MS = 700  # of work, for a dozen samples at the agent's rate
HURRY = "export EBPFPROF_INTERVAL=200ms"  # so that a delivery can be awaited before Ctrl-C
SERVER = "struct Server { int accept(); }; int Server::accept() { return 0; } int main() {}"


@pytest.fixture
def shop(build):
    sources = f"-fdebug-prefix-map={PROGRAMS}={HOME}/src"
    return build("shop.c", "-g", sources, "-l:libssl.so.3")


@pytest.fixture
def follow(follow, shop):
    """With a program, its source, and a Makefile that runs it."""

    tool("make")

    def furnished(name):
        page = follow(name)
        for program in ("program", "nginx", "redis"):
            page.put(program, shop)
        page.put("src/shop.c", PROGRAMS / "shop.c")
        page.put("Makefile", "all: input disk\ninput disk:\n\t./program $@\n")
        return page

    return furnished


def record(page, name, command="./nginx input"):
    page.do(f"sudo ebpfprof -F 999 -o {name}.pb.gz -- {command}")


def record_a_slowdown(page):
    record(page, "before")
    record(page, "after", "./program slow")
    page.do("cp before.pb.gz profile.pb.gz")


@contextmanager
def clickhouse(page):
    """At the usual port, as the one shard of the cluster `main`."""
    node = Node(page.folder / "clickhouse", "127.0.0.1", 8123, 9000)
    node.configure([node])
    settings = node.folder / "config.xml"
    settings.write_text(settings.read_text().replace("pair>", "main>"))
    page.callback(node.kill)
    server_program()  # it may have to be fetched, which takes the real network
    with page.network():
        node.launch()
        wait_until(node.is_ready)
        yield node


def store_a_history(page):
    """Returns the time at which it ends."""
    now, hour = int(time.time()), windows.HOUR
    usual = windows.sample("main;serve;malloc", 1, "redis"), windows.sample("main;render", 2)
    past = [windows.NOON, *(now - hours * hour - hour // 2 for hours in range(36, 0, -4))]
    history = [windows.window(start, *usual) for start in past]
    history.append(windows.window(now - 60, *usual, windows.sample("main;leak", 3)))
    windows.store(page.folder / "var/lib/ebpfprof", history, Retention(1 << 32, 1 << 30))
    return now


def count_of(node, table, *labels):
    if node.sql(f"EXISTS TABLE ebpfprof.{table}") != "1":
        return 0
    condition = " AND ".join(f"labels LIKE '%{label}%'" for label in labels)
    return int(node.sql(f"SELECT count() FROM ebpfprof.{table} WHERE {condition}"))


def test_readme(follow):
    page = follow("README.md")
    page.start("./program")
    for script in ("demo", "common.sh"):
        page.put(f"scripts/{script}", REPOSITORY / "scripts" / script)
    page.put("scripts/setup", "#!/bin/sh\n").chmod(0o755)  # scripts/test has done its work
    page.run("scripts/demo", "%.* python3", "of stacks are complete")
    assert "unparse" in (page.home / "flame.html").read_text()
    for part in ("-- make", "--pid 1234 -d"):
        (page.home / "flame.html").unlink()
        page.run(part, PARSE)
        assert "parse_request" in (page.home / "flame.html").read_text()
    page.run("--all -d", PARSE)
    page.run("--mode offcpu", "await_request")
    page.run("trace --func", r"\d .*parse_request")
    page.run("ebpfprof report", "%.* parse_request")
    page.run("go tool pprof", '"Name":"parse_request"')
    page.run("agent --all", work_ms=AGENT_MS)
    page.run("query --since", PARSE)


def test_agent(follow):
    page = follow("docs/agent.md")
    page.start("./redis")
    page.run("agent --all", work_ms=AGENT_MS)
    page.do(HURRY)
    with clickhouse(page) as node:
        has_arrived = partial(count_of, node, "samples", "env=prod", "service=redis")
        page.run("--push clickhouse", "127.0.0.1:7070", until=has_arrived)
    page.run("query --since", PARSE)

    page.put("sshd", page.home / "program")
    page.start("./sshd", pid=2000)
    page.put("agent.toml", page.take("[[push]]", "toml"))
    page.do("echo sesame | sudo tee /etc/ebpfprof.token")
    authority = PrivateCa(page.home)
    with page.network():
        tls = authority.server_context("DNS:profiles.example.org")
        server = page.enter_context(Pyroscope(tls=tls, port=4040))
    has_arrived = partial(server.total, "cpu", env="prod", comm="redis")
    page.do("sudo ebpfprof agent --config agent.toml --ca-file ca.pem", until=has_arrived)
    assert has_arrived() > server.total("cpu", comm="sshd") == 0
    headers = server.requests[0].headers
    assert (headers["X-Scope-OrgID"], headers["Authorization"]) == ("team-a", "Bearer sesame")

    page.do("sudo ebpfprof agent --pid 1234 -F 999 --listen 7070 &>agent.log &")
    log = page.home / "agent.log"
    wait_until(lambda: log.exists() and "Sampling " in log.read_text())
    # pprof's patience would shrink with the seconds.
    command = page.take("go tool pprof").replace("seconds=10", "seconds=1")
    page.do(command.replace(" -http", " -timeout=60 -http"), '"Name":"parse"')


def test_api(follow):
    page = follow("docs/api.md")
    page.put("all.py", "".join(page.take("", "python") for _ in list(page.left)))
    whole = r"^\['\w*read', .*'__libc_start_main', .*\] complete$"
    output = page.do("sudo .venv/bin/python all.py", r"\d ms$", r"^\d+ .*nanosleep < ", whole)
    assert 45e6 < int(re.search(r"(\d+) bytes are held", output)[1]) < 65e6
    assert (page.home / "block.html").read_text().endswith("</html>\n")


def test_push(follow, tmp_path):
    page = follow("docs/push.md")
    page.start("./redis")
    with clickhouse(page) as node:
        page.do(HURRY)
        page.run("--push clickhouse://db1", until=partial(count_of, node, "samples", "=redis"))
        page.do("export EBPFPROF_NODE=second")
        page.run("cluster=main", until=partial(count_of, node, "all_samples", "host=second"))
    page.run("query --from", "%.* redis")

    statements = re.findall(r"(?m)^([^-].*);$", page.take("ALTER TABLE", "sql"))
    named_day = datetime.fromisoformat(re.search("'(.*)'", statements[-1])[1]).replace(tzinfo=UTC)
    starts = {"old": 1e9, "dropped": named_day.timestamp(), "kept": named_day.timestamp() + 1e9}
    with chdb_node(tmp_path) as node:
        url = node.url("ebpfprof")
        for name, start in starts.items():
            sample = fleet_store.sample(name, 1)
            fleet_store.Sender(url).send(fleet_store.window(sample, start_ns=int(start) * 10**9))
        for statement in statements:
            node.sql(statement)
        wait_until(lambda: fleet_store.stack_weights(url) == {"kept": 1})


def test_flame_graph(follow):
    page = follow("docs/flame-graph.md")
    page.start("./program")
    record_a_slowdown(page)
    for part, names, function in [
        ("--pid 1234", ["flame.html"], "parse_request"),
        ("report profile.pb.gz", ["flame.html", "flame.svg"], "parse_request"),
        ("--diff", ["change.html"], "validate"),
    ]:
        page.run(part)
        for path in map(page.home.joinpath, names):
            assert function in path.read_text()
            assert path.read_text().endswith(f"</{path.suffix[1:]}>\n")
            path.unlink()


def test_formats(follow):
    page = follow("docs/formats.md")
    store_a_history(page)
    assert "render" not in page.run("go tool pprof", "%.* malloc")


def test_limits(follow):
    page = follow("docs/limits.md")
    page.start("./program")
    page.run("caps=")
    page.run("setpriv", PARSE)


def test_names(follow):
    page = follow("docs/names.md")
    page.do("objcopy --only-keep-debug program debug; strip -o stripped program")
    build_id = re.search(r"Build ID: (\w+)", page.do("readelf -n program"))[1]
    files = {f"/buildid/{build_id}/debuginfo": (page.home / "debug").read_bytes()}

    def answer(request):
        request.reply(files.get(request.path, b""), 200 if request.path in files else 404)

    with page.network():
        server = page.enter_context(mock_server(answer))
    page.start("./stripped")
    page.do(f"export DEBUGINFOD_URLS={server.url}")
    page.run("--preserve-env", PARSE)


def test_offcpu(follow):
    page = follow("docs/offcpu.md")
    page.start("./program")
    page.run("--mode offcpu", "sleeping .*await_request")
    page.run("--mode wall", "running .*parse")
    page.run("-tagfocus=state=io", '"Name":"write_disk"')


def test_probes(follow):
    page = follow("docs/probes.md")
    page.start("./program")
    run("g++", "-x", "c++", "-", "-o", page.home / "server", input=SERVER)
    page.run("parse_*", r"\d .*parse_request")
    page.run("libssl", r"\d .*SSL_alert_type_string")
    events = json.loads((page.home / "calls.trace.json").read_text())["traceEvents"]
    assert "SSL_alert_type_string" in {event.get("name") for event in events}
    page.run("libc:open", r'open\w*\("/.*", 0x\w+\) = -?\d+')
    page.run("--list", r"Server::accept")

    page.run("--mode heap", "parse_request")
    page.run("-http", '"Name":"parse_request"')
    page.run("-top", "Type: alloc_space", "MB .* parse_request")


def test_recording(follow):
    page = follow("docs/recording.md")
    page.start("./nginx", cgroup="system.slice/nginx.service")
    page.start("./redis", pid=2000, cgroup=f"system.slice/docker-{'3f9a1c':0<64}.scope")
    page.run("--all", PARSE)
    page.run("-tags", "nginx.service", "3f9a1c0+$")
    page.run("container_id", PARSE)
    page.run("--cgroup", PARSE)
    assert "redis" not in page.do("ebpfprof report profile.pb.gz --by comm", "%.* nginx")

    page.run("| ebpfprof report -", "%.* sha512sum")
    page.run("| wc -l", r"\A[1-9]\d*\n\Z")

    page.run("--raw")
    (page.folder / f"srv/board{HOME}").mkdir(parents=True)
    (page.home / "nginx").rename(page.folder / f"srv/board{HOME}/nginx")
    page.run("replay", PARSE)


def test_report(follow):
    page = follow("docs/report.md")
    record_a_slowdown(page)
    page.run("report profile.pb.gz", PARSE)
    page.run("--tree", r" serve\n.* parse_request\n.* parse$")
    page.run("--callers", "parse_request")
    page.run("--source", r"%.*void parse\(void\)")
    page.run("both.html", PARSE, "%.* validate")
    assert "validate" in (page.home / "both.html").read_text()
    page.run("--fail-above", r"\+.* validate", status=3)

    page.run("-top profile", PARSE)
    page.run("-filefunctions", r" parse \S+\.c$")
    page.run("demangle=full", PARSE)
    page.run("-traces", r"thread: +worker\n(.*\n)*.* parse\n +parse_request\n +serve$")
    page.run("-list", r"\dms .*void parse\(void\)")
    page.run("-disasm", r"\dms +[0-9a-f]+: \w+")
    page.run("-diff_base", r"^ +[\d.]+ms .* validate$", r"^ +-[\d.]+ms .* parse$")

    page.do("strip -o /tmp/program program")
    record(page, "profile", "/tmp/program input")
    assert not re.search(PARSE, page.do("ebpfprof report profile.pb.gz"))
    page.run("--debug-dir")
    page.do("ebpfprof report named.pb.gz", PARSE)

    now = store_a_history(page)
    page.run("ebpfprof query", r"50.0%.* leak")
    page.run("--by service", r"%.* web\n.*%.* redis")
    page.run("night.pb.gz", r"100.0%.* malloc")
    page.do("ebpfprof report night.pb.gz", r"100.0%.* malloc")
    page.run("--tree", r" main\n.* serve\n.* malloc$")
    page.run("--diff-since", r"\+.* leak")
    with clickhouse(page):
        for host, stack in {"canary": "leak main", "web1": "render main"}.items():
            sample = fleet_store.sample(stack, 10**9)
            window = fleet_store.window(sample, start_ns=(now - 60) * 10**9, host=host)
            fleet_store.Sender("clickhouse://127.0.0.1").send(window)
    page.run("--diff-label", r"\+.* leak", "-.* render")
