"""`ebpfprof doctor`: try all that ebpfprof needs of this host."""

from ebpfprof.cli.arguments import Parser
from ebpfprof.doctor.checks import CHECKS
from ebpfprof.errors import UsageError

_EPILOG = """\
examples:
  sudo ebpfprof doctor                   everything, with the cure for each failure
  sudo ebpfprof doctor uprobes           can this host trace?
  sudo ebpfprof doctor --json            for a script, or a bug report

exit status:
  0  recording works, though features may be missing
  1  something fatal was found
  3  nothing fatal, but a CHECK that you named did not pass
"""


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof doctor [CHECK]... [--json]",
        description="Tries each prerequisite, profiles a child of its own, and gives the cure\n"
        "for each failure. It changes nothing, and looks at no other process.",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "checks",
        nargs="*",
        metavar="CHECK",
        help=f"only these, and what they need: {', '.join(CHECKS)}",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.suggestions["checks"] = CHECKS
    return parser


def main(arguments: list[str]) -> int:
    parsed = parser().parse_intermixed_args(arguments)
    for name in parsed.checks:
        if name not in CHECKS:
            raise UsageError(f"there is no check {name}: choose from {', '.join(CHECKS)}")
    from ebpfprof.doctor import runner  # noqa: PLC0415 - --help needs neither

    examined = runner.Examination(parsed.checks)
    (telling.as_json if parsed.json else telling.as_text)(examined)
    return examined.exit_status()
