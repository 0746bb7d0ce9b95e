"""The list of checks, and the runner that orders them and judges their results."""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from importlib import import_module
from typing import NamedTuple, Self

from ebpfprof.capture.options import LOADERS
from ebpfprof.errors import DEBUG_HINT, ProfilerError, is_debugging

_NAMED_CHECK_FAILED = 3  # an exit status


class Check(NamedTuple):
    """`module` has a function of the same name, which returns what it found or raises."""

    module: str
    cost: str = ""  # what a failure costs the user; if empty, a failure is fatal
    needs: tuple[str, ...] = ()  # it is skipped if one of these is fatal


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
    "sample": Check("recordings", needs=(*_ACCESS, "libbpf", "bcc")),
    "waits": Check("recordings", "--mode offcpu and wall do not work fully", ("sample",)),
    "uprobes": Check("recordings", "trace and --mode heap do not work", ("sample",)),
    "counters": Check(
        "recordings", "hardware events such as --event cycles do not work", ("sample",)
    ),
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


class CheckFailedError(Exception):
    def __init__(self, cause: str, cure: str, cost: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.cure = cure
        self.cost = cost  # overrides `Check.cost`

    @classmethod
    def from_message(cls, error: ProfilerError | str) -> Self:
        """Splits a message of the form "cause: remedy"."""
        cause, *cure = re.split("[:;] ", str(error), maxsplit=1)
        return cls(cause, "".join(cure) or DEBUG_HINT)


class UntriedError(Exception):
    """The check could not run. The message has whatever is known."""


class Verdict(StrEnum):
    OK = "ok"
    LIMITED = "limited"
    FATAL = "fatal"
    UNTRIED = "untried"


class Finding(NamedTuple):
    """The field names are the keys of `doctor --json`."""

    check: str
    verdict: Verdict
    found: str
    cost: str = ""
    cure: str = ""


class CheckRunner:
    def __init__(self, named: Sequence[str]) -> None:
        self.named = named
        self.findings: dict[str, Finding] = {}
        self._blockers: dict[str, set[str]] = {}  # per check, the fatal ones among it and its needs

    def run(self) -> Iterator[Finding]:
        """Yields each finding as soon as its verdict is final."""
        wanted = _with_needs(self.named or list(CHECKS))
        failed_loaders: list[str] = []
        for name in filter(wanted.__contains__, CHECKS):
            if self._is_needless(name):
                continue
            finding = self.findings[name] = self._run_check(name)
            if name in LOADERS and finding.verdict is Verdict.LIMITED and wanted >= set(LOADERS):
                failed_loaders.append(name)  # fatal only if the other loader fails too
                if failed_loaders == list(LOADERS):
                    self._make_fatal(failed_loaders)
                if name != LOADERS[-1]:
                    continue
            yield from map(self.findings.__getitem__, dict.fromkeys([*failed_loaders, name]))
            failed_loaders.clear()

    def with_verdict(self, verdict: Verdict) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.verdict is verdict]

    def exit_status(self) -> int:
        if self.with_verdict(Verdict.FATAL):
            return ProfilerError.exit_status
        return 0 if set(self.named) <= set(self.with_verdict(Verdict.OK)) else _NAMED_CHECK_FAILED

    def _run_check(self, name: str) -> Finding:
        check = CHECKS[name]
        blockers = set[str]().union(*(self._blockers.get(need, ()) for need in check.needs))
        self._blockers[name] = blockers
        if blockers:
            listed = " and ".join(filter(blockers.__contains__, CHECKS))
            return Finding(name, Verdict.UNTRIED, f"needs {listed}")
        try:
            return Finding(name, Verdict.OK, _call_check(name))
        except UntriedError as error:
            return Finding(name, Verdict.UNTRIED, str(error))
        except CheckFailedError as failure:
            if cost := failure.cost or check.cost:
                return Finding(name, Verdict.LIMITED, failure.cause, cost, failure.cure)
            blockers.add(name)
            return Finding(name, Verdict.FATAL, failure.cause, cure=failure.cure)

    def _is_needless(self, name: str) -> bool:
        """Either loader is enough, and the second is slow to try."""
        is_asked_for = not self.named or name in self.named
        return (
            name == "bcc"
            and not is_asked_for
            and "libbpf" not in self.with_verdict(Verdict.LIMITED)
        )

    def _make_fatal(self, names: list[str]) -> None:
        for name in names:
            self.findings[name] = self.findings[name]._replace(verdict=Verdict.FATAL, cost="")
            self._blockers[name].add(names[0])


class ProcessRunner(CheckRunner):
    """Examines one process instead of the host."""

    def __init__(self, pid: int) -> None:
        super().__init__(["stacks"])
        self._pid = pid

    def run(self) -> Iterator[Finding]:
        from ebpfprof.doctor.process import examine  # noqa: PLC0415 - it imports the pipeline

        for finding in examine(self._pid):
            self.findings[finding.check] = finding
            yield finding


def _with_needs(names: Sequence[str]) -> set[str]:
    return set(names).union(*(_with_needs(CHECKS[name].needs) for name in names))


def _call_check(name: str) -> str:
    """Turns any error, even an ImportError in a damaged install, into a failed check."""
    try:
        module = import_module(f"{__package__}.{CHECKS[name].module}")
        found: str = getattr(module, name.replace("-", "_"))()
    except (CheckFailedError, UntriedError):
        raise
    except ProfilerError as error:
        raise CheckFailedError.from_message(error) from None
    except ImportError as error:
        raise CheckFailedError(str(error), "reinstall ebpfprof with its dependencies") from None
    except Exception as error:
        if is_debugging():
            raise
        raise CheckFailedError(repr(error), DEBUG_HINT) from None
    return found
