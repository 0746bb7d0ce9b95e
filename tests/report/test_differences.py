"""How the two sides of a difference are scaled, read and judged."""

import json

import pytest

import ebpfprof
from ebpfprof.profile import folded
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.model import ValueType
from ebpfprof.profile.readers import folded_reader

from support.reports import save
from support.windows import NOON, SECOND, sample, window

# Files keep these texts.
RUN = "# ebpfprof: recorded to the end of the work"
SPAN = "# ebpfprof: recorded for a span of time"
SCALED = "The base is scaled by 3, to the same recorded time."
LOST = "[incomplete: lost]"


@pytest.fixture
def side(tmp_path):
    def saved(name, stacks, seconds=10, extent=None, **fields):
        profile = window(NOON, *(sample(*each) for each in stacks.items())).profile
        fields |= {"comments": (extent,)} if extent else {}
        return save(tmp_path / name, profile._replace(duration_ns=seconds * SECOND, **fields))

    return saved


@pytest.mark.parametrize(
    ("extents", "status", "output"),
    [
        ((RUN, RUN), 3, "Compared as measured.\n"),
        ((RUN, None), 3, "Compared as measured.\n"),
        ((RUN, SPAN), 3, "though the durations differ"),
        ((None, None), 3, "though the durations differ"),
        ((SPAN, SPAN), 0, SCALED),
        ((None, SPAN), 0, SCALED),
    ],
)
def test_the_default_scale(report, side, extents, status, output):
    base, now = (
        side("base", {"work": 10}, 10, extents[0]),
        side("now", {"work": 30}, 30, extents[1]),
    )
    report(now, "--diff", base, "--fail-above", "10%", status=status)
    assert output in report.shown


def test_what_is_in_use_has_no_rate(report, side):
    types = (ValueType("alloc_objects", "count"), ValueType("inuse_space", "bytes"))
    base = side("base", {"keep": 10}, 10, SPAN, sample_types=types)
    now = side("now", {"keep": 20}, 30, SPAN, sample_types=types)
    report(now, "--diff", base, "--fail-above", "90%", "-o", "change.pb.gz", status=3)
    change = ebpfprof.load("change.pb.gz")
    assert (change.total, change.filter(sample_type="alloc_objects").total) == (10 * SECOND, -2)


def test_scaling_and_losses_stay_in_view(report, side, tmp_path):
    base = side("base", {"work": 10}, 10, SPAN, losses=Losses(samples=7))
    now = side("now", {"work": 30}, 30, SPAN, losses=Losses(throttles=5))
    assert "7 samples were lost" in report(base)
    direct = report(now, "--diff", base, "-o", "change.pb.gz")
    pictures = [tmp_path / f"change.{each}" for each in ("html", "svg", "speedscope.json")]
    views = [direct, report("change.pb.gz", *[f"--output={each}" for each in pictures])]
    views += [each.read_text() for each in pictures[:2]]
    views += [each["name"] for each in json.loads(pictures[2].read_text())["profiles"]]
    for view in (*views, " ".join(ebpfprof.load("change.pb.gz").notes)):
        assert all(note in view for note in (SCALED, "7 samples were lost", "sampling 5 times"))


@pytest.mark.parametrize(
    ("base", "now", "status"),
    [
        ({"a": 50, "b": 50}, {"a": 48, "b": 48, LOST: 4}, 0),
        ({"a": 50, "b": 50}, {"a": 70, "b": 20, LOST: 10}, 3),
        ({"a": 50, "b": 50}, {"a": 50, "b": 50, LOST: 20}, 3),  # the total is exact
        ({"a": 50, "b": 50}, {"a": 40, "b": 30, LOST: 30}, 1),
        ({"a": 35, "b": 35, LOST: 30}, {"a": 50, "b": 50}, 1),
    ],
)
def test_fail_above_allows_for_lost_weight(report, side, base, now, status):
    output = report(
        side("now", now), "--diff", side("base", base), "--fail-above=10", status=status
    )
    assert ("too much was lost" in output) == (status == 1)


@pytest.mark.parametrize(
    ("base_untimed", "now_untimed", "now_seconds"), [(0, 5, 10), (5, 0, 30)], ids=["now", "base"]
)
def test_untimed_calls_leave_times_undecided(report, side, base_untimed, now_untimed, now_seconds):
    types = (ValueType("calls", "count"), ValueType("time", "nanoseconds"))
    base = side("base", {"f": 10}, sample_types=types, losses=Losses(call_times=base_untimed))
    now = side("now", {"f": now_seconds}, sample_types=types, losses=Losses(call_times=now_untimed))
    compare = (now, "--diff", base, "--fail-above=10")
    assert "--sample-type calls" in report(*compare, status=1)
    report(*compare, "--sample-type", "calls")


TWO_COUNTS = "main;read 10 30\nmain;Pass 2 20 5\n"


@pytest.mark.parametrize(
    "text", [TWO_COUNTS, TWO_COUNTS.replace(" 10 ", "\t10.0\t"), TWO_COUNTS + "main;idle 0 0\n"]
)
def test_two_counts_are_a_difference(report, tmp_path, text):
    (tmp_path / "stacks").write_text(text)
    assert report.top("stacks") == (30, [("read", 20, 20), ("Pass 2", -15, -15), ("main", 0, 5)])
    assert "read as two counts" in report("stacks", "-o", "change.svg")
    assert "10 → 30, +200.0%" in (tmp_path / "change.svg").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "main;worker 1 30\nmain;read 5\n",
        "main;worker 1 30\nmain;worker 2 5\n",
        "main;worker 1 30\nmain;worker 1;task 7 5\n",
        "main;worker 1; 30\n",
    ],
)
def test_names_may_end_in_numbers(report, tmp_path, text):
    (tmp_path / "stacks").write_text(text)
    assert report.top("stacks")[1][0][:2] == ("worker 1", 30)


def test_such_names_are_written_so_that_they_read_back():
    written = b"".join(folded.encode(window(NOON, sample("main;worker 1", 1)).profile))
    [one] = folded_reader.decode(written.decode()).samples
    assert (one.stack[0].function.name, one.values) == ("worker 1", (1,))


def test_a_difference_that_is_cut_short_is_refused(report, tmp_path):
    (tmp_path / "stacks").write_text(TWO_COUNTS + "main;write 4")
    assert "cut short" in report("stacks", status=1)
    (tmp_path / "stacks").write_text("main;read 10\nmain;write 4")
    assert "may be cut short" in report("stacks")


def test_a_difference_that_only_grew_is_not_folded(report, tmp_path):
    (tmp_path / "stacks").write_text("main;read 10 30\n")
    report("stacks", "-o", "out.folded", status=1)
