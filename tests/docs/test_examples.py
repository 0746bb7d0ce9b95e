"""Runs the examples of each page of the manual. `support.manual` explains how to add one."""

import json
import re
import shutil
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

import pytest

from ebpfprof.store.writer import Retention

from support import fleet_store, windows
from support.chdb_server import chdb_node
from support.clickhouse import Node, server_program
from support.manual.sandbox import HOME
from support.profiler import Profiler, wait_until
from support.push_http import PrivateCa
from support.push_servers import Pyroscope
from support.servers import mock_server
from support.tools import PROGRAMS, REPOSITORY, run, tool

pytestmark = pytest.mark.live

PARSE_ROW = r"%.* parse\b"  # in a table of functions
AGENT_WORK_MS = 700  # enough for a dozen samples at the agent's rate
SHORT_WINDOWS = "export EBPFPROF_INTERVAL=200ms"  # so that a test can wait for a delivery
SERVER_SOURCE = "struct Server { int accept(); }; int Server::accept() { return 0; } int main() {}"


@pytest.fixture(scope="session")
def shop(build):
    """The program that the examples call `program`, `nginx` or `redis`."""
    sources = f"-fdebug-prefix-map={PROGRAMS}={HOME}/src"
    return build("shop.c", "-g", sources, "-l:libssl.so.3")


@pytest.fixture(scope="session")
def slowdown(shop, tmp_path_factory):
    """Profiles by file name. In after.pb.gz, `parse_request` also calls `validate`."""
    folder, profiles = tmp_path_factory.mktemp("slowdown"), {}
    nginx = shutil.copy(shop, folder / "nginx")
    with Profiler(folder) as profiler:
        for name, case in {"before.pb.gz": "input", "after.pb.gz": "slow"}.items():
            profiler.record("--", nginx, case)
            profiles[name] = profiler.output.rename(folder / name)
    return profiles | {"profile.pb.gz": profiles["before.pb.gz"]}


@pytest.fixture
def open_page(open_page, shop):
    """Adds the program, its source, a Makefile that runs it, and any further files."""
    tool("make")

    def open_with_files(name, files=()):
        page = open_page(name)
        for program in ("program", "nginx", "redis"):
            page.put(program, shop)
        page.put("src/shop.c", PROGRAMS / "shop.c")
        page.put("Makefile", "all: input disk\ninput disk:\n\t./program $@\n")
        for file, content in dict(files).items():
            page.put(file, content)
        return page

    return open_with_files


@contextmanager
def clickhouse(page):
    """Runs a server on the default port, as the only shard of the cluster `main`."""
    node = Node(page.folder / "clickhouse", "127.0.0.1", 8123, 9000)
    node.configure([node])
    settings = node.folder / "config.xml"
    settings.write_text(settings.read_text().replace("pair>", "main>"))
    page.callback(node.kill)
    server_program()  # it may need a download, so do this outside the sandbox
    with page.network():
        node.launch()
        wait_until(node.is_ready)
        yield node


