"""`ebpfprof query` on a small store, with `go tool pprof` as the reference."""

import os
import re
import time
from datetime import datetime

import pytest

from ebpfprof.cli import query as command
from ebpfprof.errors import ProfilerError
from ebpfprof.export.text_files import read_secret
from ebpfprof.profile.model import Function, Line
from ebpfprof.query import times

from support.tools import go_pprof
from support.windows import DAY, HOUR, NOON, SECOND, sample, store, window

FIRST_HOUR = ("--since", "2026-01-01T12:00Z", "--until", "2026-01-01T13:00Z")
SECOND_HOUR = ("--since", "2026-01-01T13:00Z", "--until", "2026-01-01T14:00Z")
BOTH = (*FIRST_HOUR[:2], *SECOND_HOUR[2:])
AGAINST_FIRST = (*SECOND_HOUR, "--diff-since", FIRST_HOUR[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    inlining = sample("main;serve;parse;parse", 4)
    inlining.stack[0].inlined = (Line(Function("peek", "peek"), 3),)
    folder = tmp_path_factory.mktemp("store")
    scan = sample("main;scan", 4, "db", pod="db-0")
    before = window(NOON, inlining, sample("main;serve", 2), scan)
    after = window(NOON + HOUR, inlining, sample("main;serve", 12), scan)
    hostile = window(NOON + DAY, sample("\x1b[2Jname", 1, "\x1b]0;title\a"))
    store(folder, [before, after, hostile])
    return folder


@pytest.fixture
def query(folder, tmp_path, monkeypatch, capfd):
    """Returns what was printed, with runs of spaces made one."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        source = () if {"--store", "--from"} & set(words) else ("--store", str(folder))
        try:
            assert command.main([*source, *words]) == status
        except ProfilerError as error:
            assert error.exit_status == status, error  # noqa: PT017
            return str(error)
        return re.sub(" +", " ", capfd.readouterr().out)

    return run


def figures(table, pattern):
    return {name: (float(own), float(total)) for own, total, name in re.findall(pattern, table)}


def test_top_equals_go_pprof(query, folder, tmp_path):
    ours = query(*BOTH)
    assert not list(tmp_path.iterdir())
    assert ours.startswith("30.00 s of CPU time in 20.00 s recorded, or 1.50 cores, from 2026-01")
    ours = figures(ours, r"([\d.]+)(?: s)? \S+% ([\d.]+) s \S+% (\w+)")
    assert list(ours) == ["serve", "peek", "scan", "main", "parse"]
    query(*BOTH, "-o", "a.pb.gz", "-o", "a.folded")
    for files in (["a.pb.gz"], folder.glob("cpu/20260101*")):
        theirs = go_pprof("-top", *files)
        assert figures(theirs, r"([\d.]+)s? +\S+% +\S+% +([\d.]+)s +\S+% +(\w+)") == ours
    assert "main;serve;parse;parse;peek 2\n" in (tmp_path / "a.folded").read_text()


def test_order_limit_and_labels(query):
    assert query(*BOTH, "--sort", "total", "-n", "1").endswith("main program\nand 4 more\n")
    for label in ("service=db", "service != web", 'pod="db-0"', "pod!="):
        assert query(*BOTH, "--label", label).startswith("8.00 s of CPU time")
    assert query(*BOTH, "--by", "service").endswith(" 22.00 s 73.3% web\n 8.00 s 26.7% db\n")
    listing = query(*BOTH, "--labels")
    assert " host\n 30.00 s 100.0% alpha\n" in listing
    assert " pod\n 22.00 s 73.3% (none)\n 8.00 s 26.7% db-0\n" in listing


def test_diff_of_ranges(query):
    ours = query(*AGAINST_FIRST, "--diff-scale", "total", "-o", "diff.pb.gz")
    assert "scaled by 2, to the same total" in ours
    assert " +40.0% 4.00 s 12.00 s serve" in ours
    assert " -20.0% 8.00 s 4.00 s scan" in ours
    theirs = re.sub(" +", " ", go_pprof("-top", "diff.pb.gz"))
    assert "of 20s total" in theirs
    assert re.search(r" 8s 40.00% .* serve", theirs)
    assert re.search(r" -4s 20.00% .* scan", theirs)

    by_time = query(*AGAINST_FIRST, "--by", "service")
    assert by_time.endswith(" +100.0% 6.00 s 16.00 s web\n\nNothing shrank.\n")


def test_diff_of_label_sets(query):
    ours = query(*BOTH, "--label", "service=db", "--diff-label", "service=web", "--sort", "total")
    assert " +36.4% 0 8.00 s scan" in ours
    assert " -100.0% 22.00 s 0 serve" in ours
    assert " -63.6% 22.00 s 8.00 s main" in ours


def test_the_views_of_report(query):
    assert " 22.00 s 73.3% 14.00 s 46.7% ├─ serve\n" in query(*BOTH, "--tree")
    assert " callees\n 8.00 s 26.7% peek\n" in query(*BOTH, "--callers", "parse")
    assert " 14.00 s 46.7% 22.00 s 73.3% 7\n" in query(*BOTH, "--source", "serve")
    assert " 14.00 s 46.7% 22.00 s 73.3% serve program.c:7\n" in query(*BOTH, "--lines")


def test_the_filters_of_report(query):
    assert "serve" not in query(*BOTH, "--ignore", "serve").partition("function")[2]
    assert query(*BOTH, "--focus", "parse", "--by", "service").endswith("\n 8.00 s 26.7% web\n")
    assert " pod\n 8.00 s 26.7% db-0\n" in query(*BOTH, "--focus", "scan", "--labels")
    counted = query(*BOTH, "--sample-type", "samples", "--by", "service")
    assert counted.startswith("6 CPU samples in 20.00 s recorded, from")
    assert counted.endswith(" 4 66.7% web\n 2 33.3% db\n")


def test_threshold_and_drawn_differences(query, tmp_path):
    query(*AGAINST_FIRST, "--fail-above", "100", "-o", "diff.html", "-o", "diff.svg")
    assert "serve" in (tmp_path / "diff.svg").read_text()
    assert "serve grew by 100.00%" in query(*AGAINST_FIRST, "--fail-above", "5%", status=3)


def test_names_stay_text(query):
    later = ("--since", "2026-01-02T00:00Z", "--until", "2026-01-03T00:00Z")
    assert r"\x1b[2Jname" in query(*later)
    assert r"\x1b]0;title\x07" in query(*later, "--labels")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (("--until", "2020-01-01", "-o", "a.pb.gz"), 1, "the store holds windows from 2026-01-0"),
        ((*BOTH, "--mode", "offcpu"), 1, "give --mode cpu"),
        ((*BOTH, "--label", "service=wbe"), 1, "service is one of web, db"),
        ((*BOTH, "--label", "srvice=web"), 1, "no sample has a label srvice; there are service"),
        ((*BOTH, "--by", "pods"), 1, "there are pod,"),
        ((*BOTH, "--label", "service=web", "--label", "pod=db-0"), 1, "none that fits every"),
        ((*BOTH, "--diff-until", "2020-01-01"), 1, "the base has no CPU samples"),
        (("--since", "1h", "--until", "2h"), 2, "--since must be earlier than --until"),
        *[
            (("--since", t), 2, "expected a time")
            for t in ("", "1y", "01/02/2026", "1767268800", "25:00")
        ],
        *[(("--label", text), 2, "NAME=VALUE") for text in ("web", "=web", "a.b=c")],
        (("--label", "service=~w.*"), 2, "patterns"),
        ((*AGAINST_FIRST, "-o", "a.folded"), 2, "cannot hold a difference"),
        (("--diff-scale", "time"), 2, "needs a base"),
        (("--labels", "--by", "pod"), 2, "--by NAME alone"),
        (("-o", "a.txt"), 1, "cannot tell the format"),
        (("--store", "nowhere"), 1, "no such file"),
        (("--store", "."), 1, "is not a store"),
        (("--store", ".", "--from", "clickhouse://127.0.0.1"), 2, "not both"),
        (("--from", "clickhouse://127.0.0.1", "--debug-dir", "."), 2, "keeps no addresses"),
        (("--user", "me"), 2, "add --from"),
        (("--password=hunter2",), 2, "unknown argument --password:"),
        (("--from", "clickhouse://me:hunter2@127.0.0.1"), 2, "holds a user or a password"),
        (("--from", "parca://127.0.0.1"), 2, "ClickHouse only"),
        (("--from", "clickhouse://127.0.0.1", "--password-file", "none"), 1, "cannot read none"),
    ],
)
def test_refusals(query, tmp_path, words, status, message):
    output = query(*words, status=status)
    assert message in output
    assert "hunter2" not in output
    assert not list(tmp_path.iterdir())


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("in_tokyo")
@pytest.mark.parametrize(
    ("spellings", "utc"),
    [
        (("now", "0", "21:00"), "2026-01-01T12:00"),
        (("90m", "1.5h", "1h30m", "5400", " 90 Minutes ago", "-1h 30min"), "2026-01-01T10:30"),
        (("7d", "1w", "7 days"), "2025-12-25T12:00"),
        (("2026-01-01", "20260101", "2026-01-01 00:00:00", "0:00"), "2025-12-31T15:00"),
        (("2025-12-31t13:00z", "2025-12-31 13:00 UTC", "22:00", "14:00+01:00"), "2025-12-31T13:00"),
        (("9999999d", "1901-01-01"), "1970-01-01T00:00"),
    ],
)
def test_times(spellings, utc):
    expected = datetime.fromisoformat(f"{utc}Z").timestamp() * SECOND
    assert {times.parse_time(text, NOON * SECOND) for text in spellings} == {expected}


@pytest.mark.parametrize(("hour", "ending"), [(3, -18), (12, 6), (23, 6)])
def test_a_night_is_the_last_whole_one(hour, ending):
    midnight = NOON - 12 * HOUR
    now_ns = (midnight + hour * HOUR) * SECOND
    parsed = command.parser(now_ns).parse_args(["--since", "22:00Z", "--until", "06:00Z"])
    since_ns, until_ns = times.main_range(parsed.since, parsed.until, now_ns)
    assert until_ns == (midnight + ending * HOUR) * SECOND
    assert until_ns - since_ns == 8 * HOUR * SECOND


def test_defaults(monkeypatch):
    assert times.main_range(None, None, NOON * SECOND) == ((NOON - HOUR) * SECOND, NOON * SECOND)
    monkeypatch.setattr(os.path, "lexists", lambda path: False)
    with pytest.raises(ProfilerError, match="no store at /var/lib/ebpfprof"):
        command.main([])


@pytest.mark.parametrize("content", [b"p w", b"p w\n", b"\xef\xbb\xbfp w\r\n\r\n"])
def test_password_files(tmp_path, content):
    (tmp_path / "secret").write_bytes(content)
    assert read_secret(str(tmp_path / "secret"), "other") == "p w"
    assert read_secret(None, "other") == "other"
