"""What a paused recording costs its target. One process is timed in each state, in turns."""

import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import probes
import switches
from costs import EBPFPROF
from workloads import PIPES, compile_c

ROUNDS = 7
DETACHING_S = 0.3


def one_round(measure: Callable[[], float], folder: str, *options: object) -> list[float]:
    """Nanoseconds alone, recorded and paused."""
    times = [measure()]
    command = [EBPFPROF, *map(str, options), "--paused"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=folder) as profiler:
        profiler.stderr.readline()
        for number in (signal.SIGUSR2, signal.SIGUSR1):
            profiler.send_signal(number)
            profiler.stderr.readline()
            time.sleep(DETACHING_S)
            times.append(measure())
        profiler.terminate()
        profiler.communicate()
    return times


def row(title: str, measure: Callable[[], float], folder: str, *options: object) -> str:
    rounds = [one_round(measure, folder, *options) for _ in range(ROUNDS)]
    medians = (statistics.median(times) for times in zip(*rounds, strict=True))
    return f"| {title} | {' | '.join(f'{each:,.0f}' for each in medians)} |"


def call_ns(target: subprocess.Popen, kind: bytes) -> float:
    target.stdin.write(kind)
    return float(target.stdout.readline())


if __name__ == "__main__":
    print("| | alone, ns | recorded | paused |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for source in (probes.SOURCE, switches.SOURCE):
            compile_c(source, Path(scratch, source.stem))
        with subprocess.Popen([f"{scratch}/waits", "ping-pong", str(switches.TRIPS)], **PIPES) as p:
            p.stdout.readline()
            options = ("--mode", "wall", "--pid", p.pid)
            print(row("wall: two switches", lambda: switches.trip_ns(p), scratch, *options))
        with subprocess.Popen([f"{scratch}/probes"], **PIPES) as p:
            options = ("--mode", "heap", "--pid", p.pid)
            print(row("heap: malloc, free", lambda: call_ns(p, probes.MALLOC), scratch, *options))
            options = ("trace", "--func", "traced", "--pid", p.pid)
            print(row("trace: a call", lambda: call_ns(p, probes.CALL), scratch, *options))
