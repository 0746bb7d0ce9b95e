"""Says why this host or this user cannot record, before anything starts."""

import errno
import os
import re

from ebpfprof.capture import procfs
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.syscalls import host_arch
from ebpfprof.errors import ProfilerError

OLDEST_KERNEL = (5, 10)

_CAP_SYS_ADMIN = 21
_NEEDED = {"CAP_BPF": 39, "CAP_PERFMON": 38}


def check_host(options: CaptureOptions) -> None:
    host_arch()
    _check_kernel()
    _check_proc()
    _check_capabilities()
    _check_frequency(options)


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _check_kernel() -> None:
    release = os.uname().release
    if kernel_version() < OLDEST_KERNEL:
        major, minor = OLDEST_KERNEL
        raise ProfilerError(f"Linux {release} is too old: ebpfprof needs {major}.{minor} or later")


def _check_proc() -> None:
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise ProfilerError("/proc does not show this PID namespace: run mount -t proc proc /proc")


def _check_capabilities() -> None:
    held = int(procfs.status_field("self", "CapEff"), 16)
    missing = [name for name, bit in _NEEDED.items() if not held >> bit & 1]
    if missing and not held >> _CAP_SYS_ADMIN & 1:
        raise ProfilerError(
            f"recording needs {' and '.join(missing)}: run with sudo, or grant CAP_BPF and "
            "CAP_PERFMON (and CAP_SYSLOG for kernel names, CAP_SYS_PTRACE and "
            "CAP_DAC_READ_SEARCH for other users' processes)"
        )


def _check_frequency(options: CaptureOptions) -> None:
    try:
        limit = procfs.kernel_setting("perf_event_max_sample_rate")
    except FileNotFoundError:
        raise ProfilerError("this kernel has no perf events: it needs CONFIG_PERF_EVENTS") from None
    if options.frequency > limit and not options.trigger.is_paced:
        raise ProfilerError(
            f"this kernel allows at most {limit} samples a second: "
            "lower -F, or raise the sysctl kernel.perf_event_max_sample_rate"
        )


def explain_refusal(error: OSError) -> ProfilerError:
    """For what the kernel says to a user who has passed the checks above."""
    if error.errno == errno.EACCES and procfs.kernel_setting("perf_event_paranoid") > 2:
        cure = "with the sysctl kernel.perf_event_paranoid above 2, it takes CAP_SYS_ADMIN"
    elif error.errno in (errno.EPERM, errno.EACCES):
        cure = (
            "CAP_BPF and CAP_PERFMON count only outside user namespaces, seccomp and lockdown must "
            "allow bpf and perf_event_open, and a low ulimit -l takes CAP_IPC_LOCK"
        )
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        cure = "raise ulimit -n"
    elif error.errno in (errno.ENOMEM, errno.E2BIG):
        cure = "lower --stack-limit or -F"
    else:
        cure = "the kernel needs CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS"
    return ProfilerError(f"the kernel refused to record ({error.strerror}): {cure}")
