"""Which entries are one function, and what is added to the names of those that are not."""

import json

import pytest

import ebpfprof
from ebpfprof.profile.model import KERNEL_PATH, Function, Location, Mapping, Sample
from ebpfprof.profile.readers.load import load
from ebpfprof.runtimes.dotnet.perf_map import parse_function

from support.reports import save
from support.windows import NOON, location, window


def at(name, file="", line=0, symbol=None, binary="/bin/app", build=""):
    function = Function(name, name if symbol is None else symbol, file, line)
    return Location(function, Mapping(binary, 0, 1 << 20, 0, build), 1, line)


def script(name, file, line):
    return at(name, file, line, "", "[python]")


def profile_of(*leaves):
    """The nth leaf weighs 10 to the power of n, so a sum tells which leaves it holds."""
    samples = [Sample([leaf, location("main")], (1, 10**n), ()) for n, leaf in enumerate(leaves)]
    mappings = [each.mapping for sample in samples for each in sample.stack]
    return window(NOON, *samples).profile._replace(mappings=mappings)


INT, LONG = at("f", symbol="_Z1fi"), at("f", symbol="_Z1fl")
ROWS = {
    "overloads": ([INT, LONG], {"f(int)": 1, "f(long)": 10}),
    "const": (
        [at("A::f", symbol="_ZN1A1fEv"), at("A::f", symbol="_ZNK1A1fEv")],
        {"A::f()": 1, "A::f() const": 10},
    ),
    "as much of the parameters as it takes": (
        [at("f", symbol=f"_Z1f{code}") for code in ("N1a1VIiEE", "N1a1VIlEE", "N1a1WIiEE")],
        {"f(V<int>)": 1, "f(V<long>)": 10, "f(W)": 100},
    ),
    "cold parts and clones": (
        [INT, at("f.cold", symbol="_Z1fi.cold"), at("f.isra.0", symbol="_Z1fi.isra.0"), LONG],
        {"f(int)": 111, "f(long)": 1000},
    ),
    "the cold part of a global function": ([at("f"), at("f.cold", "a.c")], {"f": 11}),
    "a global and a static": ([at("f"), at("f", "a.c")], {"f (app)": 1, "f (a.c)": 10}),
    "destructors": ([at("A::~A", symbol=f"_ZN1AD{n}Ev") for n in (0, 2)], {"A::~A": 11}),
    "an inlined static has no symbol": (
        [at("f", "/a.cc", 3, "_ZL1fi"), at("f", "/a.cc", 3), at("f", "/a.cc", 9, "_ZL1fl")],
        {"f(int)": 11, "f(long)": 100},
    ),
    "lines in an included file": ([at("f", "/eval.c", 7), at("f", "/cases.h", 7)], {"f": 11}),
    "two builds": (
        [at("f", "/1/a.c", 7, build="01"), at("f", "/2/a.c", 9, build="02")],
        {"f": 11},
    ),
    "as much of the path as it takes": (
        [script("run", f"/srv/{path}.py", 1) for path in ("web/jobs", "db/jobs", "db/cron")],
        {"run (web/jobs.py)": 1, "run (db/jobs.py)": 10, "run (cron.py)": 100},
    ),
    "one file": (
        [script("<lambda>", "/a.py", line) for line in (3, 8)],
        {"<lambda> (a.py:3)": 1, "<lambda> (a.py:8)": 10},
    ),
    "the kernel": (
        [at("f", binary=KERNEL_PATH), at("f", binary="/lib/libc.so.6")],
        {"f (kernel)": 1, "f (libc.so.6)": 10},
    ),
}


@pytest.mark.parametrize("case", ROWS)
def test_rows(report, tmp_path, case):
    leaves, expected = ROWS[case]
    rows = report.top(save(tmp_path / "saved", profile_of(*leaves)))[1]
    assert {name: own for name, own, _ in rows if own} == expected


