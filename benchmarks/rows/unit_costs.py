"""The two parts of a recording's cost: starting, and each further sample."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from costs import measure, measure_together
from workloads import TWENTY_FRAMES, twenty, twenty_in_java, twenty_in_python

import ebpfprof
from rows import HERTZ, Plan
from rows.profilers import Ours, Perf
from rows.table import Figure, at_most, or_failure

MAX_SAMPLE_US = 2
MAX_START_S = 0.10
# Each program, and the source of its 20 frames. A runtime's native frames come on top of those.
_PROGRAMS = {
    "native": (twenty, ""),
    "Python": (twenty_in_python, "twenty.py"),
    "Java": (twenty_in_java, "Twenty.java"),
}
_ROW = f"a further sample of {TWENTY_FRAMES} frames"


def further(plan: Plan, folder: Path) -> Iterator[Figure]:
    """What a further sample costs: the slope between two rates, recorded at the same time."""
    for name in _PROGRAMS:
        yield from or_failure(_ROW, name, _further(name, plan, folder))


def _further(name: str, plan: Plan, folder: Path) -> Iterator[Figure]:
    start_program, source = _PROGRAMS[name]
    slopes = []
    with start_program(folder) as target:
        for _ in range(plan.rounds):
            few, many, limit = Ours(folder), Ours(folder), ("-d", plan.seconds / 8)
            less, more = measure_together(
                few.attach([target.pid], HERTZ, *limit),
                many.attach([target.pid], 10 * HERTZ, *limit),
            )
            samples = many.stats()["samples"] - few.stats()["samples"]
            slopes.append(1e6 * (more.cpu_s - less.cpu_s) / samples)
    _check_depth(many.profile, source)
    basis = f"{HERTZ} against {10 * HERTZ:,} Hz, {samples:,} samples apart"
    yield at_most(_ROW, name, slopes, MAX_SAMPLE_US, "{:.1f} µs", basis)


def _check_depth(path: Path, source: str) -> None:
    profile, right = ebpfprof.load(path), 0
    for stack in profile.stacks():
        frames = [frame for frame in stack.frames if not frame.is_inlined]
        if sum(frame.file.endswith(source) for frame in frames) == TWENTY_FRAMES:
            right += stack.weight
    if (share := right / profile.total) < 0.8:
        raise RuntimeError(f"only {share:.0%} of the stacks have {TWENTY_FRAMES} frames")


def start(plan: Plan, folder: Path) -> Iterator[Figure]:
    """The CPU that it takes to start, profile `true`, and write the result."""
    warm, perf, rounds = Ours(folder), Perf(folder), []
    for _ in range(1 + 3 * plan.rounds):
        ours = (each.command("record", "-F", HERTZ, "--", "true") for each in (Ours(folder), warm))
        commands = (*ours, perf.record(HERTZ, "--", "true"), perf.script())
        rounds.append([measure(*command) for command in commands])
    # The first round has filled the page cache, and `warm`'s.
    *our_costs, records, scripts = zip(*rounds[1:], strict=True)
    perf_s = sum(median(cost.cpu_s for cost in costs) for costs in (records, scripts))
    for on, costs in zip(("empty cache", "warm cache"), our_costs, strict=True):
        basis = f"{median(cost.wall_s for cost in costs):.3f} s elapsed; "
        basis += f"perf record + script {perf_s:.3f} s of CPU"
        times = [cost.cpu_s for cost in costs]
        yield at_most("CPU to start and profile true", on, times, MAX_START_S, "{:.3f} s", basis)
