"""Checks that this host and this user can record, and explains what the kernel refuses."""

import ctypes
import errno
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from struct import pack
from typing import NamedTuple

from ebpfprof.arch import host_arch
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import bpf, host, perf, procfs
from ebpfprof.syscalls import libc

_OLDEST_KERNEL = (5, 10)

# File descriptors. Kernel objects may take half of the limit, and with probes five eighths. The
# rest is for the pools of open files, an eighth each, and for files that are open briefly.
_FDS_FOR_BPF = 90  # the maps, programs and links of the mode that has the most
_FDS_PER_CPU = 4
_USUAL_FD_LIMIT = 1024

# BPF instructions: opcode, registers, offset, immediate.
_READ_KERNEL = [
    (0xBF, 0xA1, 0, 0),  # probe_read_kernel(the stack - 8, 8, NULL)
    (0x07, 0x01, 0, -8),
    (0xB7, 0x02, 0, 8),
    (0xB7, 0x03, 0, 0),
    (0x85, 0x00, 0, 113),
]
_RETURN_0 = [(0xB7, 0x00, 0, 0), (0x95, 0x00, 0, 0)]

_PIDFD_OPEN, _OPENAT2 = 434, 437  # on every CPU
_INVALID = ctypes.c_long(-1)


class SystemCall(NamedTuple):
    """A system call that a sandbox may block.

    Where it is used, a refusal would look like a missing file or an exited process. So it is tried
    once in advance, with arguments that the kernel rejects with another error.
    """

    name: str
    trial: Callable[[], int]
    cost: str = ""  # of recording without it; empty if that is impossible
    capability: str = ""  # without which the kernel itself refuses it


SYSTEM_CALLS = (
    SystemCall("openat2", lambda: libc.syscall(_OPENAT2, _INVALID, None, None, None)),
    SystemCall("pidfd_open", lambda: libc.syscall(_PIDFD_OPEN, _INVALID, _INVALID)),
    SystemCall("memfd_create", lambda: libc.memfd_create(None, _INVALID)),
    SystemCall("signalfd4", lambda: libc.signalfd(_INVALID, None, _INVALID)),
    SystemCall(
        "process_vm_readv",
        lambda: libc.process_vm_readv(0, None, None, None, None, _INVALID),
        "frames of Java, of JITs and some of Python's are missing or have no names",
    ),
    SystemCall(
        "open_by_handle_at",
        lambda: libc.open_by_handle_at(_INVALID, None, 0),
        "brief processes may lack the labels of their cgroup and container",
        "CAP_DAC_READ_SEARCH",
    ),
)


class RefusedCall(NamedTuple):
    cause: str
    remedy: str
    cost: str


def check_host(options: CaptureOptions) -> list[str]:
    """Raises ProfilerError if recording is impossible. Returns warnings about what it will lack."""
    host_arch()
    check_kernel()
    check_proc()
    check_clock()
    check_capabilities()
    check_frequency(options)
    _check_descriptors()
    check_lockdown()
    return check_system_calls()


def check_kernel() -> None:
    if host.kernel_version() < _OLDEST_KERNEL:
        release, (major, minor) = os.uname().release, _OLDEST_KERNEL
        raise ProfilerError(f"Linux {release} is too old: ebpfprof needs {major}.{minor} or later")


def check_proc() -> None:
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise ProfilerError("/proc does not show this PID namespace: run mount -t proc proc /proc")


def check_clock() -> None:
    """BPF and perf use the host's clock, without the offset of our time namespace."""
    with suppress(FileNotFoundError), open("/proc/self/timens_offsets") as file:
        if any(map(int, file.readline().split()[1:])):
            raise ProfilerError(
                "this time namespace shifts the monotonic clock: run ebpfprof outside it"
            )


def check_capabilities() -> None:
    missing = [name for name in ("CAP_BPF", "CAP_PERFMON") if not host.has_capability(name)]
    if missing and not host.has_capability("CAP_SYS_ADMIN"):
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


def _check_descriptors() -> None:
    """Raises the limit. If it is still too low, failing now is better than in mid-recording."""
    host.lift_limit(resource.RLIMIT_NOFILE)
    in_use, limit = len(os.listdir("/proc/self/fd")), os.sysconf("SC_OPEN_MAX")
    needed = 2 * (in_use + _FDS_FOR_BPF + _FDS_PER_CPU * len(perf.cpus("online")))
    if needed > limit:
        advised = max(_USUAL_FD_LIMIT, 2 * needed)  # the agent may start a second recording
        raise ProfilerError(f"only {limit} files may be open: raise ulimit -n to {advised}")


