"""The time that sampling takes from the target, which measures that in its own clock.

The profilers stay attached, on the other cores, and take short turns in random order. The kernel's
statistics of BPF run time have a switch for the whole machine, so they are left alone. Instead, one
ebpfprof watches an idle process: its timer interrupts the target too, and its BPF program returns
at once. The difference to the one that watches the target is the time that BPF takes for a sample.
"""

import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from costs import Command
from workloads import TWENTY_FRAMES, running, twenty

from rows import CORES, HERTZ, Plan
from rows.profilers import Ours, Perf
from rows.table import Figure, verdict_within

MAX_SHARE = 0.005
_TURN_S = 0.1

_Switch = Callable[[bool], None]


def slowdown(plan: Plan, folder: Path) -> Iterator[Figure]:
    """The time that sampling takes from the target."""
    with ExitStack() as cleanup:
        enter = cleanup.enter_context
        target, idle = enter(twenty(folder)), enter(running("sleep", "infinity"))
        os.sched_setaffinity(target.pid, CORES[-1:])
        os.sched_setaffinity(0, CORES[:-1] or CORES)
        cleanup.callback(os.sched_setaffinity, 0, CORES)
        switches: dict[str, _Switch] = {
            "alone": lambda is_on: None,
            "ours": enter(_ours(target.pid, folder)),
            "timer": enter(_ours(idle.pid, folder)),
            "perf": enter(_perf(target.pid, folder)),
        }
        count = max(round(plan.seconds / 2 / _TURN_S / len(switches)), 2)
        rounds = [_round(target, switches) for _ in range(count)]

    def excess(of: str, over: str) -> tuple[float, float]:
        return _median([shares[of] - shares[over] for shares in rounds])

    def percent(of: str, over: str) -> str:
        return "{:.3%} ± {:.3%}".format(*excess(of, over))

    def each(of: str, over: str) -> str:
        return f"{1e6 * excess(of, over)[0] / HERTZ:.1f} µs"

    row, on = "the target's slowdown", f"{TWENTY_FRAMES} frames"
    yield Figure(
        row,
        on,
        percent("ours", "alone"),
        f"under {MAX_SHARE:.1%}",
        verdict_within(*excess("ours", "alone"), MAX_SHARE),
        f"{each('ours', 'alone')} a sample: {each('timer', 'alone')} for the timer's interrupt, "
        f"{each('ours', 'timer')} in BPF; {count} rounds",
    )
    yield Figure(
        row,
        "less perf's",
        percent("ours", "perf"),
        "at most 0",
        verdict_within(*excess("ours", "perf"), 0),
        f"under perf {percent('perf', 'alone')}",
    )


def _median(values: list[float]) -> tuple[float, float]:
    """Also returns its 95% error margin. Bursts of other interrupts would distort a mean."""
    ordered, median = sorted(values), statistics.median(values)
    rank = max(int(len(values) / 2 - len(values) ** 0.5), 0)
    return median, max(median - ordered[rank], ordered[-1 - rank] - median)


def _round(target: subprocess.Popen[bytes], switches: dict[str, _Switch]) -> dict[str, float]:
    shares = {}
    for name in random.sample(list(switches), len(switches)):
        switches[name](True)
        shares[name] = _share_lost(target, _TURN_S)
        switches[name](False)
    return shares


def _share_lost(target: subprocess.Popen[bytes], seconds: float) -> float:
    """The share of the coming seconds that twenty.c loses to interrupts."""

    def since_last_query() -> float:
        target.stdin.write(b"?")
        target.stdin.flush()
        return float(target.stdout.readline())

    since_last_query()
    time.sleep(seconds)
    return since_last_query()


@contextmanager
def _ours(pid: int, folder: Path) -> Iterator[_Switch]:
    with _started(Ours(folder).attach([pid], HERTZ, "--paused")) as profiler:
        _expect(profiler, "Paused")

        def switch(is_on: bool) -> None:
            profiler.send_signal(signal.SIGUSR2 if is_on else signal.SIGUSR1)
            _expect(profiler, "Resumed" if is_on else "Paused")

        yield switch


@contextmanager
def _perf(pid: int, folder: Path) -> Iterator[_Switch]:
    with _started(Perf(folder).record(HERTZ, "-p", pid, "--delay=-1", "--control=fd:0")) as perf:
        _expect(perf, "Events disabled")

        def switch(is_on: bool) -> None:
            perf.stdin.write(b"enable\n" if is_on else b"disable\n")
            _expect(perf, "Events enabled" if is_on else "Events disabled")

        yield switch


@contextmanager
def _started(command: Command) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(map(str, command), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def _expect(process: subprocess.Popen[bytes], start: str) -> None:
    output = ""
    while line := process.stderr.readline().decode():
        if line.startswith(start):
            return
        output += line
    raise RuntimeError(f'a profiler has ended without printing "{start}":\n{output}')
