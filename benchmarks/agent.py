"""What the agent costs at its defaults, and whether its memory stays flat. Needs root.

The load runs in a cgroup of its own, which is the agent's target.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from costs import EBPFPROF
from workloads import WORKLOADS, running

from ebpfprof.linux import procfs
from ebpfprof.linux.cgroup_mounts import cgroup_mounts

MIXED = ("java-service", "go", "python3", "g++", "redis", "xz")

# Each round builds a program that no other has, runs it, and deletes it.
REBUILDS = """
n=0
while n=$((n + 1)); do
    echo "volatile long x; void work_$n(void) { while (x < 50000000 + $n) x++; }
          int main(void) { work_$n(); }" | TMPDIR="$0" gcc -xc - -o "$0/program-$n"
    "$0/program-$n"
    rm "$0/program-$n"
done
"""
BRIEF_COMMANDS = """
while :; do
    /bin/true; ls -l /usr/bin | sort | gzip | wc; perl -e 'sort 1 .. 9999'; /usr/bin/python3 -Ic ''
done
"""


class Agent:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._pid = process.pid

    def let_run(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            sys.exit(f"the agent ended early, with status {self._process.wait(seconds)}")

    def cpu_seconds(self) -> float:
        """Of all its threads, and of the children that it has waited for."""
        its_clock = ~self._pid << 3 | 2  # as clock_getcpuclockid makes it
        children = sum(map(int, procfs.stat_fields(self._pid)[13:15]))
        return time.clock_gettime(its_clock) + children / os.sysconf("SC_CLK_TCK")

    def megabytes(self, field: str) -> float:
        return int(procfs.status_field(self._pid, field).split()[0]) * 1024 / 1e6

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self._pid}/fd"))


@contextmanager
def own_cgroup() -> Iterator[Path]:
    mount = next((mount for mount in cgroup_mounts() if mount.is_unified), None)
    if mount is None:
        sys.exit("this takes cgroup v2")
    cgroup = Path(mount.folder, f"ebpfprof-benchmark-{os.getpid()}")
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        while (cgroup / "cgroup.procs").read_text():
            time.sleep(0.05)
        cgroup.rmdir()


@contextmanager
def starting_in(cgroup: Path) -> Iterator[None]:
    """Children are born in their parent's cgroup, and stay when it leaves."""
    home = cgroup.parent / procfs.cgroups("self")[""].lstrip("/")
    (cgroup / "cgroup.procs").write_text("0")
    try:
        yield
    finally:
        (home / "cgroup.procs").write_text("0")


@contextmanager
def agent_on(cgroup: Path, folder: Path, options: list[str]) -> Iterator[Agent]:
    places = ("--cgroup", cgroup, "--store", folder / "store", "--listen", "127.0.0.1:0")
    with subprocess.Popen([EBPFPROF, "agent", *places, *options]) as process:
        try:
            yield Agent(process)
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"the agent ended with status {process.returncode}")


def busy_seconds(cgroup: Path) -> float:
    figures = dict(line.split() for line in (cgroup / "cpu.stat").read_text().splitlines())
    return int(figures["usage_usec"]) / 1e6


def mixed_load(folder: Path, cleanup: ExitStack) -> None:
    for name in MIXED:
        cleanup.enter_context(WORKLOADS[name](folder))


def churning_load(folder: Path, cleanup: ExitStack) -> None:
    for script in (REBUILDS, BRIEF_COMMANDS):
        cleanup.enter_context(running("sh", "-c", script, folder))


def cost(agent: Agent, cgroup: Path, arguments: argparse.Namespace) -> None:
    agent.let_run(arguments.warm_up)
    began, warming, loading = time.monotonic(), agent.cpu_seconds(), busy_seconds(cgroup)
    agent.let_run(arguments.seconds)
    elapsed = time.monotonic() - began
    spent, load = agent.cpu_seconds() - warming, busy_seconds(cgroup) - loading
    machine = elapsed * os.sysconf("SC_NPROCESSORS_ONLN")
    print(f"start and warm-up: {warming:.2f} s of CPU in {arguments.warm_up:g} s")
    print(f"load: {load / machine:.0%} of the machine")
    print(f"agent: {spent / machine:.3%} of the machine, {1e4 * spent / elapsed:.0f} ms in 10 s")
    print(f"memory: {agent.megabytes('VmHWM'):.1f} MB at the peak")


def churn(agent: Agent, _cgroup: Path, arguments: argparse.Namespace) -> None:
    print("minute      MB  descriptors  s of CPU")
    for minute in range(1, arguments.minutes + 1):
        agent.let_run(60)
        size, cpu = agent.megabytes("VmRSS"), agent.cpu_seconds()
        print(f"{minute:6}  {size:6.1f}  {agent.descriptors():11}  {cpu:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the agent.")
    commands = parser.add_subparsers(required=True)
    of_cost = commands.add_parser("cost", help=f"CPU and peak memory beside {', '.join(MIXED)}")
    of_cost.add_argument("--warm-up", type=float, default=65, metavar="SECONDS")
    of_cost.add_argument("--seconds", type=float, default=300)
    of_cost.add_argument(
        "--churn",
        dest="load",
        action="store_const",
        const=churning_load,
        help="beside programs that are built, run and deleted",
    )
    of_cost.set_defaults(load=mixed_load, measure=cost)
    of_churn = commands.add_parser("churn", help="memory while programs are built, run and deleted")
    of_churn.add_argument("--minutes", type=int, default=30)
    of_churn.set_defaults(load=churning_load, measure=churn)
    arguments, options = parser.parse_known_args()
    os.environ.pop("DEBUGINFOD_URLS", None)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cgroup = cleanup.enter_context(own_cgroup())
        with starting_in(cgroup):
            arguments.load(folder, cleanup)
        agent = cleanup.enter_context(agent_on(cgroup, folder, options))
        arguments.measure(agent, cgroup, arguments)


if __name__ == "__main__":
    main()
