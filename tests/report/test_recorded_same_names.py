"""Functions of one name, in real programs. The second of each pair takes three times as long."""

import re
import subprocess
import sys

import pytest

import ebpfprof

from support.flame_page import FlamePage, chromium
from support.profiler import EBPFPROF, Profiler
from support.tools import PROGRAMS, go_pprof, run, tool

pytestmark = pytest.mark.live

FOLDER = PROGRAMS / "same_names"
SPIN = """import time
def run():
    end = time.process_time() + {}
    while time.process_time() < end:
        sum(range(9999))
"""


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


def statics(build, *flags):
    return build("same_names/main.c", FOLDER / "first.c", FOLDER / "second.c", *flags)


def check_pair(path, light, heavy):
    totals = {row.function: row.total_weight for row in ebpfprof.load(path).top(None)}
    assert light in totals, totals
    assert 2 < totals[heavy] / totals[light] < 4.5
    return totals


@pytest.mark.parametrize("flag", ["-g", "-g0"])
def test_overloads(profiler, build, tmp_path, flag):
    names, folded = ("load(int)", "load(string const&)"), tmp_path / "out.folded"
    recorded = profiler.record("-o", folded, "--", build("same_names/overloads.cc", flag))
    totals = check_pair(profiler.output, *names)
    assert [name for name in totals if name.startswith("step")] == ["step"]
    for name in names:
        assert f"%  {name} " in recorded.stderr
        assert f";main;{name} " in folded.read_text()
    assert "load(int)" in go_pprof("-top", "-symbolize=remote:demangle=full", profiler.output)


@pytest.mark.parametrize("flag", ["-g", "-g0"])
def test_static_functions(profiler, build, flag):
    profiler.record("--", statics(build, flag))
    check_pair(profiler.output, "work (first.c)", "work (second.c)")
    assert re.search(r"work \S*second.c", go_pprof("-top", "-filefunctions", profiler.output))


def test_the_summary_of_wall_time(profiler, build):
    output = profiler.record("--mode", "wall", "--", statics(build, "-g0")).stderr
    assert ("work (first.c)" in output, "work (second.c)" in output) == (True, True)


def test_builds_with_and_without_dwarf_match(profiler, build, tmp_path):
    profiler.record("--", statics(build, "-g0"))
    base = profiler.output.rename(tmp_path / "base")
    profiler.record("--", statics(build, "-g"))
    run(EBPFPROF, "report", profiler.output, "--diff", base, "--fail-above", "15%")


def test_python_modules_on_the_page(profiler, tmp_path):
    for name, seconds in (("first", 0.1), ("second", 0.3)):
        (tmp_path / f"{name}.py").write_text(SPIN.format(seconds))
    script = "import first, second; first.run(); second.run()"
    profiler.record("-o", "out.html", "--", sys.executable, "-B", "-S", "-c", script)
    check_pair(profiler.output, "run (first.py)", "run (second.py)")
    with chromium() as browser:
        page = FlamePage(browser).open(tmp_path / "out.html")
        shares = []
        for name in ("run (first.py)", "run (second.py)"):
            page.tab.fill("#search", name)
            shares.append(float(page.tab.evaluate("matched.value").partition("%")[0]))
    assert 2 < shares[1] / shares[0] < 4.5


def test_java_overloads(profiler, tmp_path):
    run("javac", "-d", tmp_path, FOLDER / "Overloads.java")
    profiler.record("--", tool("java"), "-XX:-UsePerfData", "-cp", tmp_path, "Overloads")
    names = {row.function for row in ebpfprof.load(profiler.output).top(None)}
    assert {"Overloads.load(int)", "Overloads.load(String)"} <= names


def test_top(build, tmp_path):
    saved = tmp_path / "top.folded"
    command = [EBPFPROF, "top", "--plain", "-F", "999", "-o", saved, "--", statics(build, "-g0")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "work (second.c)" in done.stderr
    assert ";first;work (first.c) " in saved.read_text()


def test_an_agents_store(profiler, build, tmp_path):
    run(EBPFPROF, "agent", "--store", tmp_path / "store", "-F", "199", "--", statics(build, "-g0"))
    shown = run(EBPFPROF, "query", "--store", tmp_path / "store", "--callers", "work (first.c)")
    assert re.findall(r"%  (first|second)\n", shown) == ["first"]
