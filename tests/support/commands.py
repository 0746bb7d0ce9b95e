"""Helpers for a launched command, which may outlive a profiler that fails."""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

from support.profiler import TIMEOUT_S


def children_of(pid):
    """The oldest first."""
    return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def next_line(process):
    """The process's stdout must be unbuffered."""
    assert select.select([process.stdout], [], [], TIMEOUT_S)[0]
    return process.stdout.readline()


def end(pidfd):
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    os.close(pidfd)
