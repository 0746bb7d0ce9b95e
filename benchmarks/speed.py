"""Measures ebpfprof against perf and samply, and prints each figure beside its target.

Needs root, and an idle machine for a quarter of an hour. Only processes that it starts are sampled.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rows import CORES, Plan, host, load, slowdown, table, versus_perf
from workloads import WORKLOADS

from ebpfprof.session.statistics import is_compiled

PROGRAMS = ["xz", "redis", "python3", "g++", "go", "javac"]
ROWS = {
    "attached": versus_perf.attached,
    "further": versus_perf.further,
    "slowdown": slowdown.slowdown,
    "start": versus_perf.start,
    "flood": load.flood,
    "scaling": load.scaling,
    "host": host.host,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n"
        + "\n".join(f"  {name:10}{row.__doc__.splitlines()[0]}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--rows", nargs="+", action="extend", choices=ROWS, metavar="ROW", help="default: all")
    add(
        "--only",
        nargs="+",
        action="extend",
        choices=WORKLOADS,
        metavar="PROGRAM",
        help=f"for attached and host, of {', '.join(WORKLOADS)}; default: {' '.join(PROGRAMS)}",
    )
    add("--seconds", type=float, default=60, help="of the long recordings; default: 60")
    add(
        "--warm-caches",
        action="store_true",
        help="let a short recording fill both sides' caches on disk; by default they are empty",
    )
    arguments = parser.parse_args()
    if not arguments.seconds >= 1:
        parser.error("--seconds has to be at least 1")
    return arguments


def conditions(plan: Plan) -> str:
    perf = subprocess.check_output(["perf", "--version"], text=True).strip()
    return (
        f"{len(CORES)} {platform.machine()} cores, Linux {platform.release()}, {perf}, "
        f"Python {platform.python_version()}, {'compiled' if is_compiled() else 'NOT compiled'}; "
        f"{plan.seconds:g} s, {'warm' if plan.has_warm_caches else 'empty'} caches on disk."
    )


def measured(row: str, plan: Plan) -> Iterator[table.Figure]:
    """A failure is shown in the table, and the other rows still run."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield from ROWS[row](plan, Path(folder))
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        yield table.Figure(row, "", "", "", table.FAILED, "see standard error")


def main() -> None:
    arguments = parse()
    if os.geteuid():
        sys.exit("the profilers need root: run this with sudo")
    if missing := [tool for tool in ("perf", "gcc") if not shutil.which(tool)]:
        sys.exit(f"this needs {' and '.join(missing)}: scripts/test installs it")
    os.environ.pop("DEBUGINFOD_URLS", None)  # both sides would go to the network
    programs = list(dict.fromkeys(arguments.only or PROGRAMS))
    plan = Plan(programs, arguments.seconds, arguments.warm_caches)
    print(conditions(plan), end="\n\n", flush=True)
    figures, began = [], time.monotonic()
    with suppress(KeyboardInterrupt):
        for row in arguments.rows or ROWS:
            for figure in measured(row, plan):
                figures.append(figure)
                progress = f"{figure.row}, {figure.on}: {figure.figure} {figure.verdict}"
                print(f"[{time.monotonic() - began:4.0f} s] {progress}", file=sys.stderr)
    print(*table.lines(figures), sep="\n")
    sys.exit(any(figure.verdict == table.FAILED for figure in figures))


if __name__ == "__main__":
    main()
