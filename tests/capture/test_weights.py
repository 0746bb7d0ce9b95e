"""The numbers in a profile are true."""

import signal
import subprocess
import time

import pytest

from support.profiles import MAIN

pytestmark = pytest.mark.live


def test_time_split_three_to_one(profiler, build):
    recorded = profiler.record("--", build("weights.c"), "split")
    assert recorded.weight("three_parts") / recorded.weight("one_part") == pytest.approx(3, 0.07)

    cpu_seconds = float(recorded.stdout)
    assert recorded.samples() == pytest.approx(999 * cpu_seconds, 0.05)
    assert recorded.weight("main") == pytest.approx(1e9 * cpu_seconds, 0.05)
    assert recorded.sample_types() == ["samples/count", "cpu/nanoseconds"]
    assert recorded.message.period == 1_001_001
    assert recorded.message.time_nanos == pytest.approx(time.time_ns(), abs=60e9)
    assert recorded.message.duration_nanos > 0.95e9 * cpu_seconds


def test_rare_page_faults_are_all_counted(profiler, build):
    recorded = profiler.record("--event", "page-faults", "--", build("weights.c"), "faults", 500)
    stacks = recorded.assert_chain(*MAIN, "touch", at_least=500)
    assert 500 <= sum(stack.weight for stack in stacks) <= 502  # its own code may fault too
    assert recorded.sample_types() == ["samples/count", "page_faults/count"]


def test_a_burst_of_page_faults_is_estimated(profiler, build):
    command = (build("weights.c"), "faults", 200_000)
    recorded = profiler.record("--event", "page-faults", "--", *command)
    assert recorded.weight("touch") == pytest.approx(200_000, 0.1)
    assert recorded.samples() < 20_000


def test_context_switches(profiler, build):
    recorded = profiler.record("--event", "context-switches", "--", build("weights.c"), "naps", 100)
    stacks = recorded.assert_chain(*MAIN, "naps", "usleep", "nanosleep", "clock_nanosleep")
    asleep = [stack for stack in stacks if "do_nanosleep" in stack.kernel]
    preemptions = int(recorded.stdout.split()[0])
    # It may also have slept in a page fault.
    assert 98 <= sum(stack.weight for stack in asleep) <= 100 + preemptions


def test_hardware_counter_works_or_is_refused(profiler, build):
    probe = ["perf", "stat", "-e", "instructions", "true"]
    if b"not supported" in subprocess.run(probe, capture_output=True, check=True).stderr:
        message = profiler.refusal("--event", "instructions", "--", build("chain.c"))
        assert "no counter for instructions" in message
        assert "--event cpu-clock" in message
    else:
        recorded = profiler.record("--event", "instructions", "--", build("chain.c"))
        recorded.assert_chain(*MAIN, "outer", "middle", "leaf")
        assert recorded.weight("leaf") > 10_000_000


def test_losses_are_counted_and_shown(profiler, build):
    target = profiler.spawn("sh", "-c", f"read go; exec {build('frames.c')} recursion 1000 400")
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.communicate(b"\n")
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    assert recorded.stats["lost"] > 100
    assert f"{recorded.stats['lost']:,} lost" in recorded.stderr
    recorded.assert_chain(*MAIN, *["recurse"] * 1000, "leaf", at_least=10)
