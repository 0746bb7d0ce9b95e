"""`--mode wall` on every kernel, with BTF and without."""

from collections import Counter

import pytest
from guests.machines import MACHINES
from guests.visit import labelled

pytestmark = pytest.mark.parametrize("guest", MACHINES)

# Their kernels cannot unwind themselves from a tracepoint, or from one in an interrupt.
CUT_SHORT = ("arm", "riscv64")


def test_naps_weigh_what_the_program_measured(visit, guest):
    recorded = labelled(visit(guest).replayed("waits"), "comm", "naps")
    measured = {
        name: int(ns) for name, ns in map(str.split, visit(guest).read("waits.out").splitlines())
    }
    # Under emulation the sampler misses ticks, which leaves running time without stacks.
    unplaced = sum(
        stack.weight
        for stack in labelled(recorded, "state", "running").stacks
        if stack.labels["unwind"] == "not-captured"
    )
    leeway = 0.15 * (measured["short_nap"] + measured["long_nap"])
    for function in ("short_nap", "long_nap"):
        assert -leeway < measured[function] - recorded.weight(function) < leeway + unplaced


def test_a_rare_long_wait_gets_its_stack(visit, guest):
    recorded = labelled(visit(guest).replayed("waits"), "comm", "naps")
    [asleep] = [s for s in recorded.through("rare_nap") if s.labels["state"] == "sleeping"]
    assert asleep.weight > 0.01e9  # its timer runs on while the emulator stalls
    assert asleep.labels["unwind"] == "complete"
    if asleep.kernel or guest not in CUT_SHORT:
        assert asleep.kernel[-3:] == ("do_nanosleep", "schedule", "__schedule")


def test_threads_that_never_wake_are_read_from_outside(visit, guest):
    recorded = labelled(visit(guest).replayed("waits"), "comm", "waits")
    for function in ("never_wake", "await_input"):
        [stack] = recorded.through(function)
        assert (stack.labels["unwind"], stack.labels["state"]) == ("complete", "sleeping")
        assert stack.weight == recorded.message.duration_nanos
        assert stack.kernel or guest == "arm"


def test_no_thread_has_more_time_than_has_passed(visit, guest):
    recorded, times = visit(guest).replayed("waits"), Counter()
    for stack in recorded.stacks:
        times[stack.labels["tid"]] += stack.weight
    assert max(times.values()) == pytest.approx(recorded.message.duration_nanos, 0.05)
    assert times[1] == pytest.approx(recorded.message.duration_nanos, 0.05)


def test_waits_for_io_are_told_apart(visit, guest):
    recorded = visit(guest).replayed("waits")
    assert recorded.stats["knows_io"]
    in_io = [stack for stack in recorded.stacks if "io_schedule" in stack.kernel]
    assert "sleeping" not in {stack.labels["state"] for stack in in_io}
    assert "io" not in {stack.labels["state"] for stack in recorded.through("doze")}
