"""Whether every run of `offcpu` and `wall` gives the totals that the program measures itself.

Sixteen threads wait for one broadcast, so one missed switch costs 6% of the total. Run it while
the machine is busy: it makes no load of its own. It exits with 1 if a run is out by over 1%.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from costs import EBPFPROF
from workloads import TEST_PROGRAMS, compile_c

from ebpfprof.profile.schema import ProfileMessage

SOURCE = TEST_PROGRAMS / "idle_threads.c"
THREADS = 16
TOLERANCE = 0.01


class Run(NamedTuple):
    error: float  # of the total, relative to the program's own measurement
    repaired: int
    load: float


def recorded_ns(path: Path, tids: set[int]) -> int:
    profile = ProfileMessage.FromString(gzip.decompress(path.read_bytes()))
    key = list(profile.string_table).index("tid")
    return sum(
        sample.value[0]
        for sample in profile.sample
        if any(label.key == key and label.num in tids for label in sample.label)
    )


def run_once(program: Path, mode: str, wait_ms: int) -> Run:
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        profile, stats = Path(folder, "profile.pb.gz"), Path(folder, "stats.json")
        options = ("--mode", mode, "-o", profile, "--stats", stats)
        command = (EBPFPROF, *options, "--", program, "broadcast", str(THREADS), str(wait_ms))
        output = subprocess.run(command, capture_output=True, check=True).stdout
        threads = [[*map(int, line.split())] for line in output.splitlines()]
        expected = sum(elapsed - running * (mode == "offcpu") for _, elapsed, running in threads)
        error = recorded_ns(profile, {tid for tid, _, _ in threads}) / expected - 1
        run = Run(error, json.loads(stats.read_text())["switches_repaired"], os.getloadavg()[0])
    print(f"{mode} {run.error:+.4%}, {run.repaired} repaired, load {run.load:.1f}", file=sys.stderr)
    return run


def row(mode: str, runs: list[Run]) -> str:
    errors = [run.error for run in runs]
    return (
        f"| {mode} | {len(runs)} | {sum(abs(error) <= TOLERANCE for error in errors)} "
        f"| {statistics.median(errors):+.3%} | {max(errors, key=abs):+.3%} "
        f"| {sum(run.repaired > 0 for run in runs)} "
        f"| {statistics.median(run.load for run in runs):.1f} |"
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="of each mode")
    parser.add_argument("--wait-ms", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    arguments = parser.parse_args()
    modes = ["offcpu", "wall"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        program = compile_c(SOURCE, Path(scratch, "idle_threads"))
        turns = modes * arguments.runs
        runs = list(pool.map(lambda mode: run_once(program, mode, arguments.wait_ms), turns))
    print("| mode | runs | within 1% | median error | worst | runs with a repair | load average |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for n, mode in enumerate(modes):
        print(row(mode, runs[n :: len(modes)]))
    return all(abs(run.error) <= TOLERANCE for run in runs)


if __name__ == "__main__":
    sys.exit(not main())
