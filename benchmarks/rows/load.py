"""Rows that measure the profiler under high sample rates, and among many tasks and mappings."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from costs import Cost, Metered, measure
from workloads import WORKLOADS, await_lines, build, running, twenty

from rows import CORES, HERTZ, Plan
from rows.profilers import Ours
from rows.table import Figure, verdict

_FLOOD_HERTZ = 10_000
_FLOOD_PROGRAMS = ("python3", "xz")  # each keeps just one core busy
MAX_MEMORY_GROWTH = 1.1
_SHORTEST_S = 0.01
_COUNTS = {"threads": 500, "processes": 500, "mappings": 5000}  # the smaller of each pair


def flood(plan: Plan, folder: Path) -> Iterator[Figure]:
    """10,000 Hz, with a busy program on every core. The profiler has no core to itself."""
    ours, names = Ours(folder), islice(cycle(_FLOOD_PROGRAMS), len(CORES))
    with ExitStack() as programs:
        pids = [programs.enter_context(WORKLOADS[name](folder)) for name in names]
        cost = measure(*ours.attach(pids, _FLOOD_HERTZ, "-d", plan.seconds))
    stats = ours.stats()
    yield Figure(
        f"samples lost at {_FLOOD_HERTZ:,} Hz",
        f"{len(CORES)} cores",
        f"{stats['lost']:,}",
        "none",
        verdict(not (stats["lost"] or stats["lost_records"] or stats["throttled"])),
        f"{stats['samples']:,} samples of {' and '.join(_FLOOD_PROGRAMS)} in {plan.seconds:g} s, "
        f"throttled {stats['throttled']} times; {cost.cpu_s:.1f} s of CPU, {cost.peak_mb:.0f} MB",
    )


class _Run(NamedTuple):
    cost: Cost
    samples: int
    lost: int
    complete_share: float


def scaling(plan: Plan, folder: Path) -> Iterator[Figure]:
    """Ten times the samples, threads, processes and mappings. The last three add samples too."""
    with twenty(folder) as target:
        few, many = (_record(target.pid, plan.seconds / part, folder) for part in (20, 2))
        fixed_s = min(_record(target.pid, _SHORTEST_S, folder).cost.cpu_s for _ in range(3))
    yield _cpu_growth("samples", few, many, fixed_s)
    crowd = build("crowd", folder)
    for kind, count in _COUNTS.items():
        runs = (_record_crowd(crowd, kind, each, folder) for each in (count, 10 * count))
        yield _cpu_growth(f"{count:,} {kind}", *runs, fixed_s)

    growth = many.cost.peak_mb / few.cost.peak_mb
    yield Figure(
        "memory for ten times the samples",
        "the same stacks",
        f"{growth:.2f} times",
        f"at most {MAX_MEMORY_GROWTH}",
        verdict(growth <= MAX_MEMORY_GROWTH),
        f"{few.cost.peak_mb:.1f} and {many.cost.peak_mb:.1f} MB",
    )


def _record(pid: int, seconds: float, folder: Path) -> _Run:
    ours = Ours(folder)
    return _run(ours, measure(*ours.attach([pid], 10 * HERTZ, "-d", seconds)))


def _record_crowd(crowd: Path, kind: str, count: int, folder: Path) -> _Run:
    ours = Ours(folder)
    with running(crowd, kind, str(count), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        await_lines(target, 1)
        profiler = Metered(*ours.attach([target.pid], HERTZ, "-v"))
        profiler.await_line()  # printed when it is ready
        target.stdin.close()
        cost = profiler.cost()
        if target.wait():
            raise RuntimeError(f"this machine does not allow {count:,} {kind}")
    return _run(ours, cost)


def _run(ours: Ours, cost: Cost) -> _Run:
    stats = ours.stats()
    return _Run(cost, stats["samples"], stats["lost"], stats["complete_share"])


def _cpu_growth(on: str, few: _Run, many: _Run, fixed_s: float) -> Figure:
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
