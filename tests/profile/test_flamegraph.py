"""The SVG and speedscope's format. What the page does is for test_flame_page.py."""

import json
import re
from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.cli.output_files import how_to_open
from ebpfprof.profile.flamegraph import speedscope
from ebpfprof.profile.flamegraph.captions import amount
from ebpfprof.profile.flamegraph.svg import FlameLayout
from ebpfprof.profile.formats import FORMATS
from ebpfprof.profile.model import ValueType

from support.flame_profiles import (
    HOSTILE_AS_SHOWN,
    at,
    changed,
    encoded,
    hostile,
    profile_of,
    shop,
    thread,
)

SPAN = 1168
UNITS = {"none", "nanoseconds", "microseconds", "milliseconds", "seconds", "bytes"}


class Drawn(NamedTuple):
    about: str
    share: float
    fill: bytes


def drawn(profile):
    """By name. Of several frames, the last."""
    frames = {}
    for frame in ElementTree.fromstring(encoded(profile, ".svg")).iterfind("{*}g"):
        name, about = frame.findtext("{*}title").split("\n", 1)
        box = frame.find("{*}rect").attrib
        frames[name] = Drawn(about, float(box["width"]) / SPAN, bytes.fromhex(box["fill"][1:]))
    return frames


def opened(profile):
    """Checks the file against speedscope's schema, and against the rules that its importer adds."""
    file = json.loads(encoded(profile, ".speedscope.json"))
    assert file["$schema"] == "https://www.speedscope.app/file-format-schema.json"
    frames, parts = file["shared"]["frames"], {}
    for frame in frames:
        types = {key: type(value) for key, value in frame.items()}
        assert {("name", str)} <= types.items() <= {("name", str), ("file", str), ("line", int)}
    assert 0 <= file["activeProfileIndex"] < len(file["profiles"])
    for part in file["profiles"]:
        assert (part["type"], part["startValue"]) == ("sampled", 0)
        assert part["unit"] in UNITS
        assert part["endValue"] == sum(part["weights"])
        assert all(weight > 0 for weight in part["weights"])
        parts[part["name"]] = stacks = Counter()
        for stack, weight in zip(part["samples"], part["weights"], strict=True):
            stacks[";".join(frames[number]["name"] for number in stack)] += weight
    return parts


def test_svg_widths_and_tooltips():
    frames = drawn(shop())
    shares = {"all": 1, "shop": 0.85, "serve": 0.65, "peek": 0.3, "vfs_write": 0.25, "cron": 0.15}
    assert {name: frames[name].share for name in shares} == pytest.approx(shares, abs=0.001)
    assert frames["vfs_write"].about == "2.50 s, 25.00%\nkernel"
    assert frames["escape"].about == "2 s, 20.00%\nmanaged, inlined: views.py"
    assert "its debug file may have one" in frames["[incomplete: no-table]"].about


def test_svg_colours_tell_kinds_apart():
    fills = {name: frame.fill for name, frame in drawn(shop()).items()}
    strongest = {name: "rgb"[fill.index(max(fill))] for name, fill in fills.items()}
    kinds = {"serve": "r", "peek": "r", "view": "g", "escape": "g", "vfs_write": "b"}
    assert {name: strongest[name] for name in kinds} == kinds
    assert min(fills["peek"]) > min(fills["serve"]) + 60
    assert min(fills["escape"]) > min(fills["view"]) + 60


def test_svg_of_a_difference():
    frames = drawn(changed())
    redness = {name: frame.fill[0] - frame.fill[2] for name, frame in frames.items()}
    assert redness["new"] > redness["grew"] > 50 > abs(redness["same"])
    assert redness["gone"] < redness["shrank"] < -50
    assert frames["grew"].about.startswith("2 s → 6 s, +200.0%")
    assert frames["all"].about == "10 s → 12 s, +20.0%"


