"""What recording context switches costs two threads that exchange a byte on one CPU.

One pair of threads is timed with and without a recording, in turns, so that the machine's
load is the same for both figures.
"""

import argparse
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from costs import EBPFPROF
from workloads import PIPES, TEST_PROGRAMS, compile_c

SOURCE = TEST_PROGRAMS / "waits.c"
TRIPS = 200  # so few that most batches run undisturbed
BATCHES = 50
WARM_UPS = 2


def trip_ns(pair: subprocess.Popen) -> float:
    times = []
    for _ in range(BATCHES):
        pair.stdin.write(b"!")
        times.append(int(pair.stdout.readline().split()[1]) / TRIPS)
    return statistics.median(times)


def trip_ns_while_recording(pair: subprocess.Popen, pid: int, folder: Path, *options: str) -> float:
    capture = folder / "capture"
    capture.unlink(missing_ok=True)
    outputs = ("-o", folder / "profile.pb.gz", "--raw", capture)
    command = [EBPFPROF, "--pid", str(pid), *options, *outputs]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as profiler:
        while not capture.exists() and profiler.poll() is None:  # it appears at the start
            time.sleep(0.01)
        for _ in range(WARM_UPS):  # past the burst in which every stack is taken
            trip_ns(pair)
        result = trip_ns(pair)
        profiler.send_signal(signal.SIGTERM)
    if profiler.returncode:
        raise subprocess.CalledProcessError(profiler.returncode, command)
    return result


def compare(program: Path, mode: str, is_target: bool, rounds: int, hertz: str) -> str:
    command = [program, "ping-pong", str(TRIPS)]
    with subprocess.Popen(command, **PIPES) as pair, subprocess.Popen(command, **PIPES) as idle:
        pair.stdout.readline()
        pid, options = (pair if is_target else idle).pid, ("--mode", mode, "-F", hertz)
        times = [
            (trip_ns_while_recording(pair, pid, program.parent, *options), trip_ns(pair))
            for _ in range(rounds)
        ]
    recorded, alone = map(statistics.median, zip(*times, strict=True))
    low, ratio, high = statistics.quantiles(slower / faster for slower, faster in times)
    return (
        f"| {mode} | {'the target' if is_target else 'a bystander'} | {alone:,.0f} "
        f"| {recorded:,.0f} | {ratio:.2f} | {low:.2f} to {high:.2f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("-F", dest="hertz", default="99")
    arguments = parser.parse_args()
    print("| mode | the pair is | round trip alone, ns | recorded, ns | median ratio | quartiles |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        built = compile_c(SOURCE, Path(scratch, "waits"))
        for case in (("offcpu", True), ("wall", True), ("offcpu", False)):
            print(compare(built, *case, arguments.rounds, arguments.hertz), flush=True)
