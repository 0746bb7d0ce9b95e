"""Go's compiler as a workload, compared with Go's profiler, and as a reader of PGO profiles."""

import subprocess
from collections import Counter
from math import sqrt

import pytest

from support.golang import SOURCES, VERSIONS, environment, go_build, go_command, names_of
from support.profiler import Profiler
from support.profiles import Recorded

pytestmark = [pytest.mark.live, pytest.mark.full]  # the fixture compiles all of Go's runtime

NEWEST = VERSIONS[-1]
GO_PROFILER_DEPTH = 60  # its profiler keeps only a few more frames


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


def test_a_profile_drives_pgo(pgo_build, tmp_path):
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


def own_and_total(recorded, stacks):
    """Each function's samples, without its callees' and with them."""
    own, total = Counter(), Counter()
    for stack in stacks:
        # Go's profiling signal is delayed by its preemption signal, and so arrives here.
        names = [name for name in names_of(recorded, stack) if name != "runtime.asyncPreempt"]
        own.update(dict.fromkeys(names[-1:], stack.samples))
        total.update(dict.fromkeys(names[-GO_PROFILER_DEPTH:], stack.samples))
    return own, total


def test_hottest_functions_agree_with_gos_profiler(pgo_build):
    recorded, by_go = pgo_build[0], Recorded(pgo_build[1])
    [pid] = {s.labels["pid"] for s in recorded.through("runtime/pprof.profileWriter")}
    stacks = [stack for stack in recorded.stacks if stack.labels["pid"] == pid and stack.user]
    our_count, their_count = sum(stack.samples for stack in stacks), by_go.samples()
    assert their_count > 100
    counts = zip(own_and_total(recorded, stacks), own_and_total(by_go, by_go.stacks), strict=True)
    for ours, theirs in counts:
        del ours["runtime.goexit"]  # which Go leaves out
        for name, _ in theirs.most_common(10) + ours.most_common(10):
            share = (ours[name] + theirs[name]) / (our_count + their_count)
            error = sqrt(share * (1 - share) * (1 / our_count + 1 / their_count))
            difference = ours[name] / our_count - theirs[name] / their_count
            assert abs(difference) < 5 * error + 0.02, name
