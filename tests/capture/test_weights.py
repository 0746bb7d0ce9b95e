"""The weights in a profile match what the target did."""

import subprocess
import time

import pytest

from ebpfprof.store.reader import StoreSource

from support.agents import RunningAgent
from support.profiles import MAIN
from support.windows import selection

pytestmark = pytest.mark.live

one_loader = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)

PERIOD_NS = 10**9 // 999
QUARTERS = [f"quarter{n}" for n in range(4)]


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


def assert_even(weights):
    """A sampler with a fixed period would hit only one quarter on each CPU."""
    assert [weight / sum(weights) for weight in weights] == pytest.approx([0.25] * 4, abs=0.15)


@one_loader
@pytest.mark.parametrize("mode", ["cpu", pytest.param("wall", marks=pytest.mark.full)])
def test_a_program_with_the_samplers_period_is_seen_in_all_phases(profiler, build, mode):
    target = profiler.spawn_ready(build("periodic.c"), PERIOD_NS, 1500)
    recorded = profiler.record_after_go(target, "--mode", mode)
    running = [s for s in recorded.stacks if s.labels.get("state", "running") == "running"]
    assert_even([sum(s.weight for s in running if name in s.user) for name in QUARTERS])
    assert sum(s.weight for s in running) == pytest.approx(int(target.stdout.read()), rel=0.05)


@one_loader
def test_the_agent_sees_all_phases_too(profiler, build, tmp_path):
    target = profiler.spawn_ready(build("periodic.c"), PERIOD_NS, 1500)
    agent = RunningAgent(profiler, "--pid", target.pid, "-F", 999, "--interval", "1h")
    cpu_ns = int(target.communicate(b"!")[0])
    agent.finish()
    samples = StoreSource(str(tmp_path / "store")).merged(selection()).samples
    by_stack = [({at.function.name for at in s.stack}, s.values[1]) for s in samples]
    assert_even([sum(weight for names, weight in by_stack if name in names) for name in QUARTERS])
    assert sum(weight for _, weight in by_stack) == pytest.approx(cpu_ns, rel=0.05)
