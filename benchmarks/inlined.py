"""What inlined frames cost ebpfprof and perf, on programs that have debug info.

CPU is counted as in versus_perf.py, with the addr2line processes that perf starts.
"""

import ctypes
import json
import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from versus_perf import EBPFPROF, WARM_UP_S, measure, print_table, record_with_perf
from workloads import WORKLOADS as STOCK
from workloads import python3, running

PROGRAMS = Path(__file__).parents[1] / "tests" / "programs"
FOR_EVER = str(10**9)
PR_SET_CHILD_SUBREAPER = 36

Workload = Callable[[Path], AbstractContextManager[int]]


def built_by(*compiler: str | Path) -> Workload:
    @contextmanager
    def workload(folder: Path) -> Iterator[int]:
        program = folder / "program"
        if not program.exists():
            subprocess.run([*compiler, "-g", "-o", program], check=True)
        with running(program, FOR_EVER) as process:
            yield process.pid

    return workload


WORKLOADS: dict[str, Workload] = {
    "python3": python3,  # with python3-dbg installed
    "c++": built_by("g++", "-O2", "-std=c++17", PROGRAMS / "library.cc"),
    "rust": built_by("rustc", "-O", PROGRAMS / "library.rs"),
    "xz": STOCK["xz"],  # these two have debug info only in libc
    "redis": STOCK["redis"],
}


def cpu_with_orphans(*command: str | Path) -> float:
    """perf does not wait for its addr2line processes, so their time would go uncounted."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measure(*command)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(name: str, seconds: str, hertz: str, folder: Path) -> str:
    stats_path = folder / "stats.json"
    outputs = ("-o", folder / "profile.pb.gz", "--stats", stats_path)
    costs = []
    for options in (("--no-inline",), ()):
        with WORKLOADS[name](folder) as pid:
            time.sleep(WARM_UP_S)
            target = ("--pid", str(pid), "-F", hertz, "-d", seconds)
            costs.append(measure(EBPFPROF, *target, *options, *outputs))
    plain, ours = costs

    record, perf_script = record_with_perf(WORKLOADS[name](folder), seconds, hertz, folder)
    script_s = cpu_with_orphans(*perf_script, "--inline")

    samples = json.loads(stats_path.read_text())["samples"]
    return (
        f"| {name} | {samples:,} | {plain.cpu_s:.2f} | {ours.cpu_s:.2f} | {ours.peak_mb:.0f} "
        f"| {record.cpu_s:.2f} + {script_s:.2f} | {(record.cpu_s + script_s) / ours.cpu_s:.1f} |"
    )


if __name__ == "__main__":
    ours = ["samples", "our CPU with --no-inline, s", "our CPU, s", "our MB"]
    print_table(__doc__, [*ours, "perf record + script, s", "perf's over ours"], WORKLOADS, compare)
