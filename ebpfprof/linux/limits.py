"""Our own resource limits, and how the descriptors are shared out.

Up to half are for the kernel's objects, and probes may fill up to five eighths. The rest serve
the pools of files, which each take an eighth, and what is open for a moment.
"""

import os
import resource
from contextlib import suppress

from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf

_MOST_DESCRIPTORS = 1 << 20  # the default of fs.nr_open: the kernel grants no infinity of them
_FOR_BPF = 90  # maps, programs and links of the mode that has the most
_FOR_EACH_CPU = 4
_USUAL_LIMIT = 1024


def lift_limit(which: int) -> None:
    """As far as we may."""
    hard = resource.getrlimit(which)[1]
    is_for_files = which == resource.RLIMIT_NOFILE
    for limit in (hard, max(hard, _MOST_DESCRIPTORS) if is_for_files else resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(which, (limit, limit))


def claim_descriptors() -> None:
    """Refuses now what would otherwise fail in the middle of a recording."""
    lift_limit(resource.RLIMIT_NOFILE)
    taken, limit = len(os.listdir("/proc/self/fd")), os.sysconf("SC_OPEN_MAX")
    needed = 2 * (taken + _FOR_BPF + _FOR_EACH_CPU * len(perf.cpus("online")))
    if needed > limit:
        ample = max(_USUAL_LIMIT, 2 * needed)  # an agent may go on to a second recording
        raise ProfilerError(f"only {limit} files may be open: raise ulimit -n to {ample}")


def has_room_for_probes(any_descriptor: int) -> bool:
    os.close(lowest_free := os.dup(any_descriptor))
    return lowest_free < os.sysconf("SC_OPEN_MAX") * 5 // 8
