"""The arguments of `ebpfprof top`."""

from argparse import Namespace
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli import sampling
from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.errors import UsageError
from ebpfprof.session import values

FUNCTION_ORDERS = ("self", "total", "name", "file")

_SHORTEST_INTERVAL_S = 0.1
_MAX_RECENT_WINDOWS = 120
_RECENT_S = 5
_EXAMPLES = """\
examples:
  ebpfprof top --all                     what burns CPU now; ? lists the keys
  ebpfprof top --pid 1234 --sort total   a process, by time with callees
  ebpfprof top --pid 1234 --mode offcpu  where its threads wait
  ebpfprof top -- make -j8               a command and all that it starts
  ebpfprof top --all -i 10 -d 1h > log   a plain table every ten seconds
"""


class Request(NamedTuple):
    recording: sampling.Request
    interval_s: float
    recent_windows: int | None  # None leaves it to the display
    order: str
    words: str
    is_cumulative: bool
    is_plain: bool
    lines: int

    def windows_on_screen(self) -> int:
        return self.recent_windows or max(round(_RECENT_S / self.interval_s), 1)


def parse(arguments: list[str]) -> Request:
    parsed, command = sampling.parse_with_command(parser(), arguments)
    if parsed.interval < _SHORTEST_INTERVAL_S:
        raise UsageError(f"-i is too short: give {_SHORTEST_INTERVAL_S * 1000:.0f}ms or more")
    options = CaptureOptions(frequency=parsed.frequency, mode=parsed.mode)
    outputs = outputs_of(parsed, None, needs_profile=False)
    return Request(
        sampling.request_of(parsed, command, options, outputs),
        parsed.interval,
        _recent_windows(parsed),
        parsed.sort,
        parsed.filter,
        parsed.cumulative,
        parsed.plain,
        parsed.lines,
    )


def _recent_windows(parsed: Namespace) -> int | None:
    if parsed.recent is None:
        return None
    if parsed.recent > _MAX_RECENT_WINDOWS * parsed.interval:
        raise UsageError(
            f"--recent may span {_MAX_RECENT_WINDOWS} intervals: raise -i, or use --cumulative"
        )
    return max(round(float(parsed.recent / parsed.interval)), 1)


def parser() -> Parser:
    defaults = CaptureOptions()
    parser = Parser(
        usage="ebpfprof top [OPTION]... (--pid N[,N] | --cgroup PATH | --all | -- COMMAND...)",
        description="Shows the hottest functions and processes, live. In a pipe it prints tables.",
        epilog=_EXAMPLES,
    )
    sampling.add_targets(parser)
    sampling.add_frequency(parser)
    add = parser.add_argument
    add(
        "--mode",
        choices=("cpu", "offcpu"),
        default=defaults.mode,
        help="time on the CPU, or off it (default %(default)s)",
    )
    add(
        "-i",
        "--interval",
        type=values.duration,
        default=1.0,
        metavar="TIME",
        help="between updates (default 1s)",
    )
    add(
        "--recent",
        type=values.duration,
        metavar="TIME",
        help=f"how far back the figures reach (default {_RECENT_S}s; in tables, one interval)",
    )
    add("--cumulative", action="store_true", help="show all since the start instead")
    add("--sort", choices=FUNCTION_ORDERS, default="self", help="(default %(default)s)")
    add(
        "--filter",
        default="",
        metavar="WORDS",
        help="only functions whose name or file holds every word, and no !word",
    )
    add("--plain", action="store_true", help="print tables, even on a terminal")
    add(
        "-n",
        "--lines",
        type=values.count,
        default=15,
        metavar="N",
        help="functions in each table; 0 is all (default %(default)s)",
    )
    parser.add_outputs("write the whole profile at the end")
    parser.add_unwind_options()
    add(
        "--inline",
        dest="no_inline",
        action="store_false",
        help="read lines, and native code's inlined frames; updates then wait for it",
    )
    parser.add_capture_options()
    parser.set_defaults(stats=None, no_inline=True)
    return parser
