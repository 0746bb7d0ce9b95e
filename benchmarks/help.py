"""How long each command's --help takes, compared with a Python that does nothing."""

import os
import statistics
import subprocess
import sys
import time

from costs import EBPFPROF

from ebpfprof.cli.commands import COMMANDS

ROUNDS = 15


def seconds(*command: object) -> tuple[float, float]:
    """Wall time and CPU time."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    cases = {"python -c pass": (sys.executable, "-c", "pass")}
    cases |= {f"{name} --help": (EBPFPROF, name, "--help") for name in COMMANDS}
    rounds = [[seconds(*command) for command in cases.values()] for _ in range(ROUNDS)]
    print("| command | wall, ms | CPU, ms |\n|---|--:|--:|")
    for title, times in zip(cases, zip(*rounds, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"| `{title}` | {wall * 1e3:.0f} | {cpu * 1e3:.0f} |")
