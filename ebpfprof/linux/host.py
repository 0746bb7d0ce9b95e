"""Notices kernel modules that are loaded and unloaded. perf has no record for either."""

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf


class Module(NamedTuple):
    name: bytes
    address: bytes
    inode: int  # of its folder in sysfs, which is new each time it is loaded


class ModuleWatch:
    def __init__(self) -> None:
        self._has_modules = os.path.exists("/proc/modules")
        self._uevents = b""
        self._loaded: frozenset[Module] = frozenset()

    def loaded(self) -> frozenset[Module]:
        """Each change makes a uevent, and their count is much cheaper to read than the list."""
        if self._has_modules:
            uevents = _read("/sys/kernel/uevent_seqnum")
            if not uevents or uevents != self._uevents:
                self._uevents, self._loaded = uevents, _live_modules()
        return self._loaded


def _live_modules() -> frozenset[Module]:
    rows = [line.split() for line in _read("/proc/modules").splitlines()]
    return frozenset(Module(row[0], row[5], _inode(row[0])) for row in rows if row[4] == b"Live")


def _inode(name: bytes) -> int:
    with suppress(OSError):
        return os.stat(b"/sys/module/" + name).st_ino
    return 0


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


# MERGED: Our own resource limits, and how the descriptors are shared out.
#
# Up to half are for the kernel's objects, and probes may fill up to five eighths. The rest serve
# the pools of files, which each take an eighth, and what is open for a moment.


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