SAME_ON_BOTH_SIDES = {
    "moved folders and lines": (
        [script("run", f"/v1/{folder}/jobs.py", 3) for folder in ("web", "db")],
        [script("run", f"/v2/{folder}/jobs.py", 5) for folder in ("web", "db")],
    ),
    "a line moved to where another was": (
        [script("<lambda>", "/a.py", line) for line in (3, 5)],
        [script("<lambda>", "/a.py", line) for line in (5, 7)],
    ),
    "an edit in the middle": (
        [script("<lambda>", "/a.py", line) for line in (1, 3, 5)],
        [script("<lambda>", "/a.py", line) for line in (1, 5, 7)],
    ),
    "moved to another file": ([at("f", "/a.c", 3)], [at("f", "/b.c", 9)]),
    "new parameters": ([INT], [LONG]),
    "now a clone": ([at("f", "a.c")], [at("f.constprop.0", "a.c")]),
}


@pytest.mark.parametrize("case", SAME_ON_BOTH_SIDES)
def test_a_function_matches_across_a_difference(report, tmp_path, case):
    for name, leaves in zip(("base", "now"), SAME_ON_BOTH_SIDES[case], strict=True):
        save(tmp_path / name, profile_of(*leaves))
    assert "Nothing grew" in report("now", "--diff", "base", "-o", "change.pb.gz")
    assert not any(own for _, own, _ in report.top("change.pb.gz")[1])


def test_an_overload_that_only_one_side_has(report, tmp_path):
    save(tmp_path / "base", profile_of(INT))
    save(tmp_path / "now", profile_of(INT, LONG))
    assert " 0 10 f(long) app\n\nNothing shrank" in report("now", "--diff", "base", "--exact")
    assert "Nothing grew" in report("now", "--diff", "base", "--focus", "f(int)")


def test_stripped_builds_are_compared_file_by_file(report, tmp_path):
    for build, addresses in (("01", (0x10, 0x20)), ("02", (0x20, 0x30))):
        leaves = [at(f"app+{address:#x}", symbol="", build=build) for address in addresses]
        save(tmp_path / build, profile_of(*leaves))
    assert "Nothing grew" in report("02", "--diff", "01", "--fail-above", "0")
    assert "app+0x20" in report("01", "01", "--diff", "01")


def test_a_whole_name_matches_no_other_overload(report, tmp_path):
    saved = save(tmp_path / "saved", profile_of(at("f", symbol="_Z1fv"), INT))
    assert "With --focus f(): 0.00 us, or 9.1%" in report(saved, "--focus", "f()")


def test_views_filters_and_files(report, tmp_path):
    saved = save(tmp_path / "saved", profile_of(INT, LONG))
    for view in (["--tree"], ["--callers", "main"], ["--callers", "f"], ["--focus", "^f$"]):
        shown = report(saved, *view)
        assert ("f(int)" in shown, "f(long)" in shown) == (True, True)
    outputs = [f"--output=out.{each}" for each in ("folded", "svg", "speedscope.json", "pb.gz")]
    report(saved, "--focus", "f(int)", *outputs)
    assert (tmp_path / "out.folded").read_text() == "main;f(int) 1\n"
    assert "f(int)" in (tmp_path / "out.svg").read_text()
    frames = json.loads((tmp_path / "out.speedscope.json").read_text())["shared"]["frames"]
    assert [frame["name"] for frame in frames] == ["main", "f(int)"]
    assert load("out.pb.gz").samples[0].stack[0].function == INT.function
    assert ebpfprof.load(saved).filter(focus="f(long)").top(1)[0].function == "f(long)"


def test_dotnet_overloads_and_tiers(report, tmp_path):
    listed = ("(int32)[QuickJitted]", "(int32)[OptimizedTier1]", "(string)[QuickJitted]")
    names = [f"instance void [App] Shop::Add{each}" for each in listed]
    leaves = [
        at(f.name, symbol=f.system_name, binary="[dotnet]") for f in map(parse_function, names)
    ]
    rows = report.top(save(tmp_path / "saved", profile_of(*leaves)))[1]
    assert rows[:2] == [("Shop.Add(string)", 100, 100), ("Shop.Add(int32)", 11, 11)]
