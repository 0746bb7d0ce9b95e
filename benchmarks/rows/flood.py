"""10,000 Hz, with a busy program on every core. The profiler has to share one with them."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from costs import measure
from workloads import WORKLOADS

from rows import CORES, Plan
from rows.table import Figure, verdict
from rows.tools import Ours

_HERTZ = 10_000
_PROGRAMS = ("python3", "xz")  # each keeps just one core busy


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    ours, names = Ours(folder), islice(cycle(_PROGRAMS), len(CORES))
    with ExitStack() as programs:
        pids = [programs.enter_context(WORKLOADS[name](folder)) for name in names]
        cost = measure(*ours.attach(pids, _HERTZ, "-d", plan.seconds))
    stats = ours.stats()
    yield Figure(
        f"samples lost at {_HERTZ:,} Hz",
        f"{len(CORES)} cores",
        f"{stats['lost']:,}",
        "none",
        verdict(not (stats["lost"] or stats["lost_records"] or stats["throttled"])),
        f"{stats['samples']:,} samples of {' and '.join(_PROGRAMS)} in {plan.seconds:g} s, "
        f"throttled {stats['throttled']} times; {cost.cpu_s:.1f} s of CPU, {cost.peak_mb:.0f} MB",
    )
