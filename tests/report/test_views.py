"""The views of `ebpfprof report`, on profiles whose figures are known by construction."""

import json
import re
import shlex

import pytest

from ebpfprof.cli.report import parser
from ebpfprof.profile.formats import FORMATS
from ebpfprof.profile.model import Function, Line

from support.reports import go_top, save
from support.windows import NOON, TYPES, sample, window

SOURCE = "".join(f"line\t{number}\r\n" for number in range(1, 41))


def profile(parse_s=4, serve_s=2, scan_s=4):
    parsing = sample("main;serve;parse;parse", parse_s, comm="nginx")
    parsing.stack[0].inlined = (Line(Function("peek", "peek", "/built/in/lib/peek.h", 2), 3),)
    parsing.stack[1].line = 30
    return window(
        NOON, parsing, sample("main;serve", serve_s), sample("main;scan", scan_s, "db")
    ).profile


@pytest.fixture(autouse=True)
def _files(tmp_path):
    for name in ("profile.pb.gz", "before.pb.gz"):
        save(tmp_path / name, profile())
    save(tmp_path / "after.pb.gz", profile(serve_s=12))
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "program.c").write_text(SOURCE)


AS_MEASURED = ("after.pb.gz", "--diff", "before.pb.gz")
AGAINST_BEFORE = (*AS_MEASURED, "--diff-scale", "total")


def test_top_of_the_default_file(report):
    assert report("-n", "2").splitlines() == [
        "10.00 s of cpu in 10.00 s recorded, or 1.00 cores, from profile.pb.gz.",
        "",
        " self total function",
        " 4.00 s 40.0% 4.00 s 40.0% peek program",
        " 4.00 s 40.0% 4.00 s 40.0% scan program",
        "and 3 more",
    ]


def test_tree(report):
    report("--tree")
    assert report.shown.splitlines()[3:] == [
        "    10.00 s  100.0%                       main",
        "     6.00 s   60.0%       2.00 s   20.0%  ├─ serve",
        "     4.00 s   40.0%                       │  parse",
        "     4.00 s   40.0%                       │  parse",
        "     4.00 s   40.0%       4.00 s   40.0%  │  peek",
        "     4.00 s   40.0%       4.00 s   40.0%  └─ scan",
    ]
    for limit in (("--min-share", "50%"), ("--depth", "2")):
        cut = report("--tree", *limit)
        assert ("serve" in cut, "parse" in cut, "left out" in cut) == (True, False, True)
    assert " 2.00 s 20.0% └─ serve\n 2.00 s 20.0% 2.00 s 20.0% main\n" in report(
        "--tree", "--inverted"
    )


def test_a_tree_may_be_deep(report, tmp_path):
    (tmp_path / "deep").write_text(";".join(["again"] * 3000) + " 1\n")
    assert report("deep", "--tree").count("again") == 3000


def test_callers_and_callees(report):
    assert report("--callers", "parse").endswith(
        "parse\n 4.00 s 40.0% total\n 0 0.0% self\n\n"
        " time share callers\n 4.00 s 40.0% serve\n\n time share callees\n 4.00 s 40.0% peek\n"
    )
    assert re.findall(r"(?m)^\w+$", report("--callees", "^s")) == ["serve", "scan"]


def test_source(report, tmp_path):
    lost = report("--source", "parse")
    assert "give --source-dir" in lost
    assert lost.endswith(" 4.00 s 40.0% 7\n 4.00 s 40.0% 30\n")
    found = report("--source", "parse", "--source-dir", "src")
    assert " 6 line 6\n 4.00 s 40.0% 7 line 7\n" in found
    assert " 11 line 11\n ...\n 26 line 26\n" in found

    (tmp_path / "src" / "lib").mkdir()
    (tmp_path / "src" / "peek.h").write_text("a namesake\n")
    assert "too short" in report("--source", "peek", "--source-dir", "src")
    (tmp_path / "src" / "lib" / "peek.h").write_text(SOURCE)
    assert " 4.00 s 40.0% 4.00 s 40.0% 3 line 3" in report(
        "--source", "peek", "--source-dir", "src"
    )
    assert " 4.00 s 40.0% 4.00 s 40.0% peek /built/in/lib/peek.h:3\n" in report("--lines")


def test_labels(report):
    assert report("--by", "comm").endswith(" 6.00 s 60.0% (none)\n 4.00 s 40.0% nginx\n")
    assert report("--by", "service", "--focus", "serve").endswith("service\n 6.00 s 60.0% web\n")
    assert report("--labels").count(" share ") == 2


def test_what_grew_and_shrank(report):
    table = report(*AGAINST_BEFORE, "-o", "diff.pb.gz")
    assert " +40.0% 4.00 s 12.00 s serve" in table
    assert " -20.0% 8.00 s 4.00 s scan" in table
    whole, rows = go_top("-diff_base=before.pb.gz", "after.pb.gz")
    unscaled = report(*AS_MEASURED, "--exact")
    assert rows[0] == ("serve", whole, whole)
    assert unscaled.endswith(" +100.0% 2000000000 12000000000 serve program\n\nNothing shrank.\n")
    whole, rows = report.top("diff.pb.gz")
    assert (whole, [row for row in rows if row[1] or row[2]]) == go_top("diff.pb.gz")
    saved = report("diff.pb.gz")
    assert saved.startswith("Changes against a base of 20.00 s")
    assert " +8.00 s +40.0% +4.00 s +20.0% serve" in saved


