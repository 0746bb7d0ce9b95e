"""Ten times the samples, threads, processes and mappings. Each of the last three brings samples."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from costs import Cost, Metered, measure
from workloads import await_lines, running

from rows import HERTZ, Plan
from rows.table import Figure, verdict
from rows.tools import Ours, build
from rows.twenty import twenty

MAX_MEMORY_GROWTH = 1.1
_MOMENT_S = 0.01
_CROWDS = {"threads": 500, "processes": 500, "mappings": 5000}  # the smaller of each pair


class _Run(NamedTuple):
    cost: Cost
    samples: int
    lost: int
    complete_share: float


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    with twenty(folder) as target:
        few, many = (_watch(target.pid, plan.seconds / part, folder) for part in (20, 2))
        fixed_s = min(_watch(target.pid, _MOMENT_S, folder).cost.cpu_s for _ in range(3))
    yield _time("samples", few, many, fixed_s)
    crowd = build("crowd", folder)
    for kind, count in _CROWDS.items():
        runs = (_among(crowd, kind, each, folder) for each in (count, 10 * count))
        yield _time(f"{count:,} {kind}", *runs, fixed_s)

    growth = many.cost.peak_mb / few.cost.peak_mb
    yield Figure(
        "memory for ten times the samples",
        "the same stacks",
        f"{growth:.2f} times",
        f"at most {MAX_MEMORY_GROWTH}",
        verdict(growth <= MAX_MEMORY_GROWTH),
        f"{few.cost.peak_mb:.1f} and {many.cost.peak_mb:.1f} MB",
    )


def _watch(pid: int, seconds: float, folder: Path) -> _Run:
    ours = Ours(folder)
    return _run(ours, measure(*ours.attach([pid], 10 * HERTZ, "-d", seconds)))


def _among(crowd: Path, kind: str, count: int, folder: Path) -> _Run:
    ours = Ours(folder)
    with running(crowd, kind, str(count), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        await_lines(target, 1)
        profiler = Metered(*ours.attach([target.pid], HERTZ, "-v"))
        profiler.await_line()  # which says that it is ready
        target.stdin.close()
        cost = profiler.cost()
        if target.wait():
            raise RuntimeError(f"this machine does not allow {count:,} {kind}")
    return _run(ours, cost)


def _run(ours: Ours, cost: Cost) -> _Run:
    stats = ours.stats()
    return _Run(cost, stats["samples"], stats["lost"], stats["complete_share"])


def _time(on: str, few: _Run, many: _Run, fixed_s: float) -> Figure:
    growth = many.cost.cpu_s / few.cost.cpu_s
    basis = (
        f"{few.cost.cpu_s:.2f} and {many.cost.cpu_s:.2f} s with {fixed_s:.2f} to start, "
        f"{few.cost.peak_mb:.0f} and {many.cost.peak_mb:.0f} MB, "
        f"{few.samples:,} and {many.samples:,} samples, {few.lost + many.lost:,} lost, "
        f"{min(few.complete_share, many.complete_share):.1%} complete"
    )
    row = "CPU for ten times as many"
    result = verdict(growth <= 10 and not many.lost)
    return Figure(row, on, f"{growth:.1f} times", "at most 10", result, basis)
