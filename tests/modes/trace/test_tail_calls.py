"""A call with a tail call lasts until it returns to its caller, and other calls hit no probe."""

import pytest

from support.probing import full
from support.tracer import both_loaders

pytestmark = pytest.mark.live

SLEEP_NS = 20e6
ROUNDS = 400_000


@pytest.fixture
def tails(build):
    return lambda *flags: build("tails.c", "-foptimize-sibling-calls", *flags)


def assert_all_timed(function, count):
    assert function["endings"] == {"returned": count}
    assert function["total_ns"] >= count * SLEEP_NS


def test_other_callers_of_a_tail_callee_hit_no_probe(tracer, tails):
    traced = tracer.record("--func", "t_flush", "--result", "int", "--", tails(), "hot")
    assert traced.stats["probe_cost"]["hits"] == 3
    assert "t_flush() = 7; /* tail call */" in traced.log


@pytest.mark.parametrize("case", ["wrapper", full("library")])
def test_tail_call_into_a_library(tracer, tails, case):
    traced = tracer.record("--func", "t_commit", "--min-duration", "10ms", "--", tails(), case)
    assert_all_timed(traced.functions["t_commit"], 5)


@pytest.mark.parametrize(
    "flags", [(), full(("-fno-plt",)), full(("-fcf-protection", "-Wl,-z,ibtplt"))]
)
def test_caller_in_another_file(tracer, tails, flags):
    program = tails("-DIMPORTS", *flags, tails("-DLIBRARY", "-shared", "-fPIC"))
    traced = tracer.record("--func", "t_exported", "--", program, "imported")
    assert_all_timed(traced.functions["t_exported"], 5)


@pytest.mark.full
def test_caller_in_another_file_of_a_running_process(tracer, tails):
    program = tails("-DIMPORTS", tails("-DLIBRARY", "-shared", "-fPIC"))
    traced = tracer.record_after_go(tracer.spawn_ready(program, "attached"), "-f", "t_exported")
    assert_all_timed(traced.functions["t_exported"], 5)


def test_return_site_of_a_call_by_pointer_is_learned(tracer, tails):
    traced = tracer.record("--func", "t_awaits", "--", tails(), "pointer")
    function = traced.functions["t_awaits"]
    assert function["endings"] == {"unseen": 1, "returned": 4}
    assert function["total_ns"] >= 4 * SLEEP_NS
    assert "(times are of 4)" in traced.stderr


def test_first_call_by_pointer_ends_when_its_tail_callee_returns(tracer, tails):
    """The same site calls the callee itself next."""
    traced = tracer.record("--func", "t_naps", "--result", "int", "--", tails(), "callback")
    assert_all_timed(traced.functions["t_naps"], 1)
    assert traced.functions["t_naps"]["total_ns"] <= int(traced.stdout)
    assert "t_naps() = 7; /* tail call */" in traced.log


def test_hot_tail_callee_of_a_call_by_pointer_loses_its_probe(tracer, tails):
    traced = tracer.record("--func", "t_unlocks", "--", tails(), "hot-callback")
    assert traced.functions["t_unlocks"]["endings"] == {"returned": 1}
    assert traced.stats["probe_cost"]["hits"] < ROUNDS


def test_call_whose_end_was_not_seen_gets_no_time_and_is_counted(tracer, tails):
    """Its return site has a probe by the time that another call returns there."""
    traced = tracer.record("-f", "t_brief", "--min-duration", "10ms", "--", tails(), "missed")
    function = traced.functions["t_brief"]
    assert (function["endings"], function["total_ns"]) == ({"unseen": 1}, 0)
    assert traced.weight("t_brief") == 0
    assert "Calls whose end was not seen, and not timed: 1." in traced.stderr


def test_call_that_longjmp_left_does_not_end_with_a_later_one(tracer, tails):
    traced = tracer.record("--func", "t_awaits", "t_abandoned", "--", tails(), "longjmp")
    function = traced.functions["t_abandoned"]
    assert (function["endings"], function["total_ns"]) == ({"unseen": 1}, 0)


@both_loaders
def test_return_site_that_other_code_passes_loses_its_probe(tracer, tails):
    traced = tracer.record("--func", "t_flush", "--", tails(), "join")
    assert traced.functions["t_flush"]["endings"] == {"returned": 1}
    assert 0 < int(traced.stdout) < ROUNDS
    assert traced.stats["probe_cost"]["hits"] < ROUNDS