def test_every_view_shows_a_difference(report):
    tree = report(*AGAINST_BEFORE, "--tree")
    assert " 0 0.0% main\n" in tree
    assert " +4.00 s +20.0% +8.00 s +40.0% └─ serve\n" in tree
    assert " -4.00 s -20.0% parse\n" in report(*AGAINST_BEFORE, "--callers", "serve")
    assert " +8.00 s +40.0% +4.00 s +20.0% 7\n" in report(*AGAINST_BEFORE, "--source", "serve")
    assert " +20.0% 12.00 s 16.00 s web\n" in report(*AGAINST_BEFORE, "--by", "service")


def test_a_saved_difference_is_not_folded(report, tmp_path):
    report(*AGAINST_BEFORE, "-o", "change.pb.gz")
    report("change.pb.gz", "-o", "change.folded", status=1)
    assert "cannot hold a difference" in report.stderr
    assert not (tmp_path / "change.folded").exists()


def test_source_without_lines_names_every_remedy(report, tmp_path):
    (tmp_path / "plain").write_text("main;serve 1\n")
    shown = report("plain", "--source", "serve")
    assert all(remedy in shown for remedy in ("-g", "--debug-dir", "--inline"))


def test_threshold(report, tmp_path):
    report(*AGAINST_BEFORE, "--fail-above", "40%")
    failure = report(*AGAINST_BEFORE, "--fail-above", "39.9", "-o", "diff.html", status=3)
    assert failure == "serve grew by 40.00% of the base, past the threshold of 39.9%"
    assert "+40.0%" in report.shown
    assert (tmp_path / "diff.html").exists()
    report(*AGAINST_BEFORE, "--fail-above", "1", "--focus", "scan")

    save(tmp_path / "slower", profile(6, 3, 6))
    evenly = ("slower", "--diff", "before.pb.gz", "--fail-above")
    assert "Nothing grew" in report(*evenly, "0", "--diff-scale", "total")
    assert "the total grew by 50.00%" in report(*evenly, "30", status=3)


def test_every_format_is_written(report, tmp_path):
    report("--ignore", "scan", *(f"--output=out{ending}" for ending in FORMATS))
    assert (tmp_path / "out.folded").read_text() == "main;serve 1\nmain;serve;parse;parse;peek 1\n"
    assert report.top("out.pprof") == go_top("out.pb.gz")
    frames = json.loads((tmp_path / "out.speedscope.json").read_text())["shared"]["frames"]
    assert {frame["name"] for frame in frames} >= {"main", "serve", "parse", "peek"}
    assert "serve" in (tmp_path / "out.svg").read_text()
    assert "<html" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize(
    "view",
    ["", "--tree", "--lines", "--labels", "--callers name", "--source name", "--diff before.pb.gz"],
)
def test_names_stay_text(report, tmp_path, view):
    evil = sample("main;\x1b[2Jname\u202e\n;leaf", 1, "\x1b]0;title\a")
    evil.stack[1].function = evil.stack[1].function._replace(file="\x9b.c")
    (tmp_path / "\x9b.c").write_text("\x1b[31mred\n" * 9)
    evil.stack = evil.stack[1:]
    save(tmp_path / "evil", window(NOON, evil).profile)
    assert r"\x1b" in report("evil", *view.split())
    assert report.shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("missing", 1, "cannot read missing: no such file"),
        ("src", 1, "is a directory"),
        ("--callers prase", 1, "no function matches prase; there are parse"),
        ("--focus nothing", 1, "no stack is left by --focus nothing"),
        ("--label service=wbe", 1, "service is one of web, db"),
        ("--by srvice", 1, "there are service"),
        ("--sample-type wall", 1, "choose samples or cpu"),
        ("profile.pb.gz faults", 1, "profile.pb.gz and faults: cannot combine"),
        ("-o out.txt", 1, "cannot tell the format"),
        ("-o ./profile.pb.gz", 2, "would overwrite"),
        ("- --diff -", 2, "only once"),
        ("--tree --lines", 2, "two views"),
        ("--callers parse --callees serve", 2, "give --callers or --callees once"),
        ("--focus parse --focus serve", 2, "give --focus once"),
        ("--inverted", 2, "add --tree"),
        ("--fail-above 5", 2, "needs a base"),
        ("--diff before.pb.gz --fail-above much", 2, "expected a percentage"),
        ("--diff before.pb.gz -o out.folded", 2, "cannot hold a difference"),
        ("--flat", 2, "unknown argument --flat"),
    ],
)
def test_refusals(report, tmp_path, words, status, message):
    faults = TYPES[1]._replace(name="page_faults", unit="count")
    save(tmp_path / "faults", profile()._replace(sample_types=(TYPES[0], faults)))
    assert message in report(*words.split(), status=status)


def examples_in_help():
    text = parser().format_help()
    return sorted(set(re.findall(r"(?m)^ *ebpfprof report (.*?)(?:  .*)?$", text)))


@pytest.mark.parametrize("example", examples_in_help())
def test_examples_in_help(report, example):
    report(*shlex.split(example), status=3 * ("--fail-above" in example))
    assert " s of cpu " in report.shown
