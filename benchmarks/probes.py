"""What a probe costs its target, compared with an empty uprobe, uftrace and heaptrack.

Each figure is the median over rounds, in which the methods take turns, of a median over batches.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from struct import pack

from costs import EBPFPROF
from workloads import PIPES, PROGRAMS, compile_c

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture.files import HostFiles
from ebpfprof.events import Mapped
from ebpfprof.linux import bpf, procfs
from ebpfprof.uprobes.attaching.files import functions_in
from ebpfprof.uprobes.planning.allocators import AllocatorPlanner

SOURCE = PROGRAMS / "probes.c"
MALLOC, ONE_HIT, CALL = b"m", b"v", b"t"
EMPTY_PROGRAM = pack("<QQ", 0xB7, 0x95)  # return 0
MANY = 5000


def call_ns(kind: bytes, *command: object, cwd: Path) -> float:
    """The second measurement; the first warms up."""
    done = subprocess.run(
        list(map(str, command)), input=kind * 2, capture_output=True, check=True, cwd=cwd
    )
    return [float(line) for line in done.stdout.splitlines() if line[:1].isdigit()][1]


def under_empty_uprobes(kind: bytes, program: Path) -> float:
    """Attaches to the same instructions that --mode heap probes."""
    with ExitStack() as cleanup:
        target = cleanup.enter_context(subprocess.Popen([program], **PIPES))
        target.stdin.write(kind)
        target.stdout.readline()
        files = cleanup.enter_context(closing(HostFiles()))
        empty = bpf.load_program("empty", bpf.PROBE_PROGRAM, EMPTY_PROGRAM, bpf.MULTI_UPROBE)
        cleanup.callback(os.close, empty)
        for mapped in procfs.snapshot(target.pid, 0):
            if isinstance(mapped, Mapped) and mapped.inode:
                file = files.open_mapped(mapped, target.pid)
                cleanup.callback(os.close, file.fd)
                functions = functions_in(file, mapped.path, DebugSearch(), False)
                plan = AllocatorPlanner().plan(functions, "")
                # In these files, offsets equal addresses.
                if offsets := dict.fromkeys(plan.probes, 0):
                    link = bpf.attach_uprobes(empty, mapped.path, target.pid, offsets)
                    cleanup.callback(os.close, link)
        return float(target.communicate(kind * 2)[0].split()[1])


def seconds_for_many(folder: Path) -> float:
    source = "".join(f"int many_{n}(void) {{ return {n}; }}\n" for n in range(MANY))
    compiler = ["gcc", "-O1", "-xc", "-", "-o", folder / "many"]
    subprocess.run(compiler, input=source + "int main(void) {}", text=True, check=True)
    start = time.monotonic()
    command = [EBPFPROF, "trace", "--func", "many_*", "--", "./many"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = compile_c(SOURCE, folder / "probes")
        with_mcount = compile_c(SOURCE, folder / "probes-pg", "-pg")

        def under(kind: bytes, *tool: str, target: Path = program):
            return lambda: call_ns(kind, *tool, target, cwd=folder)

        heap = (EBPFPROF, "--mode", "heap", "--sample-bytes")
        uftrace = ("uftrace", "record", "--no-libcall", "--no-event", "-F", "traced", "-D", "1")
        methods = {
            "one emulated hit, empty uprobe": lambda: under_empty_uprobes(ONE_HIT, program),
            "one emulated hit, unsampled": under(ONE_HIT, *heap, "512K", "--"),
            "malloc and free, empty uprobes": lambda: under_empty_uprobes(MALLOC, program),
            "malloc and free, unsampled": under(MALLOC, *heap, "512K", "--"),
            "malloc and free, every allocation": under(MALLOC, *heap, "1", "--"),
            "malloc and free, heaptrack": under(MALLOC, "heaptrack"),
            "malloc and free, alone": under(MALLOC),
            "a call, traced with its stack": under(CALL, EBPFPROF, "trace", "-f", "traced", "--"),
            "a call, uftrace": under(CALL, *uftrace, target=with_mcount),
        }
        by_round = [[method() for method in methods.values()] for _ in range(rounds)]
        for method, figures in zip(methods, zip(*by_round, strict=True), strict=True):
            print(f"{method:36}{statistics.median(figures):8.0f} ns")
        for title, empty in (("one emulated hit", 0), ("malloc and free", 2)):
            ratios = sorted(row[empty + 1] / row[empty] for row in by_round)
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(f"{title}, unsampled / empty: {statistics.median(ratios):.2f} ({spread})")
        print(f"tracing {MANY:,} functions, from start to end: {seconds_for_many(folder):.1f} s")


if __name__ == "__main__":
    main()
