"""Differences of real recordings: runs are compared as measured, and spans of time by rate."""

import os
import re
import signal
import subprocess

import pytest

import ebpfprof

from support.profiler import EBPFPROF, Profiler

pytestmark = pytest.mark.live


@pytest.fixture
def profiler(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


def compared(now, base):
    command = [EBPFPROF, "report", now, "--diff", base, "--fail-above", "25%"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_runs_are_compared_as_measured(profiler, build, tmp_path):
    def run(name, *milliseconds):
        profiler.record("--", build("steps.c"), *milliseconds)
        return profiler.output.rename(tmp_path / name)

    base, slower, faster = run("base", 200, 200), run("slower", 400, 400), run("faster", 200, 0)
    assert compared(slower, base).returncode == 3
    done = compared(faster, base)
    assert done.returncode == 0
    assert "Compared as measured.\n" in done.stdout


def test_spans_are_compared_by_rate(profiler, build, tmp_path):
    pid = profiler.spawn(build("steps.c"), 100_000, 0).pid
    short = profiler.record("--pid", pid, "-d", "0.2").stats["duration_seconds"]
    base = profiler.output.rename(tmp_path / "base")
    long = profiler.record_spinning(pid, ms=400).stats["duration_seconds"]
    shown = compared(profiler.output, base).stdout
    factor = re.search(r"scaled by ([\d.]+), to the same recorded time", shown)[1]
    assert float(factor) == pytest.approx(long / short, rel=0.02)


def test_a_block_of_the_caller_s_own_code_is_a_run(tmp_path):
    for name, turns in (("base", 2_000_000), ("slower", 10_000_000)):
        with ebpfprof.record(frequency=999) as recording:
            sum(range(turns))
        recording.profile.save(tmp_path / f"{name}.pb.gz")
    done = compared(tmp_path / "slower.pb.gz", tmp_path / "base.pb.gz")
    assert (done.returncode, "Compared as measured.\n" in done.stdout) == (3, True)


def test_ctrl_c_makes_a_span_though_the_command_dies_of_it_at_once(profiler, build):
    for _ in range(8):
        process = profiler.start_recording("--", build("chain.c"), 60_000)
        assert process.stdout.readline() == b"ready\n"
        os.killpg(process.pid, signal.SIGINT)
        assert profiler.finish(process, -signal.SIGINT).stats["stopped_by"] == "requested"