def store_a_history(page):
    """Fills the default store with 36 hours of windows, and returns the time of its end."""
    now, hour = int(time.time()), windows.HOUR
    usual = windows.sample("main;serve;malloc", 1, "redis"), windows.sample("main;render", 2)
    past = [windows.NOON, *(now - hours * hour - hour // 2 for hours in range(36, 0, -4))]
    history = [windows.window(start, *usual) for start in past]
    history.append(windows.window(now - 60, *usual, windows.sample("main;leak", 3)))
    windows.store(page.folder / "var/lib/ebpfprof", history, Retention(1 << 32, 1 << 30))
    return now


def count_rows(node, table, *labels):
    if node.sql(f"EXISTS TABLE ebpfprof.{table}") != "1":
        return 0
    condition = " AND ".join(f"labels LIKE '%{label}%'" for label in labels)
    return int(node.sql(f"SELECT count() FROM ebpfprof.{table} WHERE {condition}"))


def assert_flame_graph(page, name, function):
    text = (page.home / name).read_text()
    assert function in text
    assert text.endswith(f"</{name.rpartition('.')[2]}>\n")
    (page.home / name).unlink()


def test_readme(open_page):
    page = open_page("README.md")
    page.start_workload("./program")
    for script in ("demo", "common.sh"):
        page.put(f"scripts/{script}", REPOSITORY / "scripts" / script)
    page.put("scripts/setup", "#!/bin/sh\n").chmod(0o755)  # ebpfprof is installed already
    page.example("scripts/demo", "%.* python3", "of stacks are complete")
    assert_flame_graph(page, "flame.html", "unparse")
    for part in ("-- make", "--pid 1234 -d"):
        page.example(part, PARSE_ROW)
        assert_flame_graph(page, "flame.html", "parse_request")
    page.example("--all -d", PARSE_ROW)
    page.example("--mode offcpu", "await_request")
    page.example("trace --func", r"\d .*parse_request")
    page.example("ebpfprof report", "%.* parse_request")
    page.example("go tool pprof", '"Name":"parse_request"')
    page.example("agent --all", work_ms=AGENT_WORK_MS)
    page.example("query --since", PARSE_ROW)


def test_tutorial(open_page):
    page = open_page("docs/tutorial.md")
    page.put("visitors.py", page.take("count_visitors", "python"))
    page.put_command("python3", "/usr/bin/python3")
    page.example("before.pb.gz --", "^7997 visitors$", "none lost", "of stacks are complete")
    # The name has a suffix if a sample also hit the import of `random`.
    page.example("--tree", r" <module>( \(visitors\.py\))?\n.* count_visitors$")
    page.example("--source", r"[89]\d\.\d% +13 +if user not in seen:$")
    page.example("sed -i")
    page.example("after.pb.gz --", "^7997 visitors$")
    page.example("--diff", r"^ *-\d.*%")
    page.example("flame.html")
    assert_flame_graph(page, "flame.html", "count_visitors")


def test_install(open_page):
    page = open_page("docs/how-to/install.md")
    page.example("doctor", r"^ok +sample ")


def test_cpu(open_page):
    page = open_page("docs/how-to/cpu.md")
    page.start_workload("./nginx")
    page.example("-- make", PARSE_ROW)
    page.example("--pid", PARSE_ROW)
    page.example("--all", PARSE_ROW)
    page.example("--by comm", "%.* nginx")
    page.example("--label", PARSE_ROW)
    assert "validate" not in page.example("--paused", PARSE_ROW)
    page.example("page-faults", "of stacks are complete")
    page.example("| ebpfprof report -", "%.* sha512sum")
    page.example("| wc -l", r"\A[1-9]\d*\n\Z")


def test_top(open_page):
    page = open_page("docs/how-to/top.md")
    page.start_workload("./program", may_stop=False)
    log = page.home / "top.log"
    page.run(f"{page.take('top --all')} &>top.log &")
    wait_until(lambda: log.exists() and re.search(PARSE_ROW, log.read_text()))


def test_waits(open_page):
    page = open_page("docs/how-to/waits.md")
    page.start_workload("./program")
    page.example("--mode offcpu", "sleeping .*await_request")
    page.example("--mode wall", "running .*parse")
    page.example("--by state", "%.* running$", "%.* io$")
    assert "parse" not in page.example("--label state=io", "%.* write_disk$")
    page.example("-tagfocus=state=io", '"Name":"write_disk"')


def test_heap(open_page):
    page = open_page("docs/how-to/heap.md")
    page.start_workload("./program")
    page.example("--mode heap", "parse_request")
    page.example("still in use", "inuse_space", "%.* parse_request")
    page.example("--sample-type alloc_space", "alloc_space", "%.* parse_request")
    page.example("go tool pprof", "Type: alloc_space", "MB .* parse_request")
    page.example("--by set_apart", "%.* earlier-size-unknown")


def test_trace(open_page):
    page = open_page("docs/how-to/trace.md")
    page.start_workload("./program")
    run("g++", "-x", "c++", "-", "-o", page.home / "server", input=SERVER_SOURCE)
    page.example("parse_*", r"\d .*parse_request")
    page.example("--list", "Server::accept")
    page.example("libc:open", r'open\w*\("/.*", 0x\w+\) = -?\d+')
    page.example("libssl", r"\d .*SSL_alert_type_string")
    events = json.loads((page.home / "calls.trace.json").read_text())["traceEvents"]
    assert "SSL_alert_type_string" in {event.get("name") for event in events}


def test_containers(open_page):
    page = open_page("docs/how-to/containers.md")
    page.start_workload("./nginx", cgroup="system.slice/nginx.service")
    page.start_workload("./redis", pid=2000, cgroup=f"system.slice/docker-{'3f9a1c':0<64}.scope")
    page.example("--all", PARSE_ROW)
    page.example("--by container_id", "%.* 3f9a1c0+")
    page.example("-tags", "nginx.service", "3f9a1c0+$")
    page.example("-tagfocus", PARSE_ROW)
    page.example("--cgroup", PARSE_ROW)
    assert "redis" not in page.run("ebpfprof report profile.pb.gz --by comm", "%.* nginx")


def test_replay(open_page):
    page = open_page("docs/how-to/replay.md")
    page.start_workload("./nginx")
    page.example("--raw")
    (page.folder / f"srv/board{HOME}").mkdir(parents=True)
    (page.home / "nginx").rename(page.folder / f"srv/board{HOME}/nginx")
    page.example("replay", PARSE_ROW)


def test_debug_info(open_page):
    page = open_page("docs/how-to/debug-info.md")
    page.run("objcopy --only-keep-debug program debug; strip -o /tmp/stripped program")
    page.run("sudo ebpfprof -F 999 -- /tmp/stripped input")
    assert not re.search(PARSE_ROW, page.run("ebpfprof report profile.pb.gz"))
    page.example("--debug-dir")
    page.run("ebpfprof report named.pb.gz", PARSE_ROW)

    build_id = re.search(r"Build ID: (\w+)", page.run("readelf -n program"))[1]
    files = {f"/buildid/{build_id}/debuginfo": (page.home / "debug").read_bytes()}

    def answer(request):
        request.reply(files.get(request.path, b""), 200 if request.path in files else 404)

    with page.network():
        server = page.enter_context(mock_server(answer))
    page.start_workload("/tmp/stripped")
    page.run(f"export DEBUGINFOD_URLS={server.url}")
    page.example("--preserve-env", PARSE_ROW)


def test_report(open_page, slowdown):
    page = open_page("docs/how-to/report.md", slowdown)
    page.example("report profile.pb.gz", PARSE_ROW)
    page.example("--tree", r" serve\n.* parse_request\n.* parse$")
    page.example("--callers", "parse_request")
    page.example("--source", r"%.*void parse\(void\)")
    page.example("both.html", PARSE_ROW, "%.* validate")
    assert_flame_graph(page, "both.html", "validate")

    page.example("-top profile", PARSE_ROW)
    page.example("-traces", r"thread: +worker\n(.*\n)*.* parse\n +parse_request\n +serve$")
    page.example("-list", r"\dms .*void parse\(void\)")
    page.example("-disasm", r"\dms +[0-9a-f]+: \w+")
    page.example("-filefunctions", r" parse \S+\.c$")
    page.example("demangle=full", PARSE_ROW)


def test_compare(open_page, slowdown):
    page = open_page("docs/how-to/compare.md", slowdown)
    page.example("--diff", r"\+.* validate")
    page.example("change.html")
    assert_flame_graph(page, "change.html", "validate")
    page.example("-diff_base", r"^ +[\d.]+ms .* validate$", r"^ +-[\d.]+ms .* parse$")
    page.example("--fail-above", r"\+.* validate", status=3)


def test_flame_graph(open_page, slowdown):
    page = open_page("docs/how-to/flame-graph.md", slowdown)
    page.start_workload("./program")
    page.example("--pid")
    assert_flame_graph(page, "flame.html", "parse_request")
    page.example("report")
    assert_flame_graph(page, "flame.html", "parse_request")
    assert_flame_graph(page, "flame.svg", "parse_request")


def test_agent(open_page):
    page = open_page("docs/how-to/agent.md")
    page.start_workload("./redis")
    page.example("agent --all", work_ms=AGENT_WORK_MS)
    page.run(SHORT_WINDOWS)
    with clickhouse(page) as node:
        has_arrived = partial(count_rows, node, "samples", "env=prod", "service=redis")
        page.example("--push clickhouse", "127.0.0.1:7070", until=has_arrived)
    page.example("query --since", PARSE_ROW)

    page.put("sshd", page.home / "program")
    page.start_workload("./sshd", pid=2000)
    page.put("agent.toml", page.take("[[push]]", "toml"))
    page.run("echo sesame | sudo tee /etc/ebpfprof.token")
    authority = PrivateCa(page.home)
    with page.network():
        tls = authority.server_context("DNS:profiles.example.org")
        server = page.enter_context(Pyroscope(tls=tls, port=4040))
    has_arrived = partial(server.total, "cpu", env="prod", comm="redis")
    page.run("sudo ebpfprof agent --config agent.toml --ca-file ca.pem", until=has_arrived)
    assert has_arrived() > server.total("cpu", comm="sshd") == 0
    headers = server.requests[0].headers
    assert (headers["X-Scope-OrgID"], headers["Authorization"]) == ("team-a", "Bearer sesame")

    page.run("sudo ebpfprof agent --pid 1234 -F 999 --listen 7070 &>agent.log &")
    log = page.home / "agent.log"
    wait_until(lambda: log.exists() and "Sampling " in log.read_text())
    # pprof derives its timeout from `seconds`, so a shorter profile needs an explicit one.
    command = page.take("go tool pprof").replace("seconds=10", "seconds=1")
    page.run(command.replace(" -http", " -timeout=60 -http"), '"Name":"parse"')


def test_query(open_page):
    page = open_page("docs/how-to/query.md")
    now = store_a_history(page)
    page.example("ebpfprof query", r"50.0%.* leak")
    page.example("--by service", r"%.* web\n.*%.* redis")
    page.example("night.pb.gz", r"100.0%.* malloc")
    page.run("ebpfprof report night.pb.gz", r"100.0%.* malloc")
    page.example("--tree", r" main\n.* serve\n.* malloc$")
    page.example("--diff-since", r"\+.* leak")
    with clickhouse(page):
        for host, stack in {"canary": "leak main", "web1": "render main"}.items():
            sample = fleet_store.sample(stack, 10**9)
            window = fleet_store.window(sample, start_ns=(now - 60) * 10**9, host=host)
            fleet_store.Sender("clickhouse://127.0.0.1").send(window)
    page.example("--diff-label", r"\+.* leak", "-.* render")


def test_clickhouse(open_page, tmp_path):
    page = open_page("docs/how-to/clickhouse.md")
    page.start_workload("./redis")
    with clickhouse(page) as node:
        page.run(SHORT_WINDOWS)
        page.example(
            "--push clickhouse://db1", until=partial(count_rows, node, "samples", "=redis")
        )
        page.run("export EBPFPROF_NODE=second")
        page.example("cluster=main", until=partial(count_rows, node, "all_samples", "host=second"))
    page.example("query --from", "%.* redis")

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


def test_api(open_page):
    page = open_page("docs/api.md")
    page.put("all.py", "".join(page.take("", "python") for _ in list(page.remaining)))
    backtrace = r"^\['\w*read', .*'__libc_start_main', .*\] complete$"
    output = page.run("sudo .venv/bin/python all.py", r"\d ms$", r"^\d+ .*nanosleep < ", backtrace)
    assert 45e6 < int(re.search(r"(\d+) bytes are in use", output)[1]) < 65e6
    assert (page.home / "block.html").read_text().endswith("</html>\n")


def test_formats(open_page):
    page = open_page("docs/formats.md")
    store_a_history(page)
    assert "render" not in page.example("go tool pprof", "%.* malloc")


def test_security(open_page):
    page = open_page("docs/security.md")
    page.start_workload("./program")
    page.example("caps=")
    page.example("setpriv", PARSE_ROW)


def test_troubleshooting(open_page):
    page = open_page("docs/troubleshooting.md")
    page.example("ebpfprof check", r"\.eh_frame")
