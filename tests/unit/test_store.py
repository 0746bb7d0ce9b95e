"""What goes into a store comes out of it, for us and for `go tool pprof`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.fleet.source import Matcher
from ebpfprof.fleet.store.reader import StoreSource

from support.tools import go_pprof
from support.windows import HOUR, NOON, SECOND, sample, selection, store, stored, window

STARTS = range(NOON, NOON + 3 * HOUR, 600)


@pytest.fixture(scope="module")
def three_hours(tmp_path_factory):
    """Written by two agents in turn. Each window has a function of its own."""
    folder = tmp_path_factory.mktemp("store")
    windows = [
        window(start, sample(f"main;at{start}", 1), sample("main;scan", 2, "db", pod="db-0"))
        for start in STARTS
    ]
    store(folder, windows[:14])
    store(folder, windows[14:])
    return folder


@settings(max_examples=40)
@given(*[st.sampled_from([start + off for start in STARTS for off in (-1, 0, 1)])] * 2)
def test_ranges_are_exact_to_the_window(three_hours, since, until):
    inside = [start for start in STARTS if since <= start < until]
    expected = {f"main;at{start}": 1 for start in inside}
    if inside:
        expected["main;scan"] = 2 * len(inside)
    assert stored(three_hours, since, until) == expected


def test_labels_select_and_weigh(three_hours):
    assert stored(three_hours, 0, NOON + HOUR, Matcher("pod", "", True)) == {"main;scan": 12}
    assert stored(three_hours, 0, NOON + 1, Matcher("pod", "")) == {f"main;at{NOON}": 1}
    assert stored(three_hours, 0, NOON + 1, Matcher("host", "beta")) == {}
    assert StoreSource(str(three_hours)).label_weights(selection()) == {
        "host": {"alpha": 54 * SECOND},
        "service": {"web": 18 * SECOND, "db": 36 * SECOND},
        "pod": {"db-0": 36 * SECOND},
    }


def test_go_reads_segments_and_rollups_with_their_labels(three_hours):
    top = go_pprof("-top", "-tagfocus=service=db", *three_hours.glob("cpu/*"))
    assert "Duration: 180s, Total samples = 54s" in top
    assert "accounting for 36s" in top
    tags = go_pprof("-tags", min(three_hours.glob("rollups/cpu/*")))
    assert "18.0s (  100%): alpha" in tags
    assert "12.0s (66.67%): db" in tags
