"""Measures ebpfprof against perf and samply, and prints each figure beside its target.

Needs root, and an idle machine for about an hour. Only processes that it starts are sampled.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from costs import set_up
from rows import CORES, Plan, host, load, slowdown, table, unit_costs, versus_perf
from workloads import RUNTIME_WORKLOADS, TARGET_PROGRAMS, WORKLOADS

from ebpfprof.session.statistics import is_compiled

PROGRAMS = (*TARGET_PROGRAMS, *RUNTIME_WORKLOADS)
ROWS = {
    "start": unit_costs.start,
    "further": unit_costs.further,
    "attached": versus_perf.attached,
    "host": host.host,
    "slowdown": slowdown.slowdown,
    "flood": load.flood,
    "scaling": load.scaling,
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
        help=f"for attached, of {', '.join(WORKLOADS)}; default: {' '.join(PROGRAMS)}",
    )
    add("--seconds", type=float, default=60, help="of the long recordings; default: 60")
    add("--rounds", type=int, default=3, help="of which a figure is the median; default: 3")
    add("--jobs", type=int, default=1, help="attach to so many single-threaded programs at a time")
    add("--output", type=Path, metavar="FILE", help="keep the table so far in this file")
    arguments = parser.parse_args()
    if not (arguments.seconds >= 1 and arguments.rounds >= 1 and arguments.jobs >= 1):
        parser.error("--seconds, --rounds and --jobs have to be at least 1")
    return arguments


def conditions(plan: Plan) -> str:
    perf = subprocess.check_output(["perf", "--version"], text=True).strip()
    return (
        f"{len(CORES)} {platform.machine()} cores, Linux {platform.release()}, {perf}, "
        f"Python {platform.python_version()}, {'compiled' if is_compiled() else 'NOT compiled'}; "
        f"--seconds {plan.seconds:g} --rounds {plan.rounds} --jobs {plan.jobs}."
    )


def main() -> None:
    arguments = parse()
    if os.geteuid():
        sys.exit("the profilers need root: run this with sudo")
    if missing := [tool for tool in ("perf", "gcc") if not shutil.which(tool)]:
        sys.exit(f"this needs {' and '.join(missing)}: scripts/test installs it")
    set_up()
    programs = list(dict.fromkeys(arguments.only or PROGRAMS))
    plan = Plan(programs, arguments.seconds, arguments.rounds, arguments.jobs)
    heading = f"{conditions(plan)}\n"
    print(heading, flush=True)
    figures, began = [], time.monotonic()
    with suppress(KeyboardInterrupt):
        for row in arguments.rows or ROWS:
            with tempfile.TemporaryDirectory() as folder:
                for figure in table.or_failure(row, "", ROWS[row](plan, Path(folder))):
                    figures.append(figure)
                    progress = " | ".join(filter(None, figure))
                    print(f"[{time.monotonic() - began:4.0f} s] {progress}", file=sys.stderr)
                    if arguments.output:
                        arguments.output.write_text("\n".join([heading, *table.lines(figures), ""]))
    print(*table.lines(figures), sep="\n")
    sys.exit(any(figure.verdict == table.FAILED for figure in figures))


if __name__ == "__main__":
    main()
