"""A host with 256 busy cores at 99 Hz, by replay.

All the programs run at once under one raw recording, whose samples `spread` then deals out. The
cost is the whole replay's, with lines and inlined frames: start-up, reading, naming and output.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from costs import EBPFPROF, measure
from workloads import WORKLOADS

from rows import CORES, Plan
from rows.spread import Spread, spread
from rows.table import Figure, verdict
from rows.tools import Ours

HOST_CORES = 256
HOST_HERTZ = 99
_RECORDED_PER_SECOND = 8000  # which a raw recording compresses with ease
# Their frames are named from memory that was read just once, so a copy would find none.
_UNCOPIED = ("python3", "java")


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    small, large, rate = folder / "small.raw", folder / "large.raw", HOST_CORES * HOST_HERTZ
    pids, recorded = _record(plan, small)
    seconds = recorded["samples"] / rate
    copies = HOST_CORES // len(pids)
    threads = {pid: copies for name, pid in pids.items() if name.startswith(_UNCOPIED)}
    how = Spread(copies, threads, recorded["duration_seconds"] / seconds, HOST_HERTZ)
    census = spread(small, large, how)

    ours = Ours(folder)
    cost = measure(*ours.command("replay", large))
    stats, load = ours.stats(), cost.cpu_s / seconds
    yield Figure(
        "CPU for each second, by replay",
        f"{HOST_CORES} cores, {HOST_HERTZ} Hz",
        f"{load:.2f} s",
        "under 1",
        verdict(load < 1),
        f"{stats['samples']:,} samples in {seconds:.1f} s, {stats['complete_share']:.2%} complete, "
        f"of {census.threads:,} threads in {census.processes:,} processes; {cost.peak_mb:.0f} MB",
    )
    sample_s = cost.cpu_s / stats["samples"]
    for hertz in (19, HOST_HERTZ):
        cores, basis = (
            f"{1 / sample_s / hertz:,.0f}",
            f"that replay's {1e6 * sample_s:.1f} µs a sample",
        )
        yield Figure("busy cores that one profiler serves", f"{hertz} Hz", cores, "", "", basis)


def _record(plan: Plan, raw: Path) -> tuple[dict[str, int], dict]:
    """The programs' pids, and the recording's --stats."""
    stats, pids = raw.with_suffix(".json"), {}
    hertz = _RECORDED_PER_SECOND // min(len(CORES), len(plan.programs))
    with ExitStack() as programs:
        # Those that warm up come last in the list, and do so sooner before the others start.
        for name in reversed(plan.programs):
            pids[name] = programs.enter_context(WORKLOADS[name](raw.parent))
        target = ("--pid", ",".join(map(str, pids.values())), "-F", hertz, "-d", plan.seconds)
        # Among so many busy threads, it would not get the CPU that it needs.
        measure("nice", "-n-10", EBPFPROF, *target, "--raw", raw, "--stats", stats)
    return pids, json.loads(stats.read_text())
