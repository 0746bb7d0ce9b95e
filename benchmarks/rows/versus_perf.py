"""Compares our CPU time and memory with those of perf and samply, on real programs."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from costs import Cost, measure, measure_together
from workloads import SHELL_LOOPS, SINGLE_THREADED, WORKLOADS

from ebpfprof.linux.procfs import descendants
from rows import HERTZ, Plan
from rows.profilers import Ours, Perf, named_shares
from rows.table import Figure, at_most, or_failure, verdict

NATIVE = ("xz", "redis", "postgres")  # they have little code and no runtime, and stricter targets
MAX_MB = 64
MAX_COST_OF_LINES = 1.15
MIN_COMPLETE = 0.995
_SETTLING_S = 0.5
_ATTACHING_S = 0.5
_CACHE_WARM_UP_S = 2


class _Round(NamedTuple):
    plain: Cost  # with --no-inline
    usual: Cost
    warm: Cost
    record: Cost
    samply: Cost
    script: Cost | None
    stats: dict[str, Any]  # of `usual`
    named: dict[str, float]


def attached(plan: Plan, folder: Path) -> Iterator[Figure]:
    """Three ebpfprofs and one perf record attach to the same processes at the same time."""

    def compare(name: str) -> list[Figure]:
        return list(or_failure("attached", name, _compare(name, plan, folder / name)))

    alone = [name for name in plan.programs if name not in SINGLE_THREADED]
    together = [name for name in plan.programs if name in SINGLE_THREADED]
    while together:
        group, together = together[: plan.jobs], together[plan.jobs :]
        with ThreadPoolExecutor(len(group)) as pool:
            for figures in pool.map(compare, group):
                yield from figures
    for name in alone:
        yield from compare(name)


def _compare(name: str, plan: Plan, folder: Path) -> Iterator[Figure]:
    folder.mkdir()
    warm = Ours(folder)
    with WORKLOADS[name](folder) as pid:
        time.sleep(_SETTLING_S)
        measure(*warm.attach([pid], HERTZ, "-d", _CACHE_WARM_UP_S))
        rounds = [_round(name, pid, plan.seconds, warm) for _ in range(plan.rounds)]

    def against(row: str, ours: str, reader: str, part: int) -> Figure:
        costs = [
            (getattr(each, ours).cpu_s, each.record.cpu_s, getattr(each, reader).cpu_s)
            for each in rounds
        ]
        basis = "{:.2f} s against {:.2f} + {:.2f}".format(*map(median, zip(*costs, strict=True)))
        ratios = [our_s / (record_s + reader_s) for our_s, record_s, reader_s in costs]
        return at_most(f"CPU over perf + {row}", name, ratios, 1 / part, "{:.3f}", basis)

    part = 3 if name in NATIVE else 2
    yield against("samply import: --no-inline", "plain", "samply", part)
    yield against("samply import: defaults", "usual", "samply", part)
    yield against("samply import: defaults, warm cache", "warm", "samply", 3)
    if name in NATIVE:
        yield against("script --no-inline: --no-inline", "plain", "script", 8)
        yield against("script --no-inline: defaults", "usual", "script", 8)
    ratios = [each.usual.cpu_s / each.plain.cpu_s for each in rounds]
    yield at_most("CPU with lines, over ours without", name, ratios, MAX_COST_OF_LINES, "{:.2f}")

    def peak(which: str) -> str:
        return f"{median(getattr(each, which).peak_mb for each in rounds):.0f}"

    basis = f"--no-inline {peak('plain')}, warm cache {peak('warm')}, "
    basis += f"perf record {peak('record')}, samply {peak('samply')}"
    peaks = [each.usual.peak_mb for each in rounds]
    yield at_most("peak memory with defaults", name, peaks, MAX_MB, "{:.0f} MB", basis)
    yield _completeness(name, min(rounds, key=lambda each: each.stats["complete_share"]), rounds)


def _round(name: str, pid: int, seconds: float, warm: Ours) -> _Round:
    folder = warm.folder.parent
    plain, usual, perf = Ours(folder, "--no-inline"), Ours(folder), Perf(folder)
    if name in SHELL_LOOPS:
        _stop_until_children_exit(pid)
    # perf follows only the children that start after it.
    pids = [pid] if name in SHELL_LOOPS else sorted({pid, *descendants([pid])})
    recordings = measure_together(
        *(ours.attach([pid], HERTZ, "-d", seconds) for ours in (plain, usual, warm)),
        perf.attach(pids, HERTZ, seconds),
    )
    if name in NATIVE:
        samply, script = measure_together(perf.samply(), perf.script())
    else:
        samply, script = measure(*perf.samply()), None
    shutil.rmtree(perf.folder)  # its file takes half a gigabyte
    return _Round(*recordings, samply, script, usual.stats(), named_shares(usual.profile))


def _stop_until_children_exit(pid: int) -> None:
    """perf spins if a child that was given with -p exits, so it gets only the shell."""
    os.kill(pid, signal.SIGSTOP)
    while any(_is_running(child) for child in descendants([pid])):
        time.sleep(0.05)
    threading.Timer(_ATTACHING_S, os.kill, (pid, signal.SIGCONT)).start()


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _completeness(name: str, worst: _Round, rounds: list[_Round]) -> Figure:
    """Checks that the speed does not come from incomplete stacks."""
    complete, lost = worst.stats["complete_share"], sum(each.stats["lost"] for each in rounds)
    basis = f"{worst.stats['samples']:,} samples, perf {Perf.samples(worst.record):,}; "
    basis += f"{lost:,} lost in all rounds"
    for runtime, named in worst.named.items():
        basis += f"; {named:.2%} of {runtime} frames named"
    return Figure(
        "complete stacks, in the worst round",
        name,
        f"{complete:.2%}",
        f"at least {MIN_COMPLETE:.1%}",
        verdict(complete >= MIN_COMPLETE and not lost),
        basis,
    )
