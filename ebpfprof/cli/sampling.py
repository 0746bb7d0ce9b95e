"""The arguments that the sampling commands share: the target, the time and the rate."""

import math
from argparse import Namespace
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli.arguments import Outputs, Parser
from ebpfprof.cli.commands import COMMANDS
from ebpfprof.errors import UsageError
from ebpfprof.session.request import check_single_target
from ebpfprof.session import values


class Request(NamedTuple):
    pids: list[int]
    cgroup: str | None
    command: list[str]  # with none of these three, all is recorded
    user: str | None  # of the command
    options: CaptureOptions
    duration: float
    outputs: Outputs
    raw: str | None
    methods: frozenset[str]
    debug_dirs: list[str]
    with_lines: bool
    is_verbose: bool
    starts_paused: bool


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
    add("--user", metavar="NAME", help="run COMMAND as NAME (default: the user who ran sudo)")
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


def add_frequency(parser: Parser) -> None:
    parser.add_argument(
        "-F",
        "--frequency",
        type=values.frequency,
        default=CaptureOptions().frequency,
        metavar="HZ",
        help="samples a second on each busy CPU (default %(default)s)",
    )


def split_off_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:split], arguments[split + 1 :]


def parse_with_command(parser: Parser, arguments: list[str]) -> tuple[Namespace, list[str]]:
    options, command = split_off_command(arguments)
    parsed, strays = parser.parse_known_args(options)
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
        user=parsed.user,
        options=options._replace(
            stack_limit=parsed.stack_limit,
            ring_size=parsed.ring_size,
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
        case names:
            check_single_target(names, parsed.no_children)
    if parsed.user is not None and not command:
        raise UsageError("--user is for a command, and selects no processes: leave it out")


def _explain_stray(word: str) -> str:
    if word.startswith("-"):
        return f"unknown option {word}; --help lists them"
    if word.isdigit():
        return f"unexpected {word}; for a process write --pid {word}, and for several --pid N,N"
    from difflib import get_close_matches  # noqa: PLC0415 - rarely needed

    for near in get_close_matches(word, COMMANDS, 1, 0.8):
        return f"unexpected {word}; is it `ebpfprof {near}`? To record a command, put -- before it"
    return f"unexpected {word}; to record a command, put -- before it"


from ebpfprof.session.request import check_single_target as refuse_conflicts  # FORWARD  # noqa  # fmt: skip  # isort: skip
