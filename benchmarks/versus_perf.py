"""Attaches ebpfprof and then perf to each workload, and compares what they cost.

CPU is the user and system time of the profiler's own processes, from start to written
output. Time in sampling interrupts is charged to the target on both sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from workloads import WORKLOADS

EBPFPROF = Path(sys.executable).with_name("ebpfprof")
WARM_UP_S = 0.5


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


def measure(*command: str | Path) -> Cost:
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            errors.seek(0)
            sys.exit(f"{command[0]} failed: {errors.read().decode()}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def record_with_perf(
    workload: AbstractContextManager[int], seconds: str, hertz: str, folder: Path
) -> tuple[Cost, tuple[str | Path, ...]]:
    """What recording cost, and the `perf script` command that reads the result."""
    perf, data = ("perf", "--buildid-dir", folder / "build-ids"), folder / "perf.data"
    with workload as pid:
        time.sleep(WARM_UP_S)
        sampling = ("-e", "cpu-clock", "-F", hertz, "--call-graph", "dwarf", "-p", str(pid))
        cost = measure(*perf, "record", *sampling, "-o", data, "--", "sleep", seconds)
    return cost, (*perf, "script", "-i", data)


def compare(name: str, seconds: str, hertz: str, folder: Path) -> str:
    stats_path = folder / "stats.json"
    with WORKLOADS[name](folder) as pid:
        time.sleep(WARM_UP_S)
        outputs = ("-o", folder / "profile.pb.gz", "--stats", stats_path)
        ours = measure(
            EBPFPROF, "--pid", str(pid), "-F", hertz, "-d", seconds, "--no-inline", *outputs
        )

    record, perf_script = record_with_perf(WORKLOADS[name](folder), seconds, hertz, folder)
    script = measure(*perf_script, "--no-inline")

    stats = json.loads(stats_path.read_text())
    return (
        f"| {name} | {stats['samples']:,} | {stats['lost']} | {stats['complete_share']:.2%} "
        f"| {ours.cpu_s:.2f} | {record.cpu_s:.2f} + {script.cpu_s:.2f} "
        f"| {ours.cpu_s / (record.cpu_s + script.cpu_s):.2f} "
        f"| {ours.peak_mb:.0f} | {max(record.peak_mb, script.peak_mb):.0f} |"
    )


def print_table(
    description: str,
    columns: list[str],
    names: Iterable[str],
    row: Callable[[str, str, str, Path], str],
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", action="append", choices=list(names))
    parser.add_argument("--seconds", default="60")
    parser.add_argument("--hertz", default="999")
    arguments = parser.parse_args()
    os.environ.pop("DEBUGINFOD_URLS", None)  # both sides would go to the network
    print(f"| program | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns))
    for name in arguments.only or names:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, arguments.seconds, arguments.hertz, Path(folder)), flush=True)


if __name__ == "__main__":
    ours = ["samples", "lost", "complete", "our CPU, s"]
    both = ["perf record + script, s", "ratio", "our MB", "perf's MB"]
    print_table(__doc__, [*ours, *both], WORKLOADS, compare)
