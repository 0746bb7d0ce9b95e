"""Rows that compare our CPU time and memory with those of perf and samply."""

import os
import shutil
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from costs import Cost, measure, measure_together
from workloads import TWENTY_FRAMES, WORKLOADS, twenty

import ebpfprof
from ebpfprof.linux.procfs import descendants
from rows import HERTZ, Plan
from rows.profilers import Ours, Perf, named_shares
from rows.table import Figure, share, verdict

MAX_MB = 80
MIN_COMPLETE = 0.995
_SETTLING_S = 0.5
_ATTACHING_S = 0.5
_CACHE_WARM_UP_S = 2
_INLINING_PART = 10
_ROUNDS = 3


def attached(plan: Plan, folder: Path) -> Iterator[Figure]:
    """Two ebpfprofs and one perf record attach to the same process at the same time."""
    for name in plan.programs:
        (folder / name).mkdir()
        yield from _compare(name, plan, folder / name)
        shutil.rmtree(folder / name)  # perf's file takes half a gigabyte


def _compare(name: str, plan: Plan, folder: Path) -> Iterator[Figure]:
    plain, usual, perf = Ours(folder, "--no-inline"), Ours(folder), Perf(folder)
    with WORKLOADS[name](folder) as pid:
        time.sleep(_SETTLING_S)
        for seconds in [_CACHE_WARM_UP_S] * plan.has_warm_caches + [plan.seconds]:
            _stop_until_children_exit(pid)
            names, lines, record = measure_together(
                plain.attach([pid], HERTZ, "-d", seconds),
                usual.attach([pid], HERTZ, "-d", seconds),
                perf.attach([pid], HERTZ, seconds),
            )
    script, samply = measure(*perf.script("--no-inline")), measure(*perf.samply())
    # It can take hours. A lower bound is enough, once that shows that the target is met.
    limit_s = max(plan.seconds / 3, 1.25 * _INLINING_PART * lines.cpu_s)
    inlining = measure(*perf.script("--inline"), limit_s=limit_s)

    def against(row: str, ours: Cost, reading: Cost, part: int) -> Figure:
        basis = f"{ours.cpu_s:.2f} s against {record.cpu_s:.2f} + {reading.cpu_s:.2f}"
        basis += ", when it was stopped" * reading.timed_out
        theirs = record.cpu_s + reading.cpu_s
        return share(row, name, ours.cpu_s, theirs, part, basis, reading.timed_out)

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


def _stop_until_children_exit(pid: int) -> None:
    """perf misses the children that exist, and spins if a child given with -p exits."""
    if descendants([pid]):
        os.kill(pid, signal.SIGSTOP)
        while any(_is_running(child) for child in descendants([pid])):
            time.sleep(0.05)
        threading.Timer(_ATTACHING_S, os.kill, (pid, signal.SIGCONT)).start()


def _is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _completeness(name: str, ours: Ours, perf_samples: int) -> Figure:
    """Checks that the speed does not come from incomplete stacks."""
    stats = ours.stats()
    basis = f"{stats['samples']:,} samples, {stats['lost']:,} lost; perf took {perf_samples:,}"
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


class _SamplesAndCpu(NamedTuple):
    samples: int
    cpu_s: float


def further(plan: Plan, folder: Path) -> Iterator[Figure]:
    """What each further sample costs: the slope between two rates, in recordings of one length."""
    ours, perf = Ours(folder, "--no-inline"), Perf(folder)
    seconds, rounds = plan.seconds / 10, []

    def points(pid: int, hertz: int) -> tuple[_SamplesAndCpu, _SamplesAndCpu]:
        our_cost, record = measure_together(
            ours.attach([pid], hertz, "-d", seconds), perf.attach([pid], hertz, seconds)
        )
        script = measure(*perf.script("--no-inline"))
        return (
            _SamplesAndCpu(ours.stats()["samples"], our_cost.cpu_s),
            _SamplesAndCpu(perf.samples(record), record.cpu_s + script.cpu_s),
        )

    with twenty(folder) as target:
        measure_together(
            ours.attach([target.pid], HERTZ, "-d", 0.2), perf.attach([target.pid], HERTZ, 0.2)
        )  # filling a cache must not count for the lower rate alone
        for _ in range(_ROUNDS):
            few, many = points(target.pid, HERTZ), points(target.pid, 10 * HERTZ)
            rounds.append(list(map(_slope_us, few, many)))
    _check_depth(ours.profile)

    our_slopes, perf_slopes = zip(*rounds, strict=True)
    medians = statistics.median(our_slopes), statistics.median(perf_slopes)
    basis = f"{_summary(our_slopes)} against {_summary(perf_slopes)}"
    yield share("each further sample, over perf's", f"{TWENTY_FRAMES} frames", *medians, 10, basis)


def _slope_us(few: _SamplesAndCpu, many: _SamplesAndCpu) -> float:
    return 1e6 * (many.cpu_s - few.cpu_s) / (many.samples - few.samples)


def _summary(slopes: tuple[float, ...]) -> str:
    return f"{statistics.median(slopes):.1f} µs ({min(slopes):.1f} to {max(slopes):.1f})"


def _check_depth(profile: Path) -> None:
    stacks = list(ebpfprof.load(profile).stacks())
    right = sum(stack.weight for stack in stacks if len(stack.frames) == TWENTY_FRAMES)
    if right < 0.9 * sum(stack.weight for stack in stacks):
        raise RuntimeError(
            f"twenty.c does not have {TWENTY_FRAMES} frames: adjust its levels to this libc"
        )


def start(plan: Plan, folder: Path) -> Iterator[Figure]:
    """The CPU that it takes to start, profile `true`, and write the result."""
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
