"""Two ebpfprofs and one perf record watch the same process at the same time."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from costs import Cost, measure, measure_together
from names import named_shares
from workloads import WORKLOADS

from ebpfprof.linux.procfs import descendants
from rows import HERTZ, Plan
from rows.table import Figure, share, verdict
from rows.tools import Ours, Perf

MAX_MB = 80
MIN_COMPLETE = 0.995
_SETTLING_S = 0.5
_ATTACHING_S = 0.5
_REHEARSAL_S = 2
_INLINING_PART = 10


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    for name in plan.programs:
        (folder / name).mkdir()
        yield from _compare(name, plan, folder / name)
        shutil.rmtree(folder / name)  # perf's file takes half a gigabyte


def _compare(name: str, plan: Plan, folder: Path) -> Iterator[Figure]:
    plain, usual, perf = Ours(folder, "--no-inline"), Ours(folder), Perf(folder)
    with WORKLOADS[name](folder) as pid:
        time.sleep(_SETTLING_S)
        for seconds in [_REHEARSAL_S] * plan.has_warm_caches + [plan.seconds]:
            _hold_without_children(pid)
            names, lines, record = measure_together(
                plain.attach([pid], HERTZ, "-d", seconds),
                usual.attach([pid], HERTZ, "-d", seconds),
                perf.attach([pid], HERTZ, seconds),
            )
    script, samply = measure(*perf.script("--no-inline")), measure(*perf.samply())
    # It can take hours. Once it has taken long enough to settle the matter, a bound will do.
    limit_s = max(plan.seconds / 3, 1.25 * _INLINING_PART * lines.cpu_s)
    inlining = measure(*perf.script("--inline"), limit_s=limit_s)

    def against(row: str, ours: Cost, reading: Cost, part: int) -> Figure:
        basis = f"{ours.cpu_s:.2f} s against {record.cpu_s:.2f} + {reading.cpu_s:.2f}"
        basis += ", when it was stopped" * reading.was_cut
        theirs = record.cpu_s + reading.cpu_s
        return share(row, name, ours.cpu_s, theirs, part, basis, reading.was_cut)

    yield against("CPU over perf record + script --no-inline", names, script, 4)
    yield against("CPU over perf record + samply import", names, samply, 2)
    yield Figure(
        "peak memory",
        name,
        f"{names.peak_mb:.0f} MB",
        f"at most {MAX_MB}",
        verdict(names.peak_mb <= MAX_MB),
        f"{lines.peak_mb:.0f} with inlined frames; perf {max(record.peak_mb, script.peak_mb):.0f},"
        f" samply {samply.peak_mb:.0f}",
    )
    yield against("CPU over perf's, both with inlined frames", lines, inlining, _INLINING_PART)
    yield _completeness(name, plain, perf.samples(record))


def _hold_without_children(pid: int) -> None:
    """perf misses the children that exist, and spins once one that it was told of has exited."""
    if descendants([pid]):
        os.kill(pid, signal.SIGSTOP)
        while any(_is_running(child) for child in descendants([pid])):
            time.sleep(0.05)
        threading.Timer(_ATTACHING_S, os.kill, (pid, signal.SIGCONT)).start()


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _completeness(name: str, ours: Ours, perfs_samples: int) -> Figure:
    """Speed must not have been bought with stacks."""
    stats = ours.stats()
    basis = f"{stats['samples']:,} samples, {stats['lost']:,} lost; perf took {perfs_samples:,}"
    for runtime, named in named_shares(ours.profile).items():
        basis += f"; {named:.2%} of {runtime} frames named"
    return Figure(
        "complete stacks",
        name,
        f"{stats['complete_share']:.2%}",
        f"at least {MIN_COMPLETE:.1%}",
        verdict(stats["complete_share"] >= MIN_COMPLETE and not stats["lost"]),
        basis,
    )
