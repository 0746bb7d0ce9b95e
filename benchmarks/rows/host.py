"""A host with 256 busy cores at 99 Hz, by replay.

All the programs run at once under one raw recording, and `spread` distributes its samples. To keep
up, a profiler must read and unwind a second's samples in a second; symbolizing comes later.
Decoding the file replaces reading the ring. Inflating it is not counted: a recording does not.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from costs import EBPFPROF, measure
from workloads import WORKLOADS

from rows import CORES, Plan
from rows.profilers import Ours
from rows.spread import SpreadOptions, TaskCounts, spread
from rows.table import Figure, verdict

HOST_CORES = 256
HOST_HERTZ = 99
_RECORDED_PER_SECOND = 8000  # about all that a raw recording can compress
# Their frames are symbolized from memory that was read only once, which a copy would not have.
_UNCOPIED = ("python3", "java")
_TIMED_REPLAY = Path(__file__).parents[1] / "timed_replay.py"


def host(plan: Plan, folder: Path) -> Iterator[Figure]:
    """A host with 256 busy cores at 99 Hz, by replay."""
    small, large, rate = folder / "small.raw", folder / "large.raw", HOST_CORES * HOST_HERTZ
    pids, recorded = _record(plan, small)
    seconds = recorded["samples"] / rate
    copies = HOST_CORES // len(pids)
    threads = {pid: copies for name, pid in pids.items() if name.startswith(_UNCOPIED)}
    how = SpreadOptions(copies, threads, recorded["duration_seconds"] / seconds, HOST_HERTZ)
    tasks = spread(small, large, how)
    yield from _replay(large, tasks, Ours(folder))


def _replay(raw: Path, tasks: TaskCounts, ours: Ours) -> Iterator[Figure]:
    times = ours.folder / "times"
    cost = measure(*ours.command("replay", raw, program=(sys.executable, _TIMED_REPLAY, times)))
    stats = ours.stats()
    seconds = stats["duration_seconds"]
    inflating, reading, unwinding = (float(each) / seconds for each in times.read_text().split())
    load, whole_load = reading + unwinding, cost.cpu_s / seconds - inflating

    row = f"CPU a second, {HOST_CORES} cores at {HOST_HERTZ} Hz"
    yield Figure(
        row,
        "keeping up",
        f"{load:.2f} s",
        "under 1",
        verdict(load < 1),
        f"{reading:.2f} to decode, {unwinding:.2f} to unwind and count, "
        f"without {inflating:.2f} to inflate the file; "
        f"{stats['samples']:,} samples in {seconds:.1f} s, {stats['complete_share']:.2%} complete",
    )
    basis = f"{cost.peak_mb:.0f} MB; {tasks.threads:,} threads in {tasks.processes:,} processes"
    yield Figure(row, "start to output", f"{whole_load:.2f} s", "", "", basis)
    for hertz in (19, HOST_HERTZ):
        cores, fewer = (HOST_CORES * HOST_HERTZ / hertz / each for each in (load, whole_load))
        basis = f"by that replay; {fewer:,.0f} with naming and output"
        row = "busy cores that one profiler serves"
        yield Figure(row, f"{hertz} Hz", f"{cores:,.0f}", "", "", basis)


def _record(plan: Plan, raw: Path) -> tuple[dict[str, int], dict]:
    """The programs' pids, and the recording's --stats."""
    stats, pids = raw.with_suffix(".json"), {}
    hertz = _RECORDED_PER_SECOND // min(len(CORES), len(plan.programs))
    with ExitStack() as programs:
        # Programs that warm up are last in the list. They warm up faster before the others start.
        for name in reversed(plan.programs):
            pids[name] = programs.enter_context(WORKLOADS[name](raw.parent))
        target = ("--pid", ",".join(map(str, pids.values())), "-F", hertz, "-d", plan.seconds)
        # Among so many busy threads, it would not get the CPU that it needs.
        measure("nice", "-n-10", EBPFPROF, *target, "--raw", raw, "--stats", stats)
    return pids, json.loads(stats.read_text())
