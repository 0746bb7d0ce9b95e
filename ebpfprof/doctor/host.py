"""Checks of the kernel and of the user's privileges."""

import errno
import os
import resource
import tempfile
from contextlib import suppress

from ebpfprof.arch import host_arch
from ebpfprof.capture import preflight
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF, layout_from_btf
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.preflight import SYSTEM_CALLS, seccomp_remedy
from ebpfprof.doctor.checks import CheckFailedError, UntriedError
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import perf, procfs
from ebpfprof.linux.cgroup_mounts import cgroup_mounts
from ebpfprof.linux.host import has_capability, has_seccomp_filter, lift_limit, lockdown_mode

# The kernel gives the initial namespaces fixed inode numbers.
_INITIAL_NAMESPACES = {"user": 0xEFFFFFFD, "pid": 0xEFFFFFFC}


def kernel() -> str:
    arch = host_arch()
    preflight.check_kernel()
    return f"Linux {os.uname().release} on {arch.name}"


def proc() -> str:
    preflight.check_proc()
    preflight.check_clock()
    if _is_in_initial_namespace("pid"):
        return "shows the host's PID namespace"
    return "shows a nested PID namespace, so --all and --pid reach only that"


def privileges() -> str:
    preflight.check_capabilities()
    if not _is_in_initial_namespace("user"):
        raise CheckFailedError(
            "capabilities have no effect inside a user namespace",
            "run on the host, or in a container that is not rootless and has --userns=host",
        )
    held = filter(has_capability, ("CAP_BPF", "CAP_PERFMON", "CAP_SYS_ADMIN"))
    return f"user {os.geteuid()} with {', '.join(held)}"


def bpf() -> str:
    try:
        load_a_program()
    except OSError as error:
        raise _refusal("bpf", error) from None
    return "the kernel loaded a program"


def load_a_program() -> None:
    lift_limit(resource.RLIMIT_MEMLOCK)  # as a recording does
    preflight.load_trial_program()


def perf_events() -> str:
    preflight.check_frequency(CaptureOptions(frequency=1))
    paranoid = f"perf_event_paranoid is {procfs.kernel_setting('perf_event_paranoid')}"
    try:
        online = perf.cpus("online")
    except OSError:
        raise CheckFailedError("/sys does not list the CPUs", "mount -t sysfs sysfs /sys") from None
    clock = CaptureOptions().perf_event.config
    try:
        for cpu in online:
            os.close(perf.open_event(perf.SOFTWARE, clock, cpu, perf.Flag.DISABLED))
    except OSError as error:
        if error.errno == errno.EACCES and procfs.kernel_setting("perf_event_paranoid") > 2:
            cure = "grant CAP_SYS_ADMIN, or run sysctl kernel.perf_event_paranoid=2"
            raise CheckFailedError(f"refused, since {paranoid}", cure) from None
        raise _refusal("perf_event_open", error) from None
    limit, default = procfs.kernel_setting("perf_event_max_sample_rate"), CaptureOptions().frequency
    if limit < default:
        cure = "raise the sysctl kernel.perf_event_max_sample_rate"
        raise CheckFailedError(
            f"at most {limit} samples a second", cure, f"-F {default} is refused"
        )
    return f"opened on every CPU; {paranoid}; up to {limit:,} Hz"


def system_calls() -> str:
    if refusals := preflight.refused_calls():
        causes, cures, costs = ("; ".join(parts) for parts in zip(*refusals, strict=True))
        raise CheckFailedError(causes, cures, costs if refusals[0].cost else None)
    return f"all are allowed: {', '.join(call.name for call in SYSTEM_CALLS)}"


def lockdown() -> str:
    mode = lockdown_mode()
    try:
        load_a_program()
    except (OSError, ProfilerError):
        if not mode:
            raise UntriedError("securityfs does not show the mode, and a test needs bpf") from None
    preflight.check_lockdown()
    return f"{mode or 'tried'}: BPF may read the kernel's memory"


def btf() -> str:
    if layout_from_btf():
        return f"{KERNEL_BTF} has all that is needed"
    state = "cannot be parsed" if os.path.exists(KERNEL_BTF) else "is missing"
    raise CheckFailedError(
        f"{KERNEL_BTF} {state}, so offsets are found by trial",
        "use a kernel with CONFIG_DEBUG_INFO_BTF, and have /sys mounted",
    )


def kernel_symbols() -> str:
    try:
        with open("/proc/kallsyms", "rb") as file:
            # Per-CPU symbols come first, and one of them really is at 0.
            is_named = any(int(line.split()[0], 16) for line in file.readlines(64 << 10))
    except OSError:
        cure = "use a kernel with CONFIG_KALLSYMS, and have /proc mounted"
        raise CheckFailedError("/proc/kallsyms cannot be read", cure) from None
    if is_named:
        return "/proc/kallsyms gives addresses"
    if procfs.kernel_setting("kptr_restrict") > 1:
        cure = "run sysctl kernel.kptr_restrict=1"
    else:
        cure = "run with sudo, or grant CAP_SYSLOG"
    raise CheckFailedError("/proc/kallsyms hides its addresses", cure)


def other_users() -> str:
    """Checks capabilities only, since the doctor must not touch other users' processes."""
    missing = [] if has_capability("CAP_SYS_PTRACE") else ["CAP_SYS_PTRACE"]
    if not any(map(has_capability, ("CAP_DAC_READ_SEARCH", "CAP_DAC_OVERRIDE"))):
        missing.append("CAP_DAC_READ_SEARCH")
    if names := " and ".join(missing):
        raise CheckFailedError(f"no {names}", f"run with sudo, or grant {names}")
    return "their mappings and files may be read"


def deleted_files() -> str:
    folder = "/proc/self/map_files"
    try:
        os.stat(f"{folder}/{os.listdir(folder)[0]}")
    except OSError:
        cure = "run with sudo, or grant CAP_CHECKPOINT_RESTORE"
        raise CheckFailedError(f"{folder} is not accessible", cure) from None
    return f"{folder} can open mapped files"


def cgroups() -> str:
    if mounts := cgroup_mounts():
        return f"v{2 if mounts[0].is_unified else 1} at {mounts[0].folder}"
    raise CheckFailedError("no hierarchy is mounted", "mount -t cgroup2 none /sys/fs/cgroup")


def temporary() -> str:
    for folder in filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp")):
        with suppress(OSError), tempfile.TemporaryFile(dir=folder):
            return f"{folder} can hold temporary files"
    raise CheckFailedError("no temporary folder can be written to", "set TMPDIR to one that can")


def _is_in_initial_namespace(kind: str) -> bool:
    with suppress(FileNotFoundError):  # a kernel that has none of this kind
        return os.stat(f"/proc/self/ns/{kind}").st_ino == _INITIAL_NAMESPACES[kind]
    return True


def _refusal(call: str, error: OSError) -> CheckFailedError:
    if has_seccomp_filter() and error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        cure = seccomp_remedy(call)
        if not has_capability("CAP_SYS_ADMIN"):
            cure += "; podman's and CRI-O's default profiles do so for CAP_SYS_ADMIN"
        cause = f"{call} is refused ({error.strerror}), and a seccomp filter is in force"
        return CheckFailedError(cause, cure)
    return CheckFailedError.from_message(preflight.explain_refusal(error))
