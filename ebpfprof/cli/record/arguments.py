"""The arguments of `ebpfprof record`."""

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.cli import sampling
from ebpfprof.cli.arguments import Parser, outputs_of
from ebpfprof.cli.commands import COMMANDS
from ebpfprof.errors import UsageError
from ebpfprof.modes.registry import RECORD_MODES
from ebpfprof.session import values

_EXAMPLES = """\
examples:
  ebpfprof --pid 1234 -d 30              a running process, for 30 seconds
  ebpfprof -F 999 -- make -j8            a command and all that it starts
  ebpfprof --all -d 10                   the whole system
  ebpfprof --pid 1234 -o stacks.folded   until Ctrl-C, as folded stacks
  ebpfprof --pid 1234 --mode heap        who allocates, and what is still held
  ebpfprof --pid 1234 --mode offcpu      where its threads wait
"""


def parse(arguments: list[str]) -> sampling.Request:
    parsed, command = sampling.parse_with_command(parser(), arguments)
    if parsed.mode != "cpu" and not PERF_EVENTS[parsed.event].is_clock:
        raise UsageError(f"--event has no meaning with --mode {parsed.mode}: leave one out")
    if parsed.mode != "heap" and parsed.sample_bytes:
        raise UsageError("--sample-bytes is for heap profiles: add --mode heap")
    options = CaptureOptions(PERF_EVENTS[parsed.event], parsed.frequency, mode=parsed.mode)
    options = options._replace(sample_bytes=parsed.sample_bytes or options.sample_bytes)
    outputs = outputs_of(parsed, parsed.raw, needs_profile=parsed.raw is None)
    return sampling.request_of(parsed, command, options, outputs)._replace(raw=parsed.raw)


def parser() -> Parser:
    defaults = CaptureOptions()
    parser = Parser(
        usage="ebpfprof [record] [OPTION]... (--pid N[,N] | --cgroup PATH | --all | -- COMMAND...)",
        description="Records whole stacks of running programs, as they are, and writes a profile."
        "\n\ncommands, each with its own --help:"
        + "".join(f"\n  {name:12}{job}" for name, job in COMMANDS.items()),
        epilog=_EXAMPLES,
    )
    sampling.add_targets(parser)
    sampling.add_pausing(parser)
    sampling.add_frequency(parser)
    parser.add_profile_options()
    add = parser.add_argument
    add("--raw", metavar="FILE", help="save the capture; without -o, unwind nothing here")
    add(
        "--mode",
        choices=RECORD_MODES,
        default=defaults.mode,
        help="; ".join(f"{name}: {spec.summary}" for name, spec in RECORD_MODES.items())
        + " (default %(default)s)",
    )
    add(
        "--sample-bytes",
        type=values.sample_bytes,
        metavar="SIZE",
        help="for the heap, the mean bytes between samples; 1 takes every allocation "
        f"(default {defaults.sample_bytes >> 10}K)",
    )
    add(
        "-e",
        "--event",
        choices=PERF_EVENTS,
        default=defaults.perf_event.name,
        metavar="NAME",
        help=f"what to sample: {', '.join(PERF_EVENTS)} (default %(default)s)",
    )
    parser.add_capture_options()
    return parser
