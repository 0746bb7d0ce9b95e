"""CPU time of `ebpfprof report` on 100,000 stacks, beside `go tool pprof`'s for the same view."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ebpfprof.profile import folded, pprof
from ebpfprof.profile.model import Function, Location, Mapping, Profile, Sample, ValueType

STACKS, FUNCTIONS, DEPTH = 100_000, 8_000, 30
TYPES = (ValueType("samples", "count"), ValueType("cpu", "nanoseconds"))
VIEWS = {
    "top": ("a.pb.gz", "-top a.pb.gz"),
    "top by total": ("a.pb.gz --sort total", "-top -cum a.pb.gz"),
    "callers": ("a.pb.gz --callers function_7", "-peek=^function_7$ a.pb.gz"),
    "lines": ("a.pb.gz --lines", "-top -lines a.pb.gz"),
    "two files": ("a.pb.gz b.pb.gz", "-top a.pb.gz b.pb.gz"),
    "difference": ("a.pb.gz --diff b.pb.gz", "-top -diff_base=b.pb.gz a.pb.gz"),
    "tree": ("a.pb.gz --tree", ""),
    "top of folded stacks": ("a.folded", ""),
}


def profile(seed):
    """Each stack branches off an earlier one."""
    draw, mapping = random.Random(seed), Mapping("/opt/program", 0, 1 << 24, 0, "")
    functions = [Function(f"function_{n}", f"function_{n}", "a.c", 1) for n in range(FUNCTIONS)]
    locations = [Location(functions[n // 4], mapping, n, n) for n in range(4 * FUNCTIONS)]
    stacks = [locations[:DEPTH]]
    while len(stacks) < STACKS:
        shared = draw.choice(stacks)[-draw.randrange(DEPTH // 2, DEPTH) :]
        stacks.append(draw.choices(locations, k=DEPTH - len(shared)) + shared)
    samples = [Sample(stack, (1, 10**7), ()) for stack in stacks]
    return Profile(TYPES, 1, TYPES[1], 10**7, 0, 0, [mapping], samples)


def cost(command):
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return f"{usage.ru_utime + usage.ru_stime:.1f}"


def main():
    go = shutil.which("go") or "/usr/lib/go-1.19/bin/go"
    for name, seed, writer in (
        ("a.pb.gz", 1, pprof),
        ("b.pb.gz", 2, pprof),
        ("a.folded", 1, folded),
    ):
        Path(name).write_bytes(b"".join(writer.encode(profile(seed))))
    print("| CPU time, s | ebpfprof | `go tool pprof` |\n|---|--:|--:|")
    for view, (ours, theirs) in VIEWS.items():
        mine = cost([sys.executable, "-m", "ebpfprof", "report", *ours.split()])
        other = theirs and cost([go, "tool", "pprof", "-symbolize=none", *theirs.split()])
        print(f"| {view} | {mine} | {other} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
