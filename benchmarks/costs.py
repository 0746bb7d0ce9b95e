"""What a command costs: the user and system time of all its processes, and the largest's memory.

Time in sampling interrupts is charged to the target, with any profiler.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

EBPFPROF = Path(sys.executable).with_name("ebpfprof")
_METER = (sys.executable, "-IS", Path(__file__).with_name("meter.py"))

Command = Sequence[object]


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float
    timed_out: bool  # it would have cost more
    stderr: str


def set_up() -> None:
    """For a benchmark that profiles programs which it starts."""
    os.environ.pop("DEBUGINFOD_URLS", None)  # the profilers would go to the network
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the programs are killed


class Metered:
    """A running command whose cost is being measured."""

    def __init__(self, *command: object, limit_s: float = 0) -> None:
        self._command = " ".join(map(str, command))
        self._report, theirs = os.pipe()
        self._meter = subprocess.Popen(
            map(str, (*_METER, theirs, limit_s, *command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[theirs],
        )
        os.close(theirs)

    def await_line(self) -> str:
        return self._meter.stderr.readline().decode()

    def cost(self) -> Cost:
        """Waits for the command to end."""
        with self._meter as meter, open(self._report) as report:
            stderr, figures = meter.stderr.read().decode(errors="replace"), report.read()
        if meter.returncode:
            raise RuntimeError(f"{self._command} failed:\n{stderr}")
        cpu_s, wall_s, peak_kib, timed_out = map(float, figures.split())
        return Cost(cpu_s, wall_s, peak_kib * 1024 / 1e6, bool(timed_out), stderr)


def measure(*command: object, limit_s: float = 0) -> Cost:
    return Metered(*command, limit_s=limit_s).cost()


def measure_together(*commands: Command) -> list[Cost]:
    """Runs them at the same time, so that the load and the CPU speed are the same for all."""
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda command: measure(*command), commands))
