"""Says why this host or this user cannot record, before anything starts."""

import ctypes
import errno
import os
import re
import resource
from collections.abc import Callable
from contextlib import suppress
from struct import pack
from typing import NamedTuple

from ebpfprof.arch import host_arch
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import bpf, procfs
from ebpfprof.linux.host import claim_descriptors
from ebpfprof.syscalls import libc

OLDEST_KERNEL = (5, 10)

_SECCOMP_FILTER = "2"
_LOCKDOWN = "/sys/kernel/security/lockdown"
_CAPABILITIES = {
    "CAP_DAC_OVERRIDE": 1,
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}
_READ_KERNEL = [
    (0xBF, 0xA1, 0, 0),  # probe_read_kernel(the stack - 8, 8, NULL)
    (0x07, 0x01, 0, -8),
    (0xB7, 0x02, 0, 8),
    (0xB7, 0x03, 0, 0),
    (0x85, 0x00, 0, 113),
]
_RETURN_0 = [(0xB7, 0x00, 0, 0), (0x95, 0x00, 0, 0)]


# MERGED: The system calls, besides bpf and perf_event_open, that a sandbox may take away.
#
# Where they are used, a refusal would look like a missing file or a process that has gone.
# So each is tried once, with arguments that the kernel rejects in some other way.


_PIDFD_OPEN, _OPENAT2 = 434, 437  # on every CPU
_BAD = ctypes.c_long(-1)


class Call(NamedTuple):
    name: str
    trial: Callable[[], int]
    cost: str = ""  # of doing without it; without one, nothing can be recorded
    capability: str = ""  # without which the kernel itself refuses it


SYSTEM_CALLS = (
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



def check_host(options: CaptureOptions) -> list[str]:
    """Returns notes on what the recording will lack."""
    host_arch()
    check_kernel()
    check_proc()
    check_clock()
    check_capabilities()
    check_frequency(options)
    claim_descriptors()
    check_lockdown()
    return check_system_calls()


def check_system_calls() -> list[str]:
    refusals = refused_calls()
    for refusal in refusals:
        if not refusal.cost:
            raise ProfilerError(f"{refusal.cause}: {refusal.cure}")
    return [f"{each.cause}, so {each.cost}: {each.cure}." for each in refusals]


def refused_calls() -> list[Refusal]:
    """Those without which nothing can be recorded come first."""
    calls = (call for call in SYSTEM_CALLS if not call.capability or has_capability(call.capability))
    return [refusal for call in calls if (refusal := refusal_of(call))]


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def check_kernel() -> None:
    release = os.uname().release
    if kernel_version() < OLDEST_KERNEL:
        major, minor = OLDEST_KERNEL
        raise ProfilerError(f"Linux {release} is too old: ebpfprof needs {major}.{minor} or later")


def check_proc() -> None:
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise ProfilerError("/proc does not show this PID namespace: run mount -t proc proc /proc")


def check_clock() -> None:
    """BPF and perf tell the host's time, whatever our time namespace adds to it."""
    with suppress(FileNotFoundError), open("/proc/self/timens_offsets") as file:
        if any(map(int, file.readline().split()[1:])):
            raise ProfilerError(
                "this time namespace shifts the monotonic clock: run ebpfprof outside it"
            )


def has_capability(capability: str) -> bool:
    return bool(int(procfs.status_field("self", "CapEff"), 16) >> _CAPABILITIES[capability] & 1)


def has_seccomp_filter() -> bool:
    return procfs.status_field("self", "Seccomp") == _SECCOMP_FILTER


def check_capabilities() -> None:
    missing = [name for name in ("CAP_BPF", "CAP_PERFMON") if not has_capability(name)]
    if missing and not has_capability("CAP_SYS_ADMIN"):
        raise ProfilerError(
            f"recording needs {' and '.join(missing)}: run with sudo, or grant CAP_BPF and "
            "CAP_PERFMON (and CAP_SYSLOG for kernel names, CAP_SYS_PTRACE and "
            "CAP_DAC_READ_SEARCH for other users' processes)"
        )


def check_frequency(options: CaptureOptions) -> None:
    try:
        limit = procfs.kernel_setting("perf_event_max_sample_rate")
    except FileNotFoundError:
        raise ProfilerError("this kernel has no perf events: it needs CONFIG_PERF_EVENTS") from None
    if options.frequency > limit and not options.perf_event.is_paced:
        raise ProfilerError(
            f"this kernel allows at most {limit} samples a second: "
            "lower -F, or raise the sysctl kernel.perf_event_max_sample_rate"
        )


def lockdown_mode() -> str:
    """Empty where securityfs does not tell, as in most containers."""
    with suppress(OSError), open(_LOCKDOWN) as file:
        return file.read().partition("[")[2].partition("]")[0]
    return ""


def check_lockdown() -> None:
    if lockdown_mode() == "confidentiality" or _verifier_forbids_kernel_reads():
        raise ProfilerError(
            "the kernel's lockdown keeps BPF from reading its memory: "
            "boot with lockdown=integrity in place of lockdown=confidentiality"
        )


def load_trial_program(reads_kernel: bool = False) -> None:
    """It is never run. Raises OSError if the kernel will not have it."""
    code = b"".join(pack("<BBhi", *each) for each in _READ_KERNEL * reads_kernel + _RETURN_0)
    os.close(bpf.load_program("trial", bpf.RAW_TRACEPOINT_PROGRAM, code))


def _verifier_forbids_kernel_reads() -> bool:
    try:
        load_trial_program(reads_kernel=True)
    except OSError as error:
        with suppress(OSError):  # if it takes no program at all, the cause is another
            load_trial_program()
            return error.errno == errno.EINVAL
    return False


def _maps_are_rationed() -> bool:
    """Before Linux 5.11 they count as locked memory, also for a holder of CAP_IPC_LOCK."""
    is_limited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY
    return is_limited and kernel_version() < (5, 11)


def explain_refusal(error: OSError) -> ProfilerError:
    """For what the kernel says to a user who has passed the checks above."""
    if error.errno == errno.EACCES and procfs.kernel_setting("perf_event_paranoid") > 2:
        cure = "with the sysctl kernel.perf_event_paranoid above 2, it takes CAP_SYS_ADMIN"
    elif error.errno == errno.EPERM and _maps_are_rationed():
        cure = "Linux 5.10 needs ulimit -l unlimited, or CAP_SYS_RESOURCE in the host's namespace"
    elif error.errno in (errno.EPERM, errno.EACCES):
        cure = (
            "CAP_BPF and CAP_PERFMON count only outside user namespaces, seccomp and lockdown must "
            "allow bpf and perf_event_open, and a low ulimit -l takes CAP_IPC_LOCK"
        )
        if has_seccomp_filter() and not has_capability("CAP_SYS_ADMIN"):
            cure += "; podman's and CRI-O's seccomp profiles ask for CAP_SYS_ADMIN"
    elif error.errno == errno.ENOSYS and has_seccomp_filter():
        cure = seccomp_cure("bpf and perf_event_open")
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        cure = "raise ulimit -n"
    elif error.errno in (errno.ENOMEM, errno.E2BIG):
        cure = "lower --stack-limit or -F"
    else:
        cure = "the kernel needs CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS"
    return ProfilerError(f"the kernel refused to record ({error.strerror}): {cure}")


holds = has_capability  # FORWARD  # noqa  # fmt: skip
is_filtered = has_seccomp_filter  # FORWARD  # noqa  # fmt: skip
CALLS = SYSTEM_CALLS  # FORWARD  # noqa  # fmt: skip
