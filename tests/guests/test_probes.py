"""Tracing and heap profiles on each real kernel, and the refusals where they would do harm."""

import json

import pytest
from guests.machines import MACHINES

from support.profiles import Recorded
from support.tracer import tracks_of

TOTAL = "432\n"


def recording(visited, name):
    assert visited.read(f"{name}.status") == "0\n", visited.read(f"{name}.err")
    assert visited.read(f"{name}.out") == TOTAL
    return Recorded(visited.share / f"{name}.pb.gz", json.loads(visited.read(f"{name}.json")))


def refusal(visited, name):
    assert (visited.read(f"{name}.status"), visited.read(f"{name}.out")) == ("1\n", "")
    [line] = visited.read(f"{name}.err").splitlines()
    return line


@pytest.mark.parametrize("guest", MACHINES)
def test_trace(visit, guest):
    traced, log = recording(visit(guest), "trace"), visit(guest).read("trace.log")
    last = "" if guest == "arm" else " t_maybe_thumb"
    one = f"t_outer(t_leaf t_tail(t_last) t_by_pointer(t_last) t_jumps{last})"
    assert [track.nesting for track in tracks_of(log)] == [" ".join([one] * 3)]
    assert 't_leaf(-2, "text", 3, 4, 5) = 126;' in log
    assert "} = 5 /* t_tail, tail call */" in log
    # On arm, longjmp is Thumb code and has no probe.
    assert f"t_jumps(); /* {'unseen' if guest == 'arm' else 'unwound'} */" in log
    assert traced.stats["complete_share"] == 1
    assert {stack.user[-3:] for stack in traced.through("t_leaf")} == {
        ("main", "t_outer", "t_leaf")
    }
    assert traced.stats["multi_uprobes"] == (guest == "riscv64")


@pytest.mark.parametrize("guest", sorted(MACHINES.keys() - {"x86_64", "arm"}))
def test_heap(visit, guest):
    recorded = recording(visit(guest), "heap")
    for function, truth in (("keeps", (9, 1260, 6, 1200)), ("frees", (3, 3 << 20, 0, 0))):
        rows = [stack.values.values() for stack in recorded.through(function)]
        assert tuple(map(sum, zip(*rows, strict=True))) == truth


def test_thumb_is_refused(visit):
    assert "t_maybe_thumb has no probe: it is Thumb code" in visit("arm").read("trace.err")
    assert "it is Thumb code" in refusal(visit("arm"), "heap")


def test_32_bit_task_on_arm64_is_refused(visit):
    assert "Linux on arm64 cannot probe 32-bit arm code" in refusal(visit("arm64"), "32-bit")
