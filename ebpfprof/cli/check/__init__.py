"""`ebpfprof check`: how well a file can be unwound."""

from ebpfprof.cli.arguments import Parser
from ebpfprof.session import values


def main(arguments: list[str]) -> int:
    parsed = parser().parse_args(arguments)
    from ebpfprof.cli.check.findings import show_findings  # noqa: PLC0415 - not for --help

    show_findings(parsed.binary, parsed.debug_dir, parsed.limit)
    return 0


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof check BINARY [OPTION]...",
        description="Says which unwind tables a file has, how much code each covers, and where\n"
        "one disagrees with the code. The file may be for any supported CPU.",
        epilog="examples:\n  ebpfprof check /usr/bin/xz\n  ebpfprof check /usr/bin/ls --limit 100",
    )
    parser.add_argument("binary", metavar="BINARY", help="a program or a shared library")
    parser.add_argument(
        "--limit",
        type=values.count,
        default=2000,
        metavar="N",
        help="compare at most N entries of each table with the code (default %(default)s)",
    )
    parser.add_debug_dirs()
    return parser
