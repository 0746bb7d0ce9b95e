"""What `--all` costs among many processes, and how well it unwinds short-lived ones. Needs root.

It runs in a PID namespace of its own, so that `--all` means the processes started here.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from costs import EBPFPROF
from workloads import CXX_SOURCE, running

IN_NAMESPACE = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
PERL_LOOP = 'select(undef, undef, undef, rand 4), $x = join "", sort 1 .. 2000 while 1'


class Recording:
    def __init__(self, pid: int, start_up_s: float) -> None:
        self.pid = pid
        self.start_up_s = start_up_s
        self.stats: dict = {}

    def resident_mb(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE") / 1e6

    def describe(self) -> str:
        stats = self.stats
        return (
            f"{stats['samples']:,} samples, {stats['lost']} lost, "
            f"{stats['lost_records']} records lost, {stats['complete_share']:.2%} complete, "
            f"{stats['cpu_seconds']:.2f} s of CPU in {stats['duration_seconds']:.0f} s, "
            f"{stats['peak_memory_bytes'] / 1e6:.0f} MB at the peak"
        )


@contextmanager
def recording(folder: Path, hertz: int) -> Iterator[Recording]:
    stats = folder / "stats.json"
    outputs = ("-o", folder / "profile.pb.gz", "--stats", stats)
    started = time.monotonic()
    command = (EBPFPROF, "--all", "-v", "-F", str(hertz), *outputs)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr
        if not (line := process.stderr.readline()).startswith(
            b"Loader"
        ):  # printed when it is ready
            sys.exit(line.decode())
        result = Recording(process.pid, time.monotonic() - started)
        yield result
        process.send_signal(signal.SIGTERM)
        process.communicate()
    result.stats = json.loads(stats.read_text())


def run_briefly(count: int) -> None:
    loop = "n=0; while [ $((n += 1)) -le $0 ]; do /bin/true; done"
    subprocess.run(["sh", "-c", loop, str(count)], check=True)


def crowd(folder: Path) -> str:
    """Each of 2,000 perls wakes every two seconds or so."""
    with ExitStack() as processes:
        for _ in range(2000):
            processes.enter_context(running("perl", "-MPOSIX", "-MList::Util", "-e", PERL_LOOP))
        with recording(folder, 999) as result:
            time.sleep(30)
    return f"start-up {result.start_up_s:.2f} s; {result.describe()}"


def churn(folder: Path) -> str:
    """100,000 processes, one after the other."""
    with recording(folder, 99) as result:
        sizes = []
        for _ in range(10):
            run_briefly(10_000)
            sizes.append(f"{result.resident_mb():.1f}")
    return f"MB after each 10,000: {', '.join(sizes)}; {result.describe()}"


def build(folder: Path) -> str:
    """Eight C++ files, four at a time."""
    for number in range(8):
        (folder / f"{number}.cc").write_text(CXX_SOURCE)
    with recording(folder, 999) as result:
        subprocess.run("ls *.cc | xargs -P4 -n1 g++ -O2 -c", shell=True, cwd=folder, check=True)
    return result.describe()


def loop(folder: Path) -> str:
    """5,000 short commands."""
    with recording(folder, 999) as result:
        run_briefly(5000)
    return result.describe()


BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (crowd, churn, build, loop)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS)
    arguments = parser.parse_args()
    os.environ.pop("DEBUGINFOD_URLS", None)
    if os.getpid() != 1:
        os.execvp(IN_NAMESPACE[0], [*IN_NAMESPACE, sys.executable, *sys.argv])
    for name in arguments.only or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {BENCHMARKS[name](Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
