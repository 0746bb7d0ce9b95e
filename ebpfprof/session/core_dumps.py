"""Disables core dumps of the profiler, whose memory holds other programs' stacks."""

import os
import resource
from contextlib import suppress

from ebpfprof.syscalls import libc

_PR_SET_DUMPABLE = 4


def forbid_core_dumps() -> None:
    """Children inherit this, so fork a launched command first."""
    if os.geteuid() == 0:
        libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
        return
    # For other users, that flag would block access to parts of /proc/self. If core_pattern is a
    # pipe, only a limit of 1 stops the dump. If it is a socket, only the filter applies.
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))
    with suppress(OSError), open("/proc/self/coredump_filter", "wb", buffering=0) as file:
        file.write(b"0")
