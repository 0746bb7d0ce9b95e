"""Our memory holds other programs' stacks, so it must never reach a core file."""

import os
import resource
from contextlib import suppress

from ebpfprof.syscalls import libc

_PR_SET_DUMPABLE = 4


def forbid_core_dumps() -> None:
    """Our later children inherit this, so a launched command has to be forked first."""
    if os.geteuid() == 0:
        libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
        return
    # For any other user, that flag would close parts of /proc/self. A core_pattern that is a pipe
    # ignores every limit but 1, and one that is a socket heeds only the filter.
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))
    with suppress(OSError), open("/proc/self/coredump_filter", "wb", buffering=0) as file:
        file.write(b"0")
