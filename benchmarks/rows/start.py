"""The CPU that it takes to start, profile `true`, and write the result."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from costs import measure

from rows import HERTZ, Plan
from rows.table import Figure, share
from rows.tools import Ours, Perf


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    rounds = []
    for number in range(max(round(plan.seconds / 6), 3)):
        if not (number and plan.has_warm_caches):
            ours, perf = Ours(folder, "--no-inline"), Perf(folder)
        commands = (
            ours.command("record", "-F", HERTZ, "--", "true"),
            perf.record(HERTZ, "--", "true"),
            perf.script("--no-inline"),
        )
        rounds.append([measure(*command).cpu_s for command in commands])
    del rounds[0]  # which has filled the page cache
    our_s, record_s, script_s = map(statistics.median, zip(*rounds, strict=True))
    basis = f"{our_s:.3f} s against {record_s:.3f} + {script_s:.3f}; medians of {len(rounds)}"
    yield share("CPU to start and write, over perf's", "true", our_s, record_s + script_s, 1, basis)
