"""`--mode wall` on every kernel, with BTF and without."""

from collections import Counter

import pytest
from guests.boot import labelled
from guests.machines import each_guest_with

pytestmark = each_guest_with("waits")

# Their kernels cannot unwind themselves from a tracepoint, or from one in an interrupt.
WITHOUT_KERNEL_STACKS = ("arm", "riscv64")


def test_sleep_times_match_what_the_program_measured(boot, guest):
    recorded = labelled(boot(guest).replayed("waits"), "comm", "naps")
    measured = {
        name: int(ns) for name, ns in map(str.split, boot(guest).read("waits.out").splitlines())
    }
    # Under emulation the sampler misses ticks, which leaves running time without stacks.
    without_stack = sum(
        stack.weight
        for stack in labelled(recorded, "state", "running").stacks
        if stack.labels["unwind"] == "not-captured"
    )
    tolerance = 0.15 * (measured["short_nap"] + measured["long_nap"])
    for function in ("short_nap", "long_nap"):
        assert (
            -tolerance < measured[function] - recorded.weight(function) < tolerance + without_stack
        )


def test_a_rare_long_wait_gets_its_stack(boot, guest):
    recorded = labelled(boot(guest).replayed("waits"), "comm", "naps")
    [asleep] = [s for s in recorded.through("rare_nap") if s.labels["state"] == "sleeping"]
    assert asleep.weight > 0.01e9  # its timer runs on while the emulator stalls
    assert asleep.labels["unwind"] == "complete"
    if asleep.kernel or guest not in WITHOUT_KERNEL_STACKS:
        assert asleep.kernel[-3:] == ("do_nanosleep", "schedule", "__schedule")


def test_threads_that_never_wake_have_stacks(boot, guest):
    recorded = labelled(boot(guest).replayed("waits"), "comm", "waits")
    for function in ("never_wake", "await_input"):
        [stack] = recorded.through(function)
        assert (stack.labels["unwind"], stack.labels["state"]) == ("complete", "sleeping")
        assert stack.weight == recorded.message.duration_nanos
        assert stack.kernel or guest == "arm"


def test_no_thread_has_more_time_than_has_passed(boot, guest):
    recorded, times = boot(guest).replayed("waits"), Counter()
    for stack in recorded.stacks:
        times[stack.labels["tid"]] += stack.weight
    assert max(times.values()) == pytest.approx(recorded.message.duration_nanos, 0.05)
    assert times[1] == pytest.approx(recorded.message.duration_nanos, 0.05)


def test_waits_for_io_have_their_own_state(boot, guest):
    recorded = boot(guest).replayed("waits")
    assert recorded.stats["knows_io"]
    in_io = [stack for stack in recorded.stacks if "io_schedule" in stack.kernel]
    assert "sleeping" not in {stack.labels["state"] for stack in in_io}
    assert "io" not in {stack.labels["state"] for stack in recorded.through("sleep_ns")}
