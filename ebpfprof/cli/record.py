"""`ebpfprof record`: profile a target and write the files."""

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.cli import sampling
from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.cli.commands import COMMANDS
from ebpfprof.modes.registry import RECORD_MODES
from ebpfprof.session import values
from ebpfprof.session.signals import block_pause_signals

_EXAMPLES = """\
examples:
  ebpfprof --pid 1234 -d 30              a running process, for 30 seconds
  ebpfprof -F 999 -- make -j8            a command and all that it starts
  ebpfprof --all -d 10                   the whole system
  ebpfprof --pid 1234 -o stacks.folded   until Ctrl-C, as folded stacks
  ebpfprof --pid 1234 --mode heap        who allocates, and what is still held
  ebpfprof --pid 1234 --mode offcpu      where its threads wait
"""


def main(arguments: list[str]) -> int:
    block_pause_signals()
    parsed, request = sampling.parse_request(parser(), arguments)
    outputs = outputs_of(parsed, request.raw, needs_profile=request.raw is None)
    from ebpfprof.cli import results  # noqa: PLC0415 - not for --help
    from ebpfprof.cli.recorder import Recorder  # noqa: PLC0415

    recorder = Recorder(request, outputs, parsed.verbose)
    return recorder.run(lambda done: results.deliver(done.metadata, done.result, outputs))


def parser() -> Parser:
    defaults = CaptureOptions()
    parser = Parser(
        usage="ebpfprof [record] [OPTION]... (--pid N[,N] | --cgroup PATH | --all | -- COMMAND...)",
        description="Records whole stacks of unmodified programs, and writes a profile."
        "\n\ncommands, each with its own --help:"
        + "".join(f"\n  {name:12}{summary}" for name, summary in COMMANDS.items()),
        epilog=_EXAMPLES,
    )
    sampling.add_targets(parser)
    sampling.add_pausing(parser)
    sampling.add_frequency(parser)
    parser.add_profile_options()
    add = parser.add_argument
    add(
        "--raw",
        metavar="FILE",
        help="save the raw capture to FILE, for `ebpfprof replay`; without -o, skip unwinding",
    )
    parser.add_mode(RECORD_MODES)
    add(
        "--sample-bytes",
        type=values.sample_bytes,
        metavar="SIZE",
        help="with --mode heap, take a sample every SIZE allocated bytes on average; "
        f"1 takes every allocation (default {defaults.sample_bytes >> 10}K)",
    )
    add(
        "-e",
        "--event",
        choices=PERF_EVENTS,
        default=defaults.perf_event.name,
        metavar="NAME",
        help=f"the perf event to sample: {', '.join(PERF_EVENTS)} (default %(default)s)",
    )
    parser.add_capture_options()
    return parser