@settings(max_examples=60)
@given(st.lists(st.tuples(st.text("abc", max_size=5), st.integers(-9, 9))))
def test_each_box_weighs_the_stacks_that_start_with_it(rows):
    expected = Counter()
    for names, value in rows:
        for depth in range(len(names) + 1):
            expected[names[:depth], value < 0] += abs(value)
    layout = FlameLayout(
        profile_of(*[(list(map(at, names)), (0, value), ()) for names, value in rows])
    )
    found, path = Counter(), []
    for box in layout.boxes(1e-9):
        path[box.depth :] = [box]
        names = "".join(step.key.name for step in path[1:])
        found[names, True], found[names, False] = box.before, box.after
        caller = path[max(box.depth - 1, 0)]
        assert caller.start <= box.start <= caller.start + caller.weight - box.weight
    assert found == expected


def test_stacks_deeper_than_pythons_own():
    frames = drawn(profile_of(([at(f"f{n}") for n in range(1500)], (1, 1), ())))
    assert len(frames) == 1501


def test_speedscope_has_the_whole_and_then_each_thread():
    parts = opened(shop())
    assert list(parts) == [
        "cpu",
        "shop (pid 10, tid 10)",
        "shop / worker (pid 10, tid 11)",
        "cron (pid 20, tid 20)",
    ]
    whole, first, *others = parts.values()
    assert first == {"main;serve;parse;parse;peek": 3e9, "main;view;escape": 2e9}
    assert whole == sum(others, first)
    assert whole.total() == 10e9


def test_speedscope_keeps_the_busiest_threads_and_loses_no_weight():
    count = speedscope.MAX_THREADS + 5
    rows = [([at("run")], (1, n), thread("a", 1, "a", n)) for n in range(1, count + 1)]
    whole, *threads = opened(profile_of(*rows)).values()
    assert whole.total() == sum(range(count + 1))
    assert [part.total() for part in threads] == list(range(count, 5, -1))


def test_speedscope_shows_both_sides_of_a_difference():
    totals = {name: part.total() for name, part in opened(changed()).items()}
    assert totals == {"cpu, after": 12e9, "cpu, before": 10e9}


def test_another_producers_profile():
    types = (ValueType("objects", "count"), ValueType("space", "bytes"))
    profile = profile_of(([at("new", None)], (3, 3072), ()), ([], (1, 1024), ()), types=types)
    assert drawn(profile)["new"].about == "3 KiB, 75.00%\nnative"
    assert opened(profile) == {"space": {"new": 3072, "": 1024}, "objects": {"new": 3, "": 1}}


@pytest.mark.parametrize("rows", [[], [([at("idle")], (0, 0), ())]])
def test_empty_profiles(rows):
    assert drawn(profile_of(*rows)) == {}
    assert b"no samples" in encoded(profile_of(*rows), ".svg")
    assert opened(profile_of(*rows)) == {"cpu": {}}


def test_names_stay_text():
    assert set(drawn(hostile())) == {"all", *HOSTILE_AS_SHOWN}
    assert set(next(iter(opened(hostile()).values()))) == set(HOSTILE_AS_SHOWN)
    elements = list(ElementTree.fromstring(encoded(hostile(), ".svg")).iter())
    tags = {element.tag.partition("}")[2] for element in elements}
    assert tags == {"svg", "g", "title", "rect", "text", "style"}
    assert not [key for element in elements for key in element.attrib if key.startswith("on")]

    page, plain = (encoded(profile, ".html").decode() for profile in (hostile(), shop()))
    assert page.count("<") == plain.count("<")
    assert not re.search("[\x00\x1b\u2028\u202e]", page)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (1_234_567, "count", "1,234,567"),
        (1500, "microseconds", "1.50 ms"),
        (99_999_999, "nanoseconds", "100 ms"),
        (7200, "seconds", "7,200 s"),
        (3 << 29, "bytes", "1.50 GiB"),
        (5, "widgets", "5 widgets"),
    ],
)
def test_amounts(value, unit, text):
    assert amount(value, ValueType("", unit)) == text


def test_every_ending_says_how_to_open_it():
    output = {ending: how_to_open(f"-a {{b}}{ending}") for ending in FORMATS}
    assert all(f"'./-a {{b}}{ending}'" in text for ending, text in output.items())
    assert all(" with: ebpfprof report " in output[ending] for ending in (".pb.gz", ".folded"))
    assert "browser" in output[".html"]
    assert "browser" in output[".svg"]
    assert "npx speedscope" in output[".speedscope.json"]
