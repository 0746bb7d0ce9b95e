"""Samples and records that are lost while the profiler is stopped are accounted for."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.agents import RunningAgent
from support.profiler import EBPFPROF, cpu_ns, process_state, wait_until
from support.profiles import MAIN, Recorded
from support.tools import run

pytestmark = pytest.mark.live

one_loader = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)

LOST = "[incomplete: lost]"
MAPPINGS_LOST = "[incomplete: mappings-lost]"


@contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    yield
    process.send_signal(signal.SIGCONT)


def deep_spinner(profiler, build, frame_bytes=500):
    """It spins for a second, and its stacks fill the ring in a small part of that."""
    return profiler.spawn(
        "sh", "-c", f"read go; exec {build('frames.c')} recursion 1000 {frame_bytes}"
    )


def run_to_the_end(target):
    """Returns its CPU time."""
    before = cpu_ns(target.pid)
    target.stdin.write(b"\n")
    target.stdin.flush()
    wait_until(lambda: process_state(target.pid) == "Z")
    return cpu_ns(target.pid) - before


def output_of(*arguments):
    done = subprocess.run([EBPFPROF, *arguments], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def replayed(folder):
    run(EBPFPROF, "replay", folder / "a.raw", "-o", folder / "replayed.pb.gz")
    return Recorded(folder / "replayed.pb.gz")


def test_lost_samples_keep_their_weight_and_their_process(profiler, build, tmp_path):
    targets = [deep_spinner(profiler, build) for _ in range(2)]
    pids = ",".join(str(target.pid) for target in targets)
    process = profiler.start_recording("--pid", pids, "--raw", tmp_path / "a.raw")
    with stopped(process):
        spent = {target.pid: run_to_the_end(target) for target in targets}
    recorded = profiler.finish(process)
    for pid, truth in spent.items():
        weight = sum(stack.weight for stack in recorded.stacks if stack.labels["pid"] == pid)
        assert weight == pytest.approx(truth, rel=0.1)
    assert recorded.lost() == recorded.stats["lost"] > 500
    heaviest = max(recorded.through(LOST), key=lambda stack: stack.weight)
    assert heaviest.labels["executable"] == str(build("frames.c"))
    assert replayed(tmp_path).message == recorded.message
    folded = run(EBPFPROF, "report", recorded.path, "-q", "-o", "-", "--format", "folded")
    assert f"{LOST} {recorded.lost()}\n" in folded
    assert f"{recorded.lost():,} samples were lost" in output_of("report", recorded.path)


@one_loader
def test_a_larger_ring_loses_nothing(profiler, build):
    target = deep_spinner(profiler, build, 30)
    process = profiler.start_recording("--pid", target.pid, "--ring-size", "128M")
    with stopped(process):
        run_to_the_end(target)
    recorded = profiler.finish(process)
    assert recorded.stats["lost"] == 0
    assert recorded.stats["stack_bytes"] > 16 << 20


@one_loader
def test_lost_running_time_is_not_spread_over_other_stacks(profiler, build):
    target = deep_spinner(profiler, build)
    process = profiler.start_recording("--pid", target.pid, "--mode", "wall")
    with stopped(process):
        spent = run_to_the_end(target)
    recorded = profiler.finish(process)
    assert 0.3 * spent < recorded.weight(LOST) < 1.1 * spent


@one_loader
def test_the_agent_stores_what_it_has_lost(profiler, build, tmp_path):
    target = deep_spinner(profiler, build)
    agent = RunningAgent(profiler, "--pid", target.pid, "-F", 999, "--interval", "1h")
    with stopped(agent.process):
        spent = run_to_the_end(target)
    agent.finish()
    run(EBPFPROF, "query", "--store", tmp_path / "store", "-o", tmp_path / "stored.pb.gz")
    stored = Recorded(tmp_path / "stored.pb.gz")
    assert sum(stack.weight for stack in stored.stacks) == pytest.approx(spent, rel=0.1)
    assert stored.lost() > 100
    assert "samples were lost" in agent.log()
    assert f"ebpfprof: lost_samples={stored.lost()}" in stored.strings
    assert f"{stored.lost():,} samples were lost" in output_of(
        "query", "--store", tmp_path / "store"
    )


def library_swapper(profiler, build):
    """One iteration of its loop overflows the sideband ring of its CPU."""
    libraries = [build("swaps.c", "-shared", "-fPIC", f"-DNAME={n}") for n in ("first", "second")]
    on_one_cpu = ("taskset", "-c", max(os.sched_getaffinity(0)))
    return profiler.spawn_ready(*on_one_cpu, build("swaps.c"), 4000, *libraries)


def run_one_iteration(target):
    os.write(target.stdin.fileno(), b"!")
    assert target.stdout.readline() == b"ready\n"


@one_loader
@pytest.mark.parametrize("keeps_running", [True, False], ids=["alive", "gone"])
def test_lost_mappings_are_not_guessed(profiler, build, tmp_path, keeps_running):
    target = library_swapper(profiler, build)
    process = profiler.start_recording("--pid", target.pid, "--raw", tmp_path / "a.raw")
    with stopped(process):
        run_one_iteration(target)
        if not keeps_running:
            target.communicate()
    if keeps_running:
        run_one_iteration(target)
        target.communicate()
    recorded = profiler.finish(process)

    for name in ("first", "second"):
        recorded.assert_chain(*MAIN, f"calls_{name}", "run", name, at_least=10)
    recorded.assert_chain(*MAIN, "in_the_program", at_least=10)
    assert recorded.samples(MAPPINGS_LOST) > 10
    assert "bad-pc" not in recorded.stats["reasons"]
    if keeps_running:  # its mappings were recovered
        assert recorded.samples(MAPPINGS_LOST) < recorded.samples("run")
    assert f"ebpfprof: lost_records={recorded.stats['lost_records']}" in recorded.strings
    assert replayed(tmp_path).message == recorded.message


@one_loader
def test_losses_of_more_threads_than_the_map_holds(profiler, build):
    target = profiler.spawn_ready(build("storms.c"), "threads", 4000)
    options = ("-F", 50_000, "--stack-limit", "4K", "--ring-size", "64K")
    process = profiler.start_recording("--pid", target.pid, *options)
    with stopped(process):
        os.write(target.stdin.fileno(), b"!")
        assert target.stdout.readline() == b"done\n"
        target.communicate()
    recorded = profiler.finish(process)
    assert recorded.lost() == recorded.stats["lost"]
    assert "[unknown]" in {stack.labels["comm"] for stack in recorded.through(LOST)}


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
