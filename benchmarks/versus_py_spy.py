"""Attaches ebpfprof and py-spy to one Python process together, and compares costs and profiles.

For the cost, py-spy runs with --nonblocking, its cheapest mode. That drops the samples of a
changing stack, so the profiles come from another run, in which it stops the process each time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from costs import EBPFPROF, Cost, measure_together, set_up
from rows.profilers import named_shares
from workloads import PYTHON_WORK, TEST_PROGRAMS, running

import ebpfprof

PY_SPY = EBPFPROF.with_name("py-spy")
MYPY = TEST_PROGRAMS / "pytypes.py"
STOPPING_HERTZ = 200  # at which it keeps up
WORKLOADS = {
    "python3": ("/usr/bin/python3", "-I", "-c", f"print(flush=True)\n{PYTHON_WORK}"),
    "mypy": (sys.executable, MYPY, "1e6"),
}


def spy_command(pid: int, hertz: object, output: Path) -> list[str | Path]:
    options = f"--pid {pid} --rate {hertz} --nolineno --format raw"
    return [PY_SPY, "record", *options.split(), "--output", output]


def our_leaves(path: Path) -> Counter[str]:
    """Native frames count for the Python function that has called them."""
    leaves = Counter[str]()
    for stack in ebpfprof.load(path).filter(sample_type="samples").stacks():
        if frame := next((frame for frame in stack.frames if frame.binary == "[python]"), None):
            leaves[frame.function.rpartition(".")[2]] += stack.weight
    return leaves


def py_spy_leaves(path: Path) -> Counter[str]:
    leaves = Counter[str]()
    for line in path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if stack:
            leaves[stack.rpartition(";")[2].partition(" ")[0].rpartition(".")[2]] += int(count)
    return leaves


def gaps(ours: Counter[str], theirs: Counter[str]) -> dict[str, tuple[float, float]]:
    """For each side's ten hottest functions: the difference in share, and its standard error."""
    found = {}
    for name, _ in ours.most_common(10) + theirs.most_common(10):
        pooled = (ours[name] + theirs[name]) / (ours.total() + theirs.total())
        error = (pooled * (1 - pooled) * (1 / ours.total() + 1 / theirs.total())) ** 0.5
        found[name] = (abs(ours[name] / ours.total() - theirs[name] / theirs.total()), error)
    return found


def record(name: str, seconds: str, hertz: str, folder: Path, *, is_stopping: bool) -> list[Cost]:
    with running(*WORKLOADS[name], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        ours = (EBPFPROF, "--pid", str(target.pid), "-F", hertz, "--no-inline")
        ours += ("-o", folder / "our.pb.gz", "--stats", folder / "stats.json")
        spy = spy_command(target.pid, STOPPING_HERTZ if is_stopping else hertz, folder / "spy.txt")
        spy += [] if is_stopping else ["--nonblocking"]
        return measure_together(*((*each, "--duration", seconds) for each in (ours, spy)))


def compare(name: str, seconds: str, hertz: str, folder: Path) -> str:
    profile, stats_path = folder / "our.pb.gz", folder / "stats.json"
    record(name, seconds, hertz, folder, is_stopping=True)
    apart = gaps(our_leaves(profile), py_spy_leaves(folder / "spy.txt")).values()
    ours, spy = record(name, seconds, hertz, folder, is_stopping=False)
    stats = json.loads(stats_path.read_text())
    return (
        f"| {name} | {stats['samples']:,} | {stats['complete_share']:.2%} "
        f"| {named_shares(profile)['[python]']:.2%} | {ours.cpu_s:.2f} | {spy.cpu_s:.2f} "
        f"| {ours.cpu_s / spy.cpu_s:.2f} | {100 * max(gap for gap, _ in apart):.2f} "
        f"| {max(gap / error for gap, error in apart):.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--seconds", default="60")
    parser.add_argument("--hertz", default="999")
    arguments = parser.parse_args()
    set_up()
    columns = ["samples", "complete", "named", "our CPU, s", "py-spy's", "ratio"]
    columns += ["widest gap, points", "in errors"]
    print(f"| program | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns))
    for name in arguments.only or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, arguments.seconds, arguments.hertz, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
