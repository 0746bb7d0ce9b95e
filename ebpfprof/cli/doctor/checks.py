"""What is tried, in order, and what each failure costs."""

import re
from typing import NamedTuple, Self

from ebpfprof.errors import ProfilerError


class Check(NamedTuple):
    """Its function is named as it is. That returns what it found, or raises `TroubleError`."""

    module: str
    cost: str = ""  # of a failure; without one, a failure is fatal
    needs: tuple[str, ...] = ()  # the checks that must have found nothing fatal


_ACCESS = ("bpf", "perf-events", "system-calls", "lockdown")

CHECKS = {
    "kernel": Check("host"),
    "proc": Check("host"),
    "privileges": Check("host", needs=("proc",)),
    "bpf": Check("host", needs=("kernel", "privileges")),
    "perf-events": Check("host", needs=("kernel", "privileges")),
    "system-calls": Check("host", needs=("kernel", "privileges")),
    "lockdown": Check("host"),
    "btf": Check("host", "stacks may end at another tool's uretprobe", ("kernel",)),
    "libbpf": Check("loaders", "bcc compiles at each start, which costs five times as much"),
    "bcc": Check("loaders", "--loader bcc, the fallback for libbpf, does not work"),
    "sample": Check("trials", needs=(*_ACCESS, "libbpf", "bcc")),
    "waits": Check("trials", "--mode offcpu and wall do not work fully", ("sample",)),
    "uprobes": Check("trials", "trace and --mode heap do not work", ("sample",)),
    "counters": Check("trials", "--event cycles and its like do not work", ("sample",)),
    "kernel-symbols": Check("host", "kernel functions have no names"),
    "other-users": Check("host", "other users' processes cannot be recorded in full", ("proc",)),
    "deleted-files": Check("host", "stacks end in libraries that were replaced", ("proc",)),
    "cgroups": Check("host", "--cgroup does not work", ("proc",)),
    "temporary": Check("host", "bcc does not start, and large debug sections are not read"),
    "compiled": Check("install", "unwinding takes more CPU time"),
    "capstone": Check("install", "stacks end in code that has no unwind table"),
    "demangler": Check("install", "C++ and Rust names stay mangled"),
    "zstd": Check("install", "debug information that is compressed with zstd is not read"),
    "pprof": Check("install", "report, the store and pushing do not work"),
}


class TroubleError(Exception):
    def __init__(self, cause: str, cure: str, cost: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.cure = cure
        self.cost = cost  # in place of the check's own

    @classmethod
    def of(cls, error: ProfilerError | str) -> Self:
        """From a message that names the cause and then the cure."""
        cause, *cure = re.split("[:;] ", str(error), maxsplit=1)
        return cls(cause, "".join(cure) or "EBPFPROF_DEBUG=1 gives details for a report")


class UntriedError(Exception):
    """Says what is known all the same."""
