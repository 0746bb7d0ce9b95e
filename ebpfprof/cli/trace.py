"""`ebpfprof trace`: count and time the calls of chosen functions."""

from functools import partial

from ebpfprof.cli import sampling
from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.errors import UsageError
from ebpfprof.session import values
from ebpfprof.session.signals import block_pause_signals
from ebpfprof.uprobes.planning import patterns

_TIMELINE_ENDING = ".trace.json"
_EXAMPLES = """\
examples:
  ebpfprof trace --func 'parse_*' -- ./program input
  ebpfprof trace --func 'libssl:SSL_*' --pid 1234 -d 10 -o calls.trace.json
  ebpfprof trace --func libc:open --args str,hex --result int --log - -- ls
  ebpfprof trace --func 'Server::*' --list --pid 1234
"""


def main(arguments: list[str]) -> int:
    block_pause_signals()
    parsed, request = sampling.parse_request(parser(), arguments)
    if not parsed.func:
        raise UsageError("nothing to trace: give --func NAME, or a glob such as --func 'parse_*'")
    if parsed.list and not (request.pids or request.command):
        raise UsageError("--list needs --pid N or -- COMMAND")
    if parsed.log == "-":
        parsed.log = "/dev/stdout"
    outputs = outputs_of(parsed, parsed.log, needs_profile=True)
    parsed.timelines = [p for p in outputs.profiles if p.lower().endswith(_TIMELINE_ENDING)]
    if (parsed.args or parsed.result) and parsed.log is None and not parsed.timelines:
        raise UsageError("arguments and results show only in a log: add --log FILE, or --log -")
    profiles = [path for path in outputs.profiles if path not in parsed.timelines]
    from ebpfprof.cli.tracer import run_trace  # noqa: PLC0415 - not for --help

    return run_trace(parsed, request, outputs._replace(profiles=profiles))


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof trace --func PATTERN... [OPTION]... (--pid N[,N] | -- COMMAND...)",
        description="Counts and times every call of chosen functions, in unmodified programs.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add(
        "-f",
        "--func",
        type=values.checked_by(patterns.parse_pattern),
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="trace the functions that match [LIBRARY:]GLOB, by plain or demangled name; "
        "may be repeated",
    )
    add("--list", action="store_true", help="list the matching functions instead of tracing them")
    sampling.add_targets(parser)
    sampling.add_pausing(parser)
    add(
        "--log",
        metavar="FILE",
        help="write each thread's nested calls to FILE; - is standard output",
    )
    add(
        "--args",
        type=values.checked_by(partial(patterns.parse_signature, most=patterns.MAX_ARGUMENTS)),
        action="append",
        default=[],
        metavar="[GLOB=]TYPE,...",
        help="log the arguments of all traced functions, or of those that match GLOB; "
        f"TYPE is one of {', '.join(patterns.VALUE_TYPES)}",
    )
    add(
        "--result",
        type=values.checked_by(partial(patterns.parse_signature, most=1)),
        action="append",
        default=[],
        metavar="[GLOB=]TYPE",
        help="log the return value, with GLOB and TYPE as for --args",
    )
    add(
        "--depth",
        type=values.depth,
        default=1 << 30,
        metavar="N",
        help="leave out calls that are nested deeper than N traced calls",
    )
    add(
        "--min-duration",
        type=values.least_duration,
        default=0,
        metavar="TIME",
        help="leave out calls that take less than TIME, such as 50us or 2ms",
    )
    parser.add_profile_options(more_endings=[_TIMELINE_ENDING])
    parser.add_capture_options()
    parser.set_defaults(mode="trace")
    return parser
