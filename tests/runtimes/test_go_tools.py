"""Go's compiler: as a workload, with its own profiler as the judge, and as a reader of profiles."""

import subprocess
from collections import Counter
from math import sqrt

import pytest

from support.golang import SOURCES, VERSIONS, environment, go_build, go_command
from support.profiler import Profiler
from support.profiles import Recorded

NEWEST = VERSIONS[-1]


@pytest.fixture(scope="module")
def pgo_build(tmp_path_factory):
    """A profile makes Go compile its runtime anew, so that build is the workload too."""
    folder = tmp_path_factory.mktemp("pgo")
    program = go_build(NEWEST, folder / "program", "-ldflags=-s -w", package="pgo")
    with Profiler(folder, "libbpf") as profiler:
        profile = profiler.record("--", program).path.rename(folder / "default.pgo")
        flags = (f"-pgo={profile}", "-gcflags=-m", f"-gcflags=runtime=-cpuprofile={folder}/gos")
        command = (go_command(NEWEST), "build", "-C", SOURCES / "pgo", "-a", *flags, "-o", program)
        return profiler.record("-F", 499, "--", *command, env=environment(NEWEST)), folder / "gos"


def test_profile_leads_to_decisions(pgo_build, tmp_path):
    command = (go_command(NEWEST), "build", "-gcflags=-m", "-o", tmp_path / "program")
    options = {"cwd": SOURCES / "pgo", "env": environment(NEWEST), "capture_output": True}
    without = subprocess.run(command, check=True, text=True, **options).stderr
    for decision in (
        "PGO devirtualizing interface call each.area to (*square).area",
        "inlining call to mix",
    ):
        assert decision in pgo_build[0].stderr
        assert decision not in without


def test_compilers_stacks_are_complete_and_named(pgo_build):
    stacks = [s for s in pgo_build[0].stacks if s.labels["comm"] == "compile" and s.user]
    total = sum(stack.samples for stack in stacks)
    assert total > 500
    assert sum(s.samples for s in stacks if s.labels["unwind"] == "complete") > 0.98 * total
    frames = Counter()
    for stack in stacks:
        for name in stack.user:
            frames["+0x" not in name] += stack.samples
    assert frames[True] > 0.98 * frames.total()


def self_samples(recorded, stacks):
    counts = Counter()
    for stack in stacks:
        names = [frame.name for frame in recorded.source(stack)]
        # Go's signal waits for its signal to preempt, and then blames the handler's work.
        counts[names[-2] if names[-1] == "runtime.asyncPreempt" and names[1:] else names[-1]] += (
            stack.samples
        )
    return counts


def test_hottest_functions_agree_with_gos_profiler(pgo_build):
    recorded, gos = pgo_build[0], Recorded(pgo_build[1])
    [pid] = {s.labels["pid"] for s in recorded.through("runtime/pprof.profileWriter")}
    ours = self_samples(recorded, [s for s in recorded.stacks if s.labels["pid"] == pid and s.user])
    theirs = self_samples(gos, gos.stacks)
    assert theirs.total() > 100
    for name, _ in theirs.most_common(10) + ours.most_common(10):
        share = (ours[name] + theirs[name]) / (ours.total() + theirs.total())
        error = sqrt(share * (1 / ours.total() + 1 / theirs.total()))
        assert abs(ours[name] / ours.total() - theirs[name] / theirs.total()) < 5 * error + 0.02, (
            name
        )
    known = sum(count for name, count in theirs.items() if name in ours)
    assert known > 0.5 * theirs.total(), "the names are spelled alike"