def has_room_for_probes(any_descriptor: int) -> bool:
    os.close(lowest_free := os.dup(any_descriptor))
    return lowest_free < os.sysconf("SC_OPEN_MAX") * 5 // 8


def check_lockdown() -> None:
    if host.lockdown_mode() == "confidentiality" or _verifier_forbids_kernel_reads():
        raise ProfilerError(
            "the kernel's lockdown keeps BPF from reading its memory: "
            "boot with lockdown=integrity in place of lockdown=confidentiality"
        )


def load_trial_program(reads_kernel: bool = False) -> None:
    """Loads a program that is never run. Raises OSError if the kernel refuses it."""
    code = b"".join(pack("<BBhi", *each) for each in _READ_KERNEL * reads_kernel + _RETURN_0)
    os.close(bpf.load_program("trial", bpf.RAW_TRACEPOINT_PROGRAM, code))


def _verifier_forbids_kernel_reads() -> bool:
    try:
        load_trial_program(reads_kernel=True)
    except OSError as error:
        with suppress(OSError):  # if no program loads at all, the cause is not lockdown
            load_trial_program()
            return error.errno == errno.EINVAL
    return False


def check_system_calls() -> list[str]:
    """Raises ProfilerError if an essential call is refused. Returns warnings about the others."""
    refused = refused_calls()
    for call in refused:
        if not call.cost:
            raise ProfilerError(f"{call.cause}: {call.remedy}")
    return [f"{call.cause}, so {call.cost}: {call.remedy}." for call in refused]


def refused_calls() -> list[RefusedCall]:
    """The essential ones come first."""
    refused = []
    for call in SYSTEM_CALLS:
        if call.capability and not host.has_capability(call.capability):
            continue
        error = ctypes.get_errno() if call.trial() < 0 else 0
        if error in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            remedy = seccomp_remedy(call.name)
            if call.name == "openat2":
                remedy += ", and remove RestrictSUIDSGID from the unit"
            cause = f"{call.name} is refused ({os.strerror(error)})"
            refused.append(RefusedCall(cause, remedy, call.cost))
    return refused


def seccomp_remedy(call: str) -> str:
    return f"allow {call} in the container's seccomp profile, or the unit's SystemCallFilter"


@contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain_refusal(error) from None


def explain_refusal(error: OSError) -> ProfilerError:
    """Explains an error of bpf or perf_event_open on a host that has passed `check_host`."""
    if error.errno == errno.EACCES and procfs.kernel_setting("perf_event_paranoid") > 2:
        remedy = "with the sysctl kernel.perf_event_paranoid above 2, it takes CAP_SYS_ADMIN"
    elif error.errno == errno.EPERM and _memlock_limits_maps():
        remedy = "Linux 5.10 needs ulimit -l unlimited, or CAP_SYS_RESOURCE in the host's namespace"
    elif error.errno in (errno.EPERM, errno.EACCES):
        remedy = (
            "CAP_BPF and CAP_PERFMON count only outside user namespaces, seccomp and lockdown must "
            "allow bpf and perf_event_open, and a low ulimit -l takes CAP_IPC_LOCK"
        )
        if host.has_seccomp_filter() and not host.has_capability("CAP_SYS_ADMIN"):
            remedy += "; podman's and CRI-O's seccomp profiles ask for CAP_SYS_ADMIN"
    elif error.errno == errno.ENOSYS and host.has_seccomp_filter():
        remedy = seccomp_remedy("bpf and perf_event_open")
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        remedy = "raise ulimit -n"
    elif error.errno in (errno.ENOMEM, errno.E2BIG):
        remedy = "lower --stack-limit or -F"
    else:
        remedy = "the kernel needs CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS"
    return ProfilerError(f"the kernel refused to record ({error.strerror}): {remedy}")


def _memlock_limits_maps() -> bool:
    """Before Linux 5.11, maps count as locked memory, even with CAP_IPC_LOCK."""
    is_limited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY
    return is_limited and host.kernel_version() < (5, 11)
