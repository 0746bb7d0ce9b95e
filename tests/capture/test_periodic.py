"""A program that has the sampler's own period is seen in all its phases."""

import pytest

from ebpfprof.store.reader import StoreSource

from support.agents import RunningAgent
from support.windows import selection

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

PERIOD_NS = 10**9 // 999
QUARTERS = [f"quarter{n}" for n in range(4)]


def assert_even(weights):
    """A sampler that locks on meets one quarter on each CPU."""
    assert [weight / sum(weights) for weight in weights] == pytest.approx([0.25] * 4, abs=0.15)


@pytest.mark.parametrize("mode", ["cpu", "wall"])
def test_in_a_recording(profiler, build, mode):
    target = profiler.spawn_ready(build("periodic.c"), PERIOD_NS, 1500)
    recorded = profiler.record_after_go(target, "--mode", mode)
    running = [s for s in recorded.stacks if s.labels.get("state", "running") == "running"]
    assert_even([sum(s.weight for s in running if name in s.user) for name in QUARTERS])
    assert sum(s.weight for s in running) == pytest.approx(int(target.stdout.read()), rel=0.05)


def test_in_the_agent(profiler, build, tmp_path):
    target = profiler.spawn_ready(build("periodic.c"), PERIOD_NS, 1500)
    agent = RunningAgent(profiler, "--pid", target.pid, "-F", 999, "--interval", "1h")
    cpu_ns = int(target.communicate(b"!")[0])
    agent.finish()
    samples = StoreSource(str(tmp_path / "store")).merged(selection()).samples
    by_stack = [({at.function.name for at in s.stack}, s.values[1]) for s in samples]
    assert_even([sum(weight for names, weight in by_stack if name in names) for name in QUARTERS])
    assert sum(weight for _, weight in by_stack) == pytest.approx(cpu_ns, rel=0.05)
