"""A host with 256 busy cores at 99 Hz, by replay.

Six programs run at once under one raw recording, and `spread` distributes its samples. The replay
is timed from its start to the written profile. Decoding the file replaces reading the ring.
Inflating it is not counted: a recording does not.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import thread_time

from captures import inflated
from costs import EBPFPROF, measure
from workloads import WORKLOADS

from rows import CORES, Plan
from rows.profilers import Ours
from rows.spread import SpreadOptions, spread
from rows.table import Figure, at_most

HOST_CORES = 256
HOST_HERTZ = 99
MAX_CORES = 1 / 3
# Those that warm up are first, since that is faster before the others start.
_PROGRAMS = ("javac", "go", "g++", "python3", "redis", "xz")
# Their frames are symbolized from memory that was read only once, which a copy would not have.
_UNCOPIED = ("python3", "javac")
_RECORDED_PER_SECOND = 8000  # about all that a raw recording can compress


def host(plan: Plan, folder: Path) -> Iterator[Figure]:
    """A host with 256 busy cores at 99 Hz, by replay."""
    small, large, rate = folder / "small.raw", folder / "large.raw", HOST_CORES * HOST_HERTZ
    pids, recorded = _record(plan.seconds, small)
    seconds = recorded["samples"] / rate
    copies = HOST_CORES // len(pids)
    threads = {pids[name]: copies for name in _UNCOPIED}
    how = SpreadOptions(copies, threads, recorded["duration_seconds"] / seconds, HOST_HERTZ)
    tasks = spread(small, large, how)

    loads, peaks = [], []
    for _ in range(plan.rounds):
        ours = Ours(folder)
        cost = measure(*ours.command("replay", large))
        loads.append((cost.cpu_s - _inflating_s(large)) / seconds)
        peaks.append(cost.peak_mb)
    stats = ours.stats()
    basis = (
        f"{stats['samples']:,} samples in {seconds:.1f} s, {stats['complete_share']:.2%} complete; "
        f"{tasks.threads:,} threads in {tasks.processes:,} processes; {median(peaks):.0f} MB"
    )
    row = f"cores used for {HOST_CORES} busy ones at {HOST_HERTZ} Hz"
    yield at_most(row, "replay", loads, MAX_CORES, "{:.2f}", basis)


def _inflating_s(raw: Path) -> float:
    start = thread_time()
    for _ in inflated(raw):
        pass
    return thread_time() - start


def _record(seconds: float, raw: Path) -> tuple[dict[str, int], dict]:
    """The programs' pids, and the recording's --stats."""
    stats = raw.with_suffix(".json")
    hertz = _RECORDED_PER_SECOND // min(len(CORES), len(_PROGRAMS))
    with ExitStack() as programs:
        pids = {name: programs.enter_context(WORKLOADS[name](raw.parent)) for name in _PROGRAMS}
        target = ("--pid", ",".join(map(str, pids.values())), "-F", hertz, "-d", seconds)
        # Among so many busy threads, it would not get the CPU that it needs.
        measure("nice", "-n-10", EBPFPROF, *target, "--raw", raw, "--stats", stats)
    return pids, json.loads(stats.read_text())
