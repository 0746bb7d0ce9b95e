"""The running kernel's version and modules, and this process's privileges and limits."""

import os
import re
import resource
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.linux import procfs

_SECCOMP_MODE_FILTER = "2"
_NR_OPEN = 1 << 20  # the default of fs.nr_open: RLIMIT_NOFILE cannot be infinite
_CAPABILITIES = {
    "CAP_DAC_OVERRIDE": 1,
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def lockdown_mode() -> str:
    """Empty if securityfs is not mounted, as in most containers."""
    modes = procfs.read_or_empty("/sys/kernel/security/lockdown").decode()
    return modes.partition("[")[2].partition("]")[0]


def has_capability(name: str) -> bool:
    return bool(int(procfs.status_field("self", "CapEff"), 16) >> _CAPABILITIES[name] & 1)


def has_seccomp_filter() -> bool:
    return procfs.status_field("self", "Seccomp") == _SECCOMP_MODE_FILTER


def lift_limit(which: int) -> None:
    """Raises a resource limit as far as we are allowed to."""
    hard = resource.getrlimit(which)[1]
    highest = max(hard, _NR_OPEN) if which == resource.RLIMIT_NOFILE else resource.RLIM_INFINITY
    for limit in (hard, highest):
        with suppress(ValueError, OSError):
            resource.setrlimit(which, (limit, limit))


class KernelModule(NamedTuple):
    name: bytes
    address: bytes
    inode: int  # of its folder in sysfs, which is new each time the module is loaded


class KernelModules:
    """Lists the loaded modules. They have to be polled, since perf has no record for them."""

    def __init__(self) -> None:
        self._has_modules = os.path.exists("/proc/modules")
        self._uevent_count = b""
        self._loaded: frozenset[KernelModule] = frozenset()

    def loaded(self) -> frozenset[KernelModule]:
        if self._has_modules:
            # Each change makes a uevent, and their count is much cheaper to read than the list.
            count = procfs.read_or_empty("/sys/kernel/uevent_seqnum")
            if not count or count != self._uevent_count:
                self._uevent_count, self._loaded = count, _read_modules()
        return self._loaded


def _read_modules() -> frozenset[KernelModule]:
    rows = map(bytes.split, procfs.read_or_empty("/proc/modules").splitlines())
    live = [(row[0], row[5]) for row in rows if row[4] == b"Live"]
    return frozenset(KernelModule(name, address, _sysfs_inode(name)) for name, address in live)


def _sysfs_inode(module: bytes) -> int:
    with suppress(OSError):
        return os.stat(b"/sys/module/" + module).st_ino
    return 0
