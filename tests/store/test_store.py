"""What goes into a store comes out of it, for us and for `go tool pprof`."""

import gzip
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.modes.registry import MODES
from ebpfprof.profile.model import Function, Line, Location, Mapping
from ebpfprof.store import archive
from ebpfprof.store.archive import MAX_ROLLUP_ROWS
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.window import KINDS, Matcher

from support.tools import go_pprof
from support.windows import HOUR, NOON, SECOND, TYPES, sample, selection, store, stored, window

KERNEL = Mapping("[kernel.kallsyms]_stext", 0xFFFF << 48, 0xFFFF8 << 44, 0, "cd34")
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
@given(*[st.sampled_from([start + off for start in STARTS for off in (-1, 0, 1, 9, 10)])] * 2)
def test_ranges_are_exact_to_the_window(three_hours, since, until):
    inside = [start for start in STARTS if since < start + 10 and start < until]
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


def test_frames_and_values_come_back_whole(tmp_path):
    deep = sample(";".join(f"f{n}" for n in range(20_000)), 1)
    deep.stack[0] = Location(
        Function("outer\udcff", "_Z5outer", "a.cc", 3),
        KERNEL,
        KERNEL.start + 5,
        4,
        (Line(Function("inner", "_Z5inner", "a.h", 8), 9),),
    )
    deep.stack[1] = Location(Function("[unknown]", ""), None, 0)
    deep.values = (-3, 1 << 61)
    store(tmp_path, [window(start, deep) for start in (NOON, NOON + 10, NOON + HOUR)])
    profile = StoreSource(str(tmp_path)).merged(selection())
    assert profile[:6] == (TYPES, 1, TYPES[1], 1000, NOON * SECOND, 30 * SECOND)
    [back] = profile.samples
    assert (back.values, back.labels) == ((-9, 3 << 61), ())
    assert [at.function for at in back.stack[1:]] == [at.function for at in deep.stack[1:]]
    leaf = back.stack[0]
    assert leaf.function == Function("outer\\xff", "_Z5outer", "a.cc", 3)
    assert (leaf.mapping, leaf.address, leaf.line) == (KERNEL, KERNEL.start + 5, 4)
    assert [(line.function.name, line.number) for line in leaf.inlined] == [("inner", 9)]


def test_kinds_are_apart_and_idle_windows_count_as_time(tmp_path):
    idle = window(NOON + 10)
    idle.profile.samples.clear()
    store(tmp_path, [window(NOON), window(NOON, sample("sleep", 5), kind="offcpu"), idle])
    assert stored(tmp_path) == {"main;work": 1}
    assert stored(tmp_path, kind="offcpu") == {"sleep": 5}
    source = StoreSource(str(tmp_path))
    assert source.merged(selection()).duration_ns == 20 * SECOND
    assert source.stored_range("cpu") == (NOON * SECOND, (NOON + 20) * SECOND)


def test_every_kind_of_window_is_a_mode():
    assert KINDS.keys() <= MODES.keys()


def test_bounds_on_memory_change_no_total(tmp_path):
    """Long labels fill the dictionary, and one window has more rows than a roll-up sums."""
    long = "x" * (archive._MAX_DICTIONARY_BYTES // 20)
    many = [sample("many", 1, job=str(n)) for n in range(MAX_ROLLUP_ROWS)]
    windows = [
        window(NOON + n, sample(f"f{n}", 1, note=f"{n}{long}"), sample("all", 1), *many * (n == 4))
        for n in range(20)
    ]
    store(tmp_path, windows)
    expected = {"all": 17, "many": len(many)} | {f"f{n}": 1 for n in range(3, 20)}
    assert stored(tmp_path, NOON + 12) == expected
    rollups = list(tmp_path.glob("rollups/cpu/*"))
    assert len(rollups) > 1
    segments = [tmp_path / "cpu" / path.name for path in rollups]
    assert go_pprof("-top", *rollups) == go_pprof("-top", *segments)


def test_version_1_opens_whole(tmp_path):
    """Users have such stores. Never change these bytes: add a test for the next version."""

    def text(*strings):
        return b"".join(b"\x32%c%s" % (len(each), each.encode()) for each in strings)

    def member(first_s, last_s, covered_s, definitions, rows):
        times = [s * SECOND for s in (first_s, last_s, last_s + 10, covered_s)]
        header = b"\xc2\x3e\x30" + struct.pack("<6q", *times, 1000, len(definitions))
        return gzip.compress(header + definitions + rows)

    def row(nanoseconds, location_id):  # with the label service=web
        values, stack = b"\x12\x01%c" % nanoseconds, b"\x0a\x01%c" % location_id
        return b"\x12\x0c" + values + stack + b"\x1a\x04\x08\x03\x10\x04"

    def frame(number, name_index):
        location = b"\x22\x06\x08%c\x22\x02\x08%c" % (number, number)
        return location + b"\x2a\x04\x08%c\x10%c" % (number, name_index)

    types = b"\x0a\x04\x08\x01\x10\x02"
    first = types + text("", "cpu", "nanoseconds", "service", "web", "one") + frame(1, 5)
    second = text("two") + frame(2, 6)
    files = {
        "VERSION": b"ebpfprof store 1\n",
        "cpu/20260101T120000Z-0.pb.gz": member(NOON, NOON, 10, first, row(5, 1))
        + member(NOON + 10, NOON + 10, 10, second, row(6, 1) + row(7, 2)),
        "rollups/cpu/20260101T120000Z-0.pb.gz": member(
            NOON, NOON + 10, 20, first + second, row(11, 1) + row(7, 2)
        ),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)

    assert store(tmp_path, [window(NOON + HOUR)]).written == 1
    assert stored(tmp_path, NOON, NOON + HOUR) == {"one": 11 / SECOND, "two": 7 / SECOND}
    assert stored(tmp_path, NOON, NOON + 10) == {"one": 5 / SECOND}
    source = StoreSource(str(tmp_path), warn=pytest.fail)
    assert source.label_weights(selection(NOON, NOON + HOUR)) == {"service": {"web": 18}}
