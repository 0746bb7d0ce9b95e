"""CPU time of `ebpfprof report` in each view and format, beside `go tool pprof`'s for the same.

The target, on 100,000 stacks, is a quarter of pprof's time. Takes about two minutes.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import median

from costs import EBPFPROF, measure

from ebpfprof.profile import folded, pprof
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType

SMALL, LARGE, DEPTH = 1_000, 100_000, 30
TARGET = 0.25
TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
# pprof has no call tree in text, and writes no flame graph, so some rows take its nearest view.
VIEWS = {
    "top": ("a.pb.gz", "-top a.pb.gz"),
    "top by total": ("a.pb.gz --sort total", "-top a.pb.gz"),
    "focus": ("a.pb.gz --focus function_7", "-top -focus=function_7 a.pb.gz"),
    "callers": ("a.pb.gz --callers function_7", "-peek=^function_7$ a.pb.gz"),
    "tree": ("a.pb.gz --tree", "-top a.pb.gz"),
    "lines": ("a.pb.gz --lines", "-top -lines a.pb.gz"),
    "source": ("a.pb.gz --source function_7", "-list=^function_7$ a.pb.gz"),
    "labels": ("a.pb.gz --labels", "-tags a.pb.gz"),
    "two files": ("a.pb.gz b.pb.gz", "-top a.pb.gz b.pb.gz"),
    "difference": ("a.pb.gz --diff b.pb.gz", "-top -diff_base=b.pb.gz a.pb.gz"),
    "to pprof": ("a.pb.gz -o out.pb.gz", "-proto -output=out.pb.gz a.pb.gz"),
    "to folded stacks": ("a.pb.gz -o out.folded", "-traces a.pb.gz"),
    "to HTML": ("a.pb.gz -o out.html", ""),
    "to SVG": ("a.pb.gz -o out.svg", ""),
    "to speedscope": ("a.pb.gz -o out.speedscope.json", ""),
    "top of folded stacks": ("a.folded", ""),
}
API = {
    "the API: `load` and `top`": ("ebpfprof.load('a.pb.gz').top()", "-top a.pb.gz"),
    "the API: all `stacks`": ("for _ in ebpfprof.load('a.pb.gz').stacks(): pass", ""),
}


def profile(stack_count, seed):
    """Each stack branches off an earlier one."""
    draw, mapping = random.Random(seed), Mapping("/opt/program", 0, 1 << 24, 0, "")
    names = [f"function_{n}" for n in range(stack_count * 8 // 100)]
    functions = [Function(name, name, "a.c", 1) for name in names]
    locations = [Location(functions[n // 4], mapping, n, n) for n in range(4 * len(names))]
    stacks = [locations[:DEPTH]]
    while len(stacks) < stack_count:
        shared = draw.choice(stacks)[-draw.randrange(DEPTH // 2, DEPTH) :]
        stacks.append(draw.choices(locations, k=DEPTH - len(shared)) + shared)
    threads = [(("thread", f"worker {n}"),) for n in range(8)]
    samples = [
        Sample(stack, (1, 10**7), threads[n * len(threads) // stack_count])
        for n, stack in enumerate(stacks)
    ]
    return Profile(TYPES, 1, TYPES[1], 10**7, 0, 0, [mapping], samples)


def write_inputs(stack_count):
    first, second = profile(stack_count, 1), profile(stack_count, 2)
    Path("a.pb.gz").write_bytes(b"".join(pprof.encode(first)))
    Path("b.pb.gz").write_bytes(b"".join(pprof.encode(second)))
    Path("a.folded").write_bytes(b"".join(folded.encode(first)))


def pprof_program():
    """Called directly, so that the `go` command's own time does not count."""
    go = shutil.which("go") or "/usr/lib/go-1.19/bin/go"
    return subprocess.check_output([go, "tool", "-n", "pprof"], text=True).strip()


def print_table(stack_count, rounds):
    @cache
    def cpu_s(*command):
        return median(measure(*command).cpu_s for _ in range(rounds))

    rows = {
        view: ((EBPFPROF, "report", *ours.split()), peer) for view, (ours, peer) in VIEWS.items()
    }
    for view, (code, peer) in API.items():
        rows[view] = (sys.executable, "-Ic", f"import ebpfprof\n{code}"), peer
    target = f" (target {TARGET})" * (stack_count == LARGE)
    print(f"| {stack_count:,} stacks | CPU, s | `go tool pprof` | its CPU, s | ratio{target} |")
    print("|---|--:|---|--:|--:|")
    for view, (command, peer) in rows.items():
        ours_s, cells = cpu_s(*command), " | | "
        if peer:
            peer_s = cpu_s(pprof_program(), "-symbolize=none", *peer.split())
            options = " ".join(word for word in peer.split() if word.startswith("-"))
            cells = f"`{options}` | {peer_s:.2f} | {ours_s / peer_s:.2f}"
        print(f"| {view} | {ours_s:.2f} | {cells} |", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", type=int, nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--rounds", type=int, default=1, help="a figure is their median")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for stack_count in arguments.stacks:
            write_inputs(stack_count)
            print_table(stack_count, arguments.rounds)


if __name__ == "__main__":
    main()
