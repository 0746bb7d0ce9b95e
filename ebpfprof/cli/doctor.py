"""`ebpfprof doctor`: check that this host can run ebpfprof."""

import os
import sys
from collections.abc import Iterator

from ebpfprof import __version__
from ebpfprof.cli.arguments import Parser, terminal_columns
from ebpfprof.cli.terminal import show
from ebpfprof.doctor.checks import CHECKS, CheckRunner, Finding, ProcessRunner, Verdict
from ebpfprof.errors import UsageError
from ebpfprof.session import values

_JSON_VERSION = 1
_PYTHON_VERSION = sys.version.split()[0]
_VERDICT_WIDTH = max(map(len, Verdict)) + 2
_MARGIN = _VERDICT_WIDTH + max(map(len, CHECKS)) + 2
_MIN_TEXT_WIDTH = 30
_EPILOG = """\
examples:
  sudo ebpfprof doctor                   run all checks, and show how to fix each failure
  sudo ebpfprof doctor uprobes           can this host trace?
  sudo ebpfprof doctor --pid 1234        will this process's stacks be complete?
  sudo ebpfprof doctor --json            for a script, or a bug report

exit status:
  0  recording works, though features may be missing
  1  something fatal was found
  3  nothing fatal, but a CHECK that you named, or the process, did not pass
"""


def main(arguments: list[str]) -> int:
    parsed = parser().parse_intermixed_args(arguments)
    for name in parsed.checks:
        if name not in CHECKS:
            raise UsageError(f"there is no check {name}: choose from {', '.join(CHECKS)}")
    if parsed.pid and parsed.checks:
        raise UsageError("--pid examines a process, and a CHECK the host: give only one of them")
    runner = ProcessRunner(parsed.pid) if parsed.pid else CheckRunner(parsed.checks)
    (_show_json if parsed.json else _show_text)(runner)
    return runner.exit_status()


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof doctor [CHECK]... [--pid N] [--json]",
        description="Checks each prerequisite, profiles a child of its own, and shows how to fix\n"
        "each failure. It changes nothing, and looks at no other process without --pid.",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "checks",
        nargs="*",
        metavar="CHECK",
        help=f"run only these checks and those that they depend on: {', '.join(CHECKS)}",
    )
    parser.add_argument(
        "--pid",
        type=values.pid,
        metavar="N",
        help="instead, record this process for a second, and say which runtimes it has and "
        "what its stacks will show",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.suggestions["checks"] = CHECKS
    return parser


def _show_json(runner: CheckRunner) -> None:
    import json  # noqa: PLC0415 - not for --help

    findings = [finding._asdict() for finding in runner.run()]
    document = {
        "version": _JSON_VERSION,
        "ebpfprof": __version__,
        "python": _PYTHON_VERSION,
        "exit_status": runner.exit_status(),
        "findings": findings,
    }
    show(*json.dumps(document, indent=2).splitlines())


def _show_text(runner: CheckRunner) -> None:
    show(f"ebpfprof {__version__}, Python {_PYTHON_VERSION}", "")
    for finding in runner.run():
        show(*_lines(finding))
    show("", _conclusion(runner))


def _lines(finding: Finding) -> Iterator[str]:
    verdict = finding.verdict.upper() if finding.verdict is Verdict.FATAL else finding.verdict
    margin = f"{verdict:{_VERDICT_WIDTH}}{finding.check}"
    for label, text in (("", finding.found), ("cost: ", finding.cost), ("cure: ", finding.cure)):
        for line in _wrapped(label, text) if text else ():
            yield f"{margin:{_MARGIN}}{line}"
            margin = ""


def _wrapped(label: str, text: str) -> list[str]:
    """Wraps only on a terminal, so that grep sees whole lines."""
    if not os.isatty(1):
        return [label + text]
    import textwrap  # noqa: PLC0415 - only for a terminal

    width = max(terminal_columns() - _MARGIN - 1, _MIN_TEXT_WIDTH)
    indent = " " * len(label)
    return textwrap.wrap(label + text, width, subsequent_indent=indent, break_on_hyphens=False)


def _conclusion(runner: CheckRunner) -> str:
    if fatal := runner.with_verdict(Verdict.FATAL):
        return f"ebpfprof cannot record here. See the cure for: {', '.join(fatal)}."
    if "sample" in runner.findings:
        limited = ", ".join(runner.with_verdict(Verdict.LIMITED))
        return f"ebpfprof can record here{f', with limits: {limited}' if limited else ''}."
    if failed := [name for name in runner.named if name not in runner.with_verdict(Verdict.OK)]:
        return f"Did not pass: {', '.join(failed)}."
    return "All that was asked for has passed."
