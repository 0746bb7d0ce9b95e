"""What each further sample costs: the slope between two rates, in recordings of one length."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from costs import measure, measure_together

import ebpfprof
from rows import HERTZ, Plan
from rows.table import Figure, share
from rows.tools import Ours, Perf
from rows.twenty import FRAMES, twenty

_ROUNDS = 3


class _Point(NamedTuple):
    samples: int
    cpu_s: float


def figures(plan: Plan, folder: Path) -> Iterator[Figure]:
    ours, perf = Ours(folder, "--no-inline"), Perf(folder)
    seconds, rounds = plan.seconds / 10, []

    def points(pid: int, hertz: int) -> tuple[_Point, _Point]:
        our_cost, record = measure_together(
            ours.attach([pid], hertz, "-d", seconds), perf.attach([pid], hertz, seconds)
        )
        script = measure(*perf.script("--no-inline"))
        return (
            _Point(ours.stats()["samples"], our_cost.cpu_s),
            _Point(perf.samples(record), record.cpu_s + script.cpu_s),
        )

    with twenty(folder) as target:
        measure_together(
            ours.attach([target.pid], HERTZ, "-d", 0.2), perf.attach([target.pid], HERTZ, 0.2)
        )  # filling a cache must not count for the lower rate alone
        for _ in range(_ROUNDS):
            few, many = points(target.pid, HERTZ), points(target.pid, 10 * HERTZ)
            rounds.append(list(map(_slope_us, few, many)))
    _check_depth(ours.profile)

    our_slopes, perfs = zip(*rounds, strict=True)
    medians = statistics.median(our_slopes), statistics.median(perfs)
    basis = f"{_summary(our_slopes)} against {_summary(perfs)}"
    yield share("each further sample, over perf's", f"{FRAMES} frames", *medians, 10, basis)


def _slope_us(few: _Point, many: _Point) -> float:
    return 1e6 * (many.cpu_s - few.cpu_s) / (many.samples - few.samples)


def _summary(slopes: tuple[float, ...]) -> str:
    return f"{statistics.median(slopes):.1f} µs ({min(slopes):.1f} to {max(slopes):.1f})"


def _check_depth(profile: Path) -> None:
    stacks = list(ebpfprof.load(profile).stacks())
    right = sum(stack.weight for stack in stacks if len(stack.frames) == FRAMES)
    if right < 0.9 * sum(stack.weight for stack in stacks):
        raise RuntimeError(f"twenty.c has not got {FRAMES} frames: adjust its levels to this libc")
