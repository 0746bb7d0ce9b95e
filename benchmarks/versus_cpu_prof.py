"""versus_cpu_prof.py tsc|service [NODE]: compares ebpfprof with `node --cpu-prof`, in one process.

V8's profiler counts the time of builtins and of the runtime for the innermost JavaScript function,
and leaves out the collector and other threads. This does the same with ebpfprof's stacks.
"""

import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from workloads import PROGRAMS, TEST_PROGRAMS, await_lines, conda, installed, running

sys.path.append(str(TEST_PROGRAMS.parent))

from support.profiles import Recorded

EBPFPROF = Path(sys.executable).with_name("ebpfprof")
TYPECHECK_ROUNDS = "25"
SERVICE_THOUSANDS = 25  # of requests
TOP = 10

Key = tuple[str, int]  # a function's name and first line


def record(workload: str, node: Path, folder: Path) -> None:
    command = [node, "--cpu-prof", f"--cpu-prof-dir={folder}", "--cpu-prof-name=v8.json"]
    if workload == "tsc":
        typescript = installed("usr/share/nodejs/typescript", "node-typescript")
        command += [TEST_PROGRAMS / "node" / "typecheck.js", typescript, TYPECHECK_ROUNDS]
    else:
        command += [TEST_PROGRAMS / "node" / "shop.js"]
    with ExitStack() as stack:
        target = stack.enter_context(running(*command, stdout=subprocess.PIPE))
        assert target.stdout
        first_line = target.stdout.readline().strip()
        options = ("-F", "499", "--pid", str(target.pid), "-o", folder / "ours.pb.gz")
        profiler = stack.enter_context(running(EBPFPROF, *options))
        if workload == "service":
            load = (sys.executable, "-I", PROGRAMS / "shop_client.py", first_line)
            with running(*load, stdout=subprocess.PIPE) as client:
                await_lines(client, SERVICE_THOUSANDS)
            target.send_signal(signal.SIGINT)
        target.wait()
        profiler.wait()


def by_v8(path: Path) -> Counter[Key]:
    """It shows a native callback as a frame without a script, which counts for its caller here."""
    profile = json.loads(path.read_text())
    frames = {node["id"]: node["callFrame"] for node in profile["nodes"]}
    parents = {child: node["id"] for node in profile["nodes"] for child in node.get("children", [])}
    counts: Counter[Key] = Counter()
    for node in profile["samples"]:
        at = node
        while at in parents and not frames[at]["url"]:
            at = parents[at]
        if frames[at]["url"]:
            counts[frames[at]["functionName"] or "(anonymous)", frames[at]["lineNumber"] + 1] += 1
    return counts


def by_ebpfprof(recorded: Recorded) -> Counter[Key]:
    counts: Counter[Key] = Counter()
    managed = unnamed = complete = 0
    for stack in recorded.stacks:
        complete += stack.samples * (stack.labels["unwind"] in ("complete", "kernel-only"))
        for name, location in zip(stack.user, reversed(stack.locations), strict=False):
            is_unnamed = name in ("[unknown]", "Builtins_InterpreterEntryTrampoline")
            managed += stack.samples * (is_unnamed or recorded.file_of(location) == "[node]")
            unnamed += stack.samples * is_unnamed
        frames = [
            f for f in recorded.source(stack) if f.file.endswith(".js") or f.file[:5] == "node:"
        ]
        if frames and not any("Heap::CollectGarbage" in name for name in stack.user):
            counts[frames[-1].name, frames[-1].start_line] += stack.samples
    total = recorded.samples()
    print(f"{total} samples, {complete / total:.2%} complete; {1 - unnamed / managed:.2%} named")
    return counts


def main(workload: str, node: str = "") -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        record(workload, Path(node or conda("nodejs=26") / "bin" / "node"), folder)
        theirs, ours = by_v8(folder / "v8.json"), by_ebpfprof(Recorded(folder / "ours.pb.gz"))
    ranks = [key for key, _ in ours.most_common()]
    hottest = [key for key, _ in theirs.most_common(TOP)]
    for key in hottest:
        rank = ranks.index(key) + 1 if key in ranks else 0
        shares = f"{theirs[key] / theirs.total():6.1%} {ours[key] / ours.total():6.1%}"
        print(f"{shares}  rank {rank:3}  {key[0]}:{key[1]}")
    print(f"{len(set(hottest) & set(ranks[:TOP]))} of V8's {TOP} hottest are among ebpfprof's")


if __name__ == "__main__":
    main(*sys.argv[1:])
