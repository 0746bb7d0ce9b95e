"""Inlined copies and clones count as their function, and DWARF locates their arguments."""

import re
import shutil

import pytest

from support.probing import full
from support.profiler import EBPFPROF
from support.profiles import MAIN
from support.tools import run, symbols_of

pytestmark = pytest.mark.live

COUNTS = {"t_odd": 211, "t_unrolled": 3, "t_find": 3, "t_split": 50, "t_mixed": 1, "t_host": 1}
TYPES = ("--args", "int", "--args", "t_find=int,int,int,str", "--args", "t_mixed=int,str")


def arguments(traced, name):
    return re.findall(rf"\b{name}\((.*)\)", traced.log)


def assert_all_are_right(traced):
    assert traced.counts == COUNTS
    assert arguments(traced, "t_odd") == [*map(str, (*range(200), *range(10), 1001))]
    assert arguments(traced, "t_split")[2:] == [*map(str, range(2, 50))]  # two may be peeled off
    assert [each.replace("?", "0").split(", ")[::2] for each in arguments(traced, "t_find")] == [
        ["7", str(key)] for key in (100, 101, 102)
    ]
    assert arguments(traced, "t_mixed") == ['-1, "text"']


@pytest.mark.parametrize(
    "flags", [(), *map(full, [("-gdwarf-4",), ("-gsplit-dwarf",), ("-flto",), ("-O0",)])]
)
def test_with_dwarf(tracer, build, flags):
    program = build("copies.c", "-g", *flags)
    assert_all_are_right(tracer.record("--func", *COUNTS, *TYPES, "--", program))


def test_how_copies_are_reported(tracer, build):
    program = build("copies.c", "-g")
    assert {"t_split.part.0", "t_find.constprop.0"} <= {s[:18] for s in symbols_of(program)}
    traced = tracer.record("--func", "t_*", *TYPES, "--min-duration", "0.1us", "--", program)
    assert traced.functions["t_odd"]["endings"] == {"inlined": 201, "returned": 10}
    assert traced.functions["t_split"]["total_ns"] == 0
    assert arguments(traced, "t_find")[0] == '7, ?, 100, "first"'
    assert arguments(traced, "t_unrolled") == ["5", "6", "7"]
    assert traced.tracks[0].nesting.endswith("t_host(t_odd)")
    chains = {tuple(frame[0] for frame in traced.source(stack)) for stack in traced.stacks}
    assert {(*MAIN, "t_odd"), (*MAIN, "t_host", "t_odd")} <= chains
    listed = run(EBPFPROF, "trace", "--list", "--func", "t_odd", "--", program)
    assert listed.endswith("inlined copies: 2\n")


def test_shared_debug_file(tracer, build, tmp_path):
    programs = [shutil.copy(build("copies.c", "-g", "-gdwarf-4"), tmp_path / n) for n in "ab"]
    run("dwz", "-m", tmp_path / "common", *programs)
    assert_all_are_right(tracer.record("--func", *COUNTS, *TYPES, "--", programs[0]))


def test_clang(tracer, build):
    program = build("copies.c", "-g", "-w", "-fno-unroll-loops", compiler="clang")
    traced = tracer.record("--func", "t_odd", "t_find", *TYPES, "--", program)
    assert traced.counts == {"t_odd": 211, "t_find": 3}
    assert "Counts are lower bounds for t_odd" in traced.stderr
    assert re.fullmatch(r'[7?], \?, 100, "first"', arguments(traced, "t_find")[0])


def test_cplusplus(tracer, build):
    traced = tracer.record("--func", "shop::*", "--", build("copies.cc", "-g"))
    assert traced.counts == {
        "shop::Cart::add": 20,
        "shop::(anonymous namespace)::note": 7,
        "shop::twice<int>": 7,
        "shop::twice<long>": 9,
    }


def test_without_dwarf_a_clone_matches_and_has_no_arguments(tracer, build):
    traced = tracer.record("--func", "t_find", "t_split", *TYPES, "--", build("copies.c", "-g0"))
    assert arguments(traced, "t_find") == ["?, ?, ?, ?"] * 3
    assert arguments(traced, "t_split") == ["?"] * 5  # those that reach its part
