"""Times each recording feature on a small and a large input, beside a peer where there is one.

"Own CPU" is that of ebpfprof's process. "Added CPU" is that of a tool and its target together, less
the target's when it runs alone; for a target that was running already, it is the tool's. The peers
do similar work, not the same: the table names how each is run. Needs root, and three minutes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from costs import EBPFPROF, Command, Cost, measure, set_up
from rows import HERTZ
from rows.profilers import Ours, Perf
from workloads import PROGRAMS, WORKLOADS, await_lines, installed, running

from ebpfprof.linux.procfs import descendants

_SMALL_S, _LARGE_S = 1, 5
_PY_SPY = EBPFPROF.with_name("py-spy")
_LS = ("ls", "-l", "/usr/share")
_PERL = ("perl", "-e", 'my %h; $h{"key $_"} = [split //, $_] for 1 .. 50000')
_CLANG = ("clang", "-O2", "-c", PROGRAMS / "crowd.c", "-o", os.devnull)
_API_BLOCK = """
import ebpfprof, json
with ebpfprof.record(frequency=999) as recording:
    for _ in range({rounds}):
        recording.resume()
        json.loads(json.dumps([str(number) for number in range(20000)]))
        recording.pause()
recording.profile.top()
"""
_API_ALONE = """
import json
for _ in range({rounds}):
    json.loads(json.dumps([str(number) for number in range(20000)]))
