"""The arguments of `ebpfprof trace`."""

from functools import partial
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.cli.sampling import (
    Request,
    add_pausing,
    add_targets,
    parse_with_command,
    request_of,
)
from ebpfprof.errors import UsageError
from ebpfprof.session import values
from ebpfprof.uprobes.planning import patterns, signatures

TIMELINE_ENDING = ".trace.json"

_EXAMPLES = """\
examples:
  ebpfprof trace --func 'parse_*' -- ./program input
  ebpfprof trace --func 'libssl:SSL_*' --pid 1234 -d 10 -o calls.trace.json
  ebpfprof trace --func libc:open --args str,hex --result int --log - -- ls
  ebpfprof trace --func 'Server::*' --list --pid 1234
"""


class TraceRequest(NamedTuple):
    recording: Request
    patterns: list[patterns.Pattern]
    arguments: list[signatures.Signature]
    results: list[signatures.Signature]
    depth: int
    least_ns: int
    log: str | None
    timelines: list[str]
    only_lists: bool


def parse(arguments: list[str]) -> TraceRequest:
    parsed, command = parse_with_command(parser(), arguments)
    if not parsed.func:
        raise UsageError("say what to trace: --func NAME, or a glob such as --func 'parse_*'")
    if parsed.list and not (parsed.pid or command):
        raise UsageError("--list needs --pid N or -- COMMAND")
    log = "/dev/stdout" if parsed.log == "-" else parsed.log
    outputs = outputs_of(parsed, log, needs_profile=True)
    timelines = [path for path in outputs.profiles if path.lower().endswith(TIMELINE_ENDING)]
    if (parsed.args or parsed.result) and log is None and not timelines:
        raise UsageError("arguments and results show only in a log: add --log FILE, or --log -")
    outputs = outputs._replace(profiles=[p for p in outputs.profiles if p not in timelines])
    return TraceRequest(
        recording=request_of(parsed, command, CaptureOptions(mode="trace"), outputs),
        patterns=list(dict.fromkeys(parsed.func)),
        arguments=parsed.args,
        results=parsed.result,
        depth=parsed.depth,
        least_ns=round(parsed.min_duration * 1e9),
        log=log,
        timelines=timelines,
        only_lists=parsed.list,
    )


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof trace --func PATTERN... [OPTION]... (--pid N[,N] | -- COMMAND...)",
        description="Counts and times every call of chosen functions, in programs as they are.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add(
        "-f",
        "--func",
        type=values.checked_by(patterns.parse),
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="[LIBRARY:]GLOB, over plain or demangled names",
    )
    add("--list", action="store_true", help="show the matches, and trace nothing")
    add_targets(parser)
    add_pausing(parser)
    add("--log", metavar="FILE", help="write each thread's calls, nested; - is standard output")
    add(
        "--args",
        type=values.checked_by(partial(signatures.parse, most=signatures.MAX_ARGUMENTS)),
        action="append",
        default=[],
        metavar="[GLOB=]TYPE,...",
        help=f"log arguments, each as one of {', '.join(signatures.TYPES)}",
    )
    add(
        "--result",
        type=values.checked_by(partial(signatures.parse, most=1)),
        action="append",
        default=[],
        metavar="[GLOB=]TYPE",
        help="log what is returned",
    )
    add("--depth", type=values.depth, default=1 << 30, metavar="N", help="leave out deeper calls")
    add(
        "--min-duration",
        type=values.least_duration,
        default=0,
        metavar="TIME",
        help="leave out calls that take less, such as 50us or 2ms",
    )
    parser.add_profile_options(more_endings=[TIMELINE_ENDING])
    parser.add_capture_options()
    return parser
