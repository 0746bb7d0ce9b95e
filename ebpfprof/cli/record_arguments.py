"""The arguments of `ebpfprof record`."""

import math
from argparse import Namespace
from typing import NamedTuple

from ebpfprof.capture.options import MODES, CaptureOptions
from ebpfprof.capture.triggers import TRIGGERS
from ebpfprof.cli import values
from ebpfprof.cli.arguments import Outputs, Parser, outputs_of
from ebpfprof.cli.commands import COMMANDS
from ebpfprof.cli.signals import hold_pause_signals
from ebpfprof.errors import UsageError

_EXAMPLES = """\
examples:
  ebpfprof --pid 1234 -d 30              a running process, for 30 seconds
  ebpfprof -F 999 -- make -j8            a command and all that it starts
  ebpfprof --all -d 10                   the whole system
  ebpfprof --pid 1234 -o stacks.folded   until Ctrl-C, as folded stacks
  ebpfprof --pid 1234 --mode heap        who allocates, and what is still held
  ebpfprof --pid 1234 --mode offcpu      where its threads wait
"""


class Request(NamedTuple):
    pids: list[int]
    cgroup: str | None
    command: list[str]  # with none of these three, all is recorded
    options: CaptureOptions
    duration: float
    outputs: Outputs
    raw: str | None
    methods: frozenset[str]
    debug_dirs: list[str]
    with_lines: bool
    is_verbose: bool
    starts_paused: bool


def main(arguments: list[str]) -> int:
    hold_pause_signals()
    request = parse(arguments)
    from ebpfprof.cli.record import run  # noqa: PLC0415 - --help needs no pipeline

    return run(request)


def parse(arguments: list[str]) -> Request:
    parsed, command = parse_with_command(parser(), arguments)
    if parsed.mode != "cpu" and not TRIGGERS[parsed.event].is_clock:
        raise UsageError(f"--event has no meaning with --mode {parsed.mode}: leave one out")
    if parsed.mode != "heap" and parsed.sample_bytes:
        raise UsageError("--sample-bytes is for heap profiles: add --mode heap")
    options = CaptureOptions(TRIGGERS[parsed.event], parsed.frequency, mode=parsed.mode)
    options = options._replace(sample_bytes=parsed.sample_bytes or options.sample_bytes)
    outputs = outputs_of(parsed, parsed.raw, needs_profile=parsed.raw is None)
    return request_of(parsed, command, options, outputs)._replace(raw=parsed.raw)


def parse_with_command(parser: Parser, arguments: list[str]) -> tuple[Namespace, list[str]]:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parsed, strays = parser.parse_known_args(arguments[:split])
    command = arguments[split + 1 :]
    if strays:
        raise UsageError(_explain_stray(strays[0]))
    _check_target(parsed, command)
    return parsed, command


def request_of(
    parsed: Namespace, command: list[str], options: CaptureOptions, outputs: Outputs
) -> Request:
    return Request(
        pids=parsed.pid,
        cgroup=parsed.cgroup,
        command=command,
        options=options._replace(
            stack_limit=parsed.stack_limit,
            follow_children=not parsed.no_children,
            loader=parsed.loader,
            jit_maps=parsed.jit_maps,
            ask_dotnet=parsed.ask_dotnet,
        ),
        duration=parsed.duration,
        outputs=outputs,
        raw=None,
        methods=parsed.unwind,
        debug_dirs=parsed.debug_dir,
        with_lines=not parsed.no_inline,
        is_verbose=parsed.verbose,
        starts_paused=getattr(parsed, "paused", False),
    )


def _check_target(parsed: Namespace, command: list[str]) -> None:
    given = {
        "--pid": parsed.pid,
        "--cgroup": parsed.cgroup is not None,
        "--all": parsed.all,
        "a command": command,
    }
    match [name for name, is_given in given.items() if is_given]:
        case []:
            raise UsageError(
                "say what to record: --pid N, --cgroup PATH, --all or -- COMMAND; --help tells more"
            )
        case ["--cgroup" | "--all" as name, "a command"]:
            raise UsageError(f"give either {name} or a command, not both; -d limits the time")
        case [first, second, *_]:
            raise UsageError(f"give either {first} or {second}, not both")
        case ["--cgroup" | "--all" as name] if parsed.no_children:
            raise UsageError(f"--no-children has no meaning with {name}: leave it out")


def _explain_stray(word: str) -> str:
    if word.startswith("-"):
        return f"unknown option {word}; --help lists them"
    if word.isdigit():
        return f"unexpected {word}; for a process write --pid {word}, and for several --pid N,N"
    from difflib import get_close_matches  # noqa: PLC0415 - rarely needed

    for near in get_close_matches(word, COMMANDS, 1, 0.8):
        return f"unexpected {word}; is it `ebpfprof {near}`? To record a command, put -- before it"
    return f"unexpected {word}; to record a command, put -- before it"


def add_targets(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--pid",
        type=values.pids,
        action="extend",
        default=[],
        metavar="N[,N]",
        help="record running processes, with all their threads and children",
    )
    add(
        "--cgroup",
        type=values.cgroup,
        metavar="PATH",
        help="record a cgroup and those below it, such as a service's or a container's",
    )
    add("-a", "--all", action="store_true", help="record every process, and the kernel's threads")
    add("--no-children", action="store_true", help="leave out child processes")
    add(
        "-d",
        "--duration",
        type=values.duration,
        default=math.inf,
        metavar="TIME",
        help="such as 5, 200ms or 2m (default: until Ctrl-C or the target's exit)",
    )


def add_pausing(parser: Parser) -> None:
    parser.add_argument(
        "--paused",
        action="store_true",
        help="start paused; at any time SIGUSR2 resumes, and SIGUSR1 pauses",
    )


def parser() -> Parser:
    defaults = CaptureOptions()
    parser = Parser(
        usage="ebpfprof [record] [OPTION]... (--pid N[,N] | --cgroup PATH | --all | -- COMMAND...)",
        description="Records whole stacks of running programs, as they are, and writes a profile."
        "\n\ncommands, each with its own --help:"
        + "".join(f"\n  {name:12}{job}" for name, job in COMMANDS.items()),
        epilog=_EXAMPLES,
    )
    add_targets(parser)
    add_pausing(parser)
    add = parser.add_argument
    add(
        "-F",
        "--frequency",
        type=values.frequency,
        default=defaults.frequency,
        metavar="HZ",
        help="samples a second on each busy CPU (default %(default)s)",
    )
    parser.add_profile_options()
    add("--raw", metavar="FILE", help="save the capture; without -o, unwind nothing here")
    add(
        "--mode",
        choices=MODES,
        default=defaults.mode,
        help="time on the CPU, off it or both, or allocated memory (default %(default)s)",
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
        choices=TRIGGERS,
        default=defaults.trigger.name,
        metavar="NAME",
        help=f"what to sample: {', '.join(TRIGGERS)} (default %(default)s)",
    )
    parser.add_capture_options()
    return parser
