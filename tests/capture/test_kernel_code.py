"""Kernel frames in BPF programs, and in unnamed code next to them or at their old addresses."""

import re
from pathlib import Path

import pytest

from support.agents import RunningAgent
from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.tools import run, skip_without, tool

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

OF_A_PROGRAM = re.compile(r"bpf_prog(_[0-9a-f]{16}.*)?")


def leaves(recordings, function):
    stacks = [stack for recorded in recordings for stack in recorded.through(function)]
    return {name for stack in stacks for name in stack.kernel[-1:]}


def assert_right_names(*recordings):
    filtered = leaves(recordings, "is_filtered")
    assert "[kernel]" in filtered
    assert not any(map(OF_A_PROGRAM.fullmatch, filtered))
    [name] = filter(OF_A_PROGRAM.fullmatch, leaves(recordings, "runs_bpf"))
    assert name.endswith("_multiplies")


def test_filters_and_programs_that_reuse_an_address(profiler, build, tmp_path):
    # The kernel frees code a little later, and then reuses its address.
    program = build("lifetimes.c")
    script = f"for n in 1 2 3; do {program} bpf multiplies; sleep .2; {program} seccomp; done"
    assert_right_names(profiler.record("--raw", "raw", "--", "sh", "-c", script))
    run(EBPFPROF, "replay", tmp_path / "raw", "-o", tmp_path / "again.pb.gz")
    assert_right_names(Recorded(tmp_path / "again.pb.gz"))


def test_an_agent_that_cannot_list_programs(profiler, build, tmp_path):
    """Without CAP_SYS_ADMIN, the ends of programs that were already loaded are unknown."""
    if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 2:
        skip_without("kernel.perf_event_paranoid of 2 or less")
    target = profiler.spawn_ready(build("lifetimes.c"), "bpf-and-seccomp", "multiplies")
    without = (tool("setpriv"), "--bounding-set=-sys_admin", EBPFPROF)
    options = ("--pid", target.pid, "-F", 499, "--interval", "200ms", "--cpu-budget", "200%")
    agent = RunningAgent(profiler, *options, program=without)
    target.communicate(b"!")
    agent.finish()
    assert_right_names(*map(Recorded, tmp_path.glob("store/cpu/*.pb.gz")))


def test_a_bpf_program_that_has_been_unloaded(profiler, build):
    script = f"{build('lifetimes.c')} bpf multiplies; sleep 0.3"
    recorded = profiler.record("--", "sh", "-c", script)
    hottest = max(recorded.through("runs_bpf"), key=lambda stack: stack.samples, default=None)
    in_it = [s for s in recorded.through("runs_bpf") if s.kernel and "bpf_prog" in s.kernel[-1]]
    assert sum(s.samples for s in in_it) > recorded.samples("runs_bpf") / 2, hottest
    assert any(s.kernel[-1].endswith("_multiplies") for s in in_it)


def test_kernel_code_with_no_symbol_takes_no_neighbours_name(profiler, build):
    stacks = profiler.record("--", build("lifetimes.c"), "seccomp").through("is_filtered")
    leaves = {name for stack in stacks for name in stack.kernel[-1:]}
    assert "[kernel]" in leaves
    assert not any(re.match(r"bpf_prog_.*(on_|name_address)", name) for name in leaves)
