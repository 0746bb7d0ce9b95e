"""The findings, for people and for programs."""

import json
import os
import platform
import shutil
import textwrap
from collections.abc import Iterator

from ebpfprof import __version__
from ebpfprof.cli.terminal import show
from ebpfprof.doctor.checks import CHECKS
from ebpfprof.doctor.runner import Examination, Finding, Verdict

FORMAT_VERSION = 1

_VERDICT_WIDTH = max(map(len, Verdict)) + 2
_MARGIN = _VERDICT_WIDTH + max(map(len, CHECKS)) + 2
_NARROWEST = 30


def as_text(examination: Examination) -> None:
    show(f"ebpfprof {__version__}, Python {platform.python_version()}", "")
    for finding in examination.run():
        show(*_lines(finding))
    show("", _conclusion(examination))


def as_json(examination: Examination) -> None:
    findings = [finding._asdict() for finding in examination.run()]
    document = {
        "version": FORMAT_VERSION,
        "ebpfprof": __version__,
        "python": platform.python_version(),
        "exit_status": examination.exit_status(),
        "findings": findings,
    }
    show(*json.dumps(document, indent=2).splitlines())


def _lines(finding: Finding) -> Iterator[str]:
    verdict = finding.verdict.upper() if finding.verdict is Verdict.FATAL else finding.verdict
    margin = f"{verdict:{_VERDICT_WIDTH}}{finding.check}"
    for label, text in (("", finding.found), ("cost: ", finding.cost), ("cure: ", finding.cure)):
        for line in _wrapped(label, text) if text else ():
            yield f"{margin:{_MARGIN}}{line}"
            margin = ""


def _wrapped(label: str, text: str) -> list[str]:
    """In a pipe each stays on one line, for grep."""
    if not os.isatty(1):
        return [label + text]
    width = max(shutil.get_terminal_size().columns - _MARGIN - 1, _NARROWEST)
    indent = " " * len(label)
    return textwrap.wrap(label + text, width, subsequent_indent=indent, break_on_hyphens=False)


def _conclusion(examination: Examination) -> str:
    if fatal := examination.having(Verdict.FATAL):
        return f"ebpfprof cannot record here. See the cure for: {', '.join(fatal)}."
    limited = ", ".join(examination.having(Verdict.LIMITED))
    if "sample" in examination.findings:
        return f"ebpfprof can record here{f', with limits: {limited}' if limited else ''}."
    unexamined = [name for name in examination.named if name not in examination.having(Verdict.OK)]
    return (
        f"Did not pass: {', '.join(unexamined)}."
        if unexamined
        else "All that was asked for has passed."
    )
