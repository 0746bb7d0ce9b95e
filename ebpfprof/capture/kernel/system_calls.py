"""The system calls, besides bpf and perf_event_open, that a sandbox may take away.

Where they are used, a refusal would look like a missing file or a process that has gone.
So each is tried once, with arguments that the kernel rejects in some other way.
"""

import ctypes
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.syscalls import libc

_PIDFD_OPEN, _OPENAT2 = 434, 437  # on every CPU
_BAD = ctypes.c_long(-1)


class Call(NamedTuple):
    name: str
    trial: Callable[[], int]
    cost: str = ""  # of doing without it; without one, nothing can be recorded
    capability: str = ""  # without which the kernel itself refuses it


CALLS = (
    Call("openat2", lambda: libc.syscall(_OPENAT2, _BAD, None, None, None)),
    Call("pidfd_open", lambda: libc.syscall(_PIDFD_OPEN, _BAD, _BAD)),
    Call("memfd_create", lambda: libc.memfd_create(None, _BAD)),
    Call("signalfd4", lambda: libc.signalfd(_BAD, None, _BAD)),
    Call(
        "process_vm_readv",
        lambda: libc.process_vm_readv(0, None, None, None, None, _BAD),
        "frames of Java, of JITs and some of Python's are missing or have no names",
    ),
    Call(
        "open_by_handle_at",
        lambda: libc.open_by_handle_at(_BAD, None, 0),
        "brief processes may lack the labels of their cgroup and container",
        "CAP_DAC_READ_SEARCH",
    ),
)


class Refusal(NamedTuple):
    cause: str
    cure: str
    cost: str


def refusal_of(call: Call) -> Refusal | None:
    if call.trial() >= 0:
        return None
    error = ctypes.get_errno()
    if error not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
        return None
    cure = seccomp_cure(call.name)
    if call.name == "openat2":
        cure += ", and remove RestrictSUIDSGID from the unit"
    return Refusal(f"{call.name} is refused ({os.strerror(error)})", cure, call.cost)


def seccomp_cure(name: str) -> str:
    return f"allow {name} in the container's seccomp profile, or the unit's SystemCallFilter"
