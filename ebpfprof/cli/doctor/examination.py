"""Runs the checks, and judges what they find."""

import os
from collections.abc import Iterator, Sequence
from enum import StrEnum
from importlib import import_module
from typing import NamedTuple

from ebpfprof.capture.options import LOADERS
from ebpfprof.cli.doctor.checks import CHECKS, TroubleError, UntriedError
from ebpfprof.errors import ProfilerError

_NAMED_CHECK_FAILED = 3


class Verdict(StrEnum):
    OK = "ok"
    LIMITED = "limited"
    FATAL = "fatal"
    UNTRIED = "untried"


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    found: str
    cost: str = ""
    cure: str = ""


class Examination:
    def __init__(self, named: Sequence[str]) -> None:
        self.named = named
        self.findings: dict[str, Finding] = {}
        self._obstacles: dict[str, set[str]] = {}  # the fatal checks at or behind each one

    def run(self) -> Iterator[Finding]:
        """Yields each finding as soon as it is certain."""
        wanted = _with_needs(self.named or list(CHECKS))
        failed_loaders: list[str] = []
        for name in filter(wanted.__contains__, CHECKS):
            if self._is_needless(name):
                continue
            finding = self.findings[name] = self._examine(name)
            if name in LOADERS and finding.verdict is Verdict.LIMITED and wanted >= set(LOADERS):
                failed_loaders.append(name)  # how bad that is depends on the next
                if failed_loaders == list(LOADERS):
                    self._make_fatal(failed_loaders)
                if name != LOADERS[-1]:
                    continue
            yield from map(self.findings.__getitem__, dict.fromkeys([*failed_loaders, name]))
            failed_loaders.clear()

    def having(self, verdict: Verdict) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.verdict is verdict]

    def exit_status(self) -> int:
        if self.having(Verdict.FATAL):
            return ProfilerError.exit_status
        return 0 if set(self.named) <= set(self.having(Verdict.OK)) else _NAMED_CHECK_FAILED

    def _examine(self, name: str) -> Finding:
        check = CHECKS[name]
        obstacles = set[str]().union(*(self._obstacles.get(need, ()) for need in check.needs))
        self._obstacles[name] = obstacles
        if obstacles:
            listed = " and ".join(filter(obstacles.__contains__, CHECKS))
            return Finding(name, Verdict.UNTRIED, f"needs {listed}")
        try:
            return Finding(name, Verdict.OK, _try(name))
        except UntriedError as error:
            return Finding(name, Verdict.UNTRIED, str(error))
        except TroubleError as trouble:
            if cost := trouble.cost or check.cost:
                return Finding(name, Verdict.LIMITED, trouble.cause, cost, trouble.cure)
            obstacles.add(name)
            return Finding(name, Verdict.FATAL, trouble.cause, cure=trouble.cure)

    def _is_needless(self, name: str) -> bool:
        """Either loader is enough, and the second is slow to try."""
        is_asked_for = not self.named or name in self.named
        return name == "bcc" and not is_asked_for and "libbpf" not in self.having(Verdict.LIMITED)

    def _make_fatal(self, names: list[str]) -> None:
        for name in names:
            self.findings[name] = self.findings[name]._replace(verdict=Verdict.FATAL, cost="")
            self._obstacles[name].add(names[0])


def _with_needs(names: Sequence[str]) -> set[str]:
    return set(names).union(*(_with_needs(CHECKS[name].needs) for name in names))


def _try(name: str) -> str:
    """Whatever goes wrong, even an import in a damaged install, is that check's finding."""
    try:
        module = import_module(f"{__package__}.{CHECKS[name].module}")
        found: str = getattr(module, name.replace("-", "_"))()
    except (TroubleError, UntriedError):
        raise
    except ProfilerError as error:
        raise TroubleError.of(error) from None
    except ImportError as error:
        raise TroubleError(str(error), "reinstall ebpfprof with its dependencies") from None
    except Exception as error:
        if os.environ.get("EBPFPROF_DEBUG"):
            raise
        raise TroubleError(repr(error), "EBPFPROF_DEBUG=1 gives details for a report") from None
    return found