"""


class Case(NamedTuple):
    on: str
    command: Command
    peer: str = ""
    peer_commands: tuple[Command, ...] = ()
    alone: Command = ()  # the target, if the commands launch it


def offcpu(ours: Ours) -> Iterator[Case]:
    for name, seconds in (("redis", _SMALL_S), ("postgres", _LARGE_S)):
        with WORKLOADS[name](ours.folder) as pid:
            perf, pids = Perf(ours.folder, "context-switches"), [pid, *descendants([pid])]
            yield Case(
                f"{name}, {seconds} s",
                ours.attach([pid], HERTZ, "--mode", "offcpu", "-d", seconds),
                f"perf + script, {HERTZ} switches a second",
                (perf.attach(pids, HERTZ, seconds), perf.script()),
            )


def wall(ours: Ours) -> Iterator[Case]:
    for threads, seconds in ((4, _SMALL_S), (50, _LARGE_S)):
        program = ("/usr/bin/python3", "-I", PROGRAMS / "workers.py", str(threads))
        with running(*program, stdout=subprocess.PIPE) as target:
            await_lines(target, 1)
            spy = (_PY_SPY, "record", "--idle", "--nonblocking", "-r", 99, "-f", "raw")
            yield Case(
                f"{threads} Python threads, {seconds} s",
                ours.attach([target.pid], 99, "--mode", "wall", "-d", seconds),
                "py-spy --idle",
                ((*spy, "-p", target.pid, "-d", seconds, "-o", ours.folder / "spy.txt"),),
            )


def heap(ours: Ours) -> Iterator[Case]:
    data = ours.folder / "heaptrack"
    read = ("sh", "-c", 'heaptrack_print "$0".*', data)
    for on, target, size in (
        ("ls", _LS, "512K"),
        ("clang", _CLANG, "512K"),
        ("perl, every allocation", _PERL, 1),
    ):
        command = ours.command("record", "--mode", "heap", "--sample-bytes", size, "--", *target)
        yield Case(
            on, command, "heaptrack + print", (("heaptrack", "-o", data, *target), read), target
        )


def trace(ours: Ours) -> Iterator[Case]:
    data = ("-d", ours.folder / "uftrace")
    every_function = ("--force", "--no-libcall", "-P", "Perl_[ah]v_.*")
    for on, target, options, peer_options in (
        ("one function in ls", _LS, ("c:readdir",), ("--force", "-F", "readdir")),
        ("libc's functions in ls", _LS, ("c:*",), ("--force", "--nest-libcall")),
        ("Perl's arrays and hashes", _PERL, ("Perl_[ah]v_*",), every_function),
        ("the same, with --log", _PERL, ("Perl_[ah]v_*", "--log", "-"), every_function),
    ):
        record = ("uftrace", "record", "--no-event", *data, *peer_options, shutil.which(target[0]))
        reader = "replay" if "--log" in options else "report"
        peer = ((*record, *target[1:]), ("uftrace", reader, *data))
        command = ours.command("trace", "--func", *options, "--", *target)
        yield Case(on, command, f"uftrace + {reader}", peer, target)
    listing = (EBPFPROF, "trace", "--list", "--func", "*", "--", *_PERL)
    yield Case("--list of all of perl", listing)


def raw(ours: Ours) -> Iterator[Case]:
    file, perf = ours.folder / "capture.raw", Perf(ours.folder)
    for name, hertz, seconds in (("openssl", HERTZ, _SMALL_S), ("c++", 10 * HERTZ, _LARGE_S)):
        on = f"{name}, {seconds} s at {hertz:,} Hz"
        with WORKLOADS[name](ours.folder) as pid:
            record = (EBPFPROF, "-p", pid, "-F", hertz, "-d", seconds, "--raw", file)
            yield Case(on, record, "perf record", (perf.attach([pid], hertz, seconds),))
        yield Case("its replay", ours.command("replay", file), "perf script", (perf.script(),))


def top(ours: Ours) -> Iterator[Case]:
    for name, hertz, seconds in (("openssl", 99, 2 * _SMALL_S), ("rustc", HERTZ, 2 * _LARGE_S)):
        with WORKLOADS[name](ours.folder) as pid:
            command = (EBPFPROF, "top", "--plain", "-p", pid, "-F", hertz, "-d", seconds)
            yield Case(f"{name}, {seconds} s at {hertz} Hz", (*ours.environment, *command))


def check(ours: Ours) -> Iterator[Case]:
    for path in (shutil.which("ls"), installed("usr/lib/*/libLLVM-*.so.1", "llvm")):
        peer = ("readelf", "--debug-dump=frames-interp,no-follow-links", path)
        command = (*ours.environment, EBPFPROF, "check", path)
        yield Case(Path(path).name, command, "readelf, which only decodes", (peer,))


def doctor(ours: Ours) -> Iterator[Case]:
    for checks in (("sample",), ()):
        yield Case(" ".join(checks) or "all", (*ours.environment, EBPFPROF, "doctor", *checks))


def api(ours: Ours) -> Iterator[Case]:
    for on, rounds in (("one block", 1), ("1,000 blocks, with pauses", 1000)):
        python = (*ours.environment, sys.executable, "-I", "-c")
        command, alone = (
            (*python, code.format(rounds=rounds)) for code in (_API_BLOCK, _API_ALONE)
        )
        yield Case(on, command, alone=alone)


FEATURES = {
    each.__name__: each for each in (offcpu, wall, heap, trace, raw, top, check, doctor, api)
}


def _figures(case: Case, ours: Ours) -> tuple[float, ...]:
    """Our own CPU, the added CPU, the elapsed time and peak memory; and the peer's added CPU."""
    ours.clear_cache()
    alone = measure(*case.alone) if case.alone else Cost(0, 0, 0, False, "")
    cost = measure(*case.command)
    added_s, own_s, peak_mb = cost.cpu_s - alone.cpu_s, cost.cpu_s - alone.cpu_s, cost.peak_mb
    if case.alone and "--stats" in case.command:
        own_s, peak_mb = ours.stats()["cpu_seconds"], ours.stats()["peak_memory_bytes"] / 1e6
    peer_s = sum(measure(*command).cpu_s for command in case.peer_commands) - alone.cpu_s
    return own_s, added_s, cost.wall_s, peak_mb, peer_s


def _row(case: Case, ours: Ours, rounds: int) -> list[str]:
    figures = zip(*(_figures(case, ours) for _ in range(rounds)), strict=True)
    own_s, added_s, wall_s, peak_mb, peer_s = map(median, figures)
    cells = [case.on, f"{own_s:.2f}", f"{added_s:.2f}", f"{wall_s:.1f}", f"{peak_mb:.0f}"]
    return cells + ([case.peer, f"{peer_s:.2f}"] if case.peer else ["", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--rounds", type=int, default=1, help="a figure is their median")
    arguments = parser.parse_args()
    if os.geteuid():
        sys.exit("the profilers need root: run this with sudo")
    set_up()
    print(
        "| feature | on | own CPU, s | added CPU, s | elapsed, s | MB | peer | its added CPU, s |"
    )
    print("|---|---|--:|--:|--:|--:|---|--:|", flush=True)
    failures = []
    for name in arguments.only or FEATURES:
        with tempfile.TemporaryDirectory() as folder:
            ours = Ours(Path(folder))
            try:
                for case in FEATURES[name](ours):
                    print(
                        f"| {' | '.join([name, *_row(case, ours, arguments.rounds)])} |", flush=True
                    )
            except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
                failures.append(f"{name}: {error}")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
