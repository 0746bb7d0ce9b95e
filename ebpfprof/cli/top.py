"""`ebpfprof top`: the hottest functions and processes, live."""

from ebpfprof.cli import sampling
from ebpfprof.cli.arguments import Outputs, Parser, outputs_of
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.modes.registry import MODES
from ebpfprof.session import values
from ebpfprof.top.options import DEFAULT_RECENT_S, FUNCTION_ORDERS, TopOptions

_MIN_INTERVAL_S = 0.1
_MAX_RECENT_INTERVALS = 120
_EXAMPLES = """\
examples:
  ebpfprof top --all                     what uses the CPU now; ? lists the keys
  ebpfprof top --pid 1234 --sort total   a process, by time with callees
  ebpfprof top --pid 1234 --mode offcpu  where its threads wait
  ebpfprof top -- make -j8               a command and all that it starts
  ebpfprof top --all -i 10 -d 1h > log   a plain table every ten seconds
"""


def main(arguments: list[str]) -> int:
    options, outputs = parse(arguments)
    from ebpfprof.cli import output_files  # noqa: PLC0415 - not for --help
    from ebpfprof.top.app import Top  # noqa: PLC0415

    output_files.check(outputs)
    with Top(options, log) as top:
        try:
            top.run()
        finally:
            profile = top.state.live.profile() if outputs.profiles else None
            written = output_files.save_profile(profile, outputs.profiles) if profile else []
            log(*map(output_files.how_to_open, dict.fromkeys(top.state.saved + written)))
        status = 0 if written == outputs.profiles else ProfilerError.exit_status
        return top.finish(lambda lines: show(*lines)) or status


def parse(arguments: list[str]) -> tuple[TopOptions, Outputs]:
    parsed, request = sampling.parse_request(parser(), arguments)
    if parsed.interval < _MIN_INTERVAL_S:
        raise UsageError(f"-i is too short: give {_MIN_INTERVAL_S * 1000:.0f}ms or more")
    if (parsed.recent or 0) > _MAX_RECENT_INTERVALS * parsed.interval:
        raise UsageError(
            f"--recent may span {_MAX_RECENT_INTERVALS} intervals: raise -i, or use --cumulative"
        )
    options = TopOptions(
        request=request,
        interval_s=parsed.interval,
        recent_s=parsed.recent,
        order=parsed.sort,
        filter_words=parsed.filter,
        is_cumulative=parsed.cumulative,
        is_plain=parsed.plain,
        max_functions=parsed.lines,
        is_verbose=parsed.verbose,
    )
    return options, outputs_of(parsed, None, needs_profile=False)


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof top [OPTION]... (--pid N[,N] | --cgroup PATH | --all | -- COMMAND...)",
        description="Shows the hottest functions and processes, live. In a pipe it prints tables.",
        epilog=_EXAMPLES,
    )
    sampling.add_targets(parser)
    sampling.add_frequency(parser)
    parser.add_mode({name: spec for name, spec in MODES.items() if spec.windowed_mode})
    add = parser.add_argument
    add(
        "-i",
        "--interval",
        type=values.duration,
        default=1.0,
        metavar="TIME",
        help="the time between updates (default 1s)",
    )
    add(
        "--recent",
        type=values.duration,
        metavar="TIME",
        help=f"show the samples of the last TIME (default {DEFAULT_RECENT_S}s; "
        "in plain tables, one interval)",
    )
    add("--cumulative", action="store_true", help="show all samples since the start")
    add(
        "--sort",
        choices=FUNCTION_ORDERS,
        default="self",
        help="the column by which to sort functions (default %(default)s)",
    )
    add(
        "--filter",
        default="",
        metavar="WORDS",
        help="show only functions whose name or file contains every word; !word excludes",
    )
    add("--plain", action="store_true", help="print plain tables, even on a terminal")
    add(
        "-n",
        "--lines",
        type=values.count,
        default=15,
        metavar="N",
        help="print N functions in each plain table; 0 prints all (default %(default)s)",
    )
    parser.add_outputs("write the whole profile to FILE at the end")
    parser.add_unwind_options()
    add(
        "--inline",
        dest="no_inline",
        action="store_false",
        help="read source lines and inlined frames, which can delay updates (default: --no-inline)",
    )
    parser.add_capture_options()
    parser.set_defaults(stats=None, no_inline=True)
    return parser
