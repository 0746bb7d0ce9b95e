"""Runs programs/twenty.c, whose stacks have 20 frames, and which notices its interruptions."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import await_lines, running

from rows.tools import build

FRAMES = 20


@contextmanager
def twenty(folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(build("twenty", folder), **pipes) as process:
        await_lines(process, 1)
        yield process


def share_lost(process: subprocess.Popen[bytes], seconds: float) -> float:
    """To interrupts, from now on for so long."""
    _ask(process)
    time.sleep(seconds)
    return _ask(process)


def _ask(process: subprocess.Popen[bytes]) -> float:
    process.stdin.write(b"?")
    process.stdin.flush()
    return float(process.stdout.readline())
