"""The options that the recording commands share: the target, the duration and the rate."""

import math
from argparse import Namespace

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.commands import COMMANDS
from ebpfprof.errors import UsageError
from ebpfprof.session import values
from ebpfprof.session.request import RecordingRequest, make_request


def add_targets(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--pid",
        type=values.pids,
        action="extend",
        default=[],
        metavar="N[,N]",
        help="record running processes, with all their threads and children; may be repeated",
    )
    add(
        "--cgroup",
        type=values.cgroup,
        metavar="PATH",
        help="record a cgroup and those below it, such as a service's or a container's",
    )
    add("-a", "--all", action="store_true", help="record every process, and the kernel's threads")
    add("--user", metavar="NAME", help="run COMMAND as NAME (default: the user who ran sudo)")
    add("--no-children", action="store_true", help="leave out the children of --pid or COMMAND")
    add(
        "-d",
        "--duration",
        type=values.duration,
        default=math.inf,
        metavar="TIME",
        help="stop after TIME, such as 5, 200ms or 2m (default: at Ctrl-C or the target's exit)",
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
        help="take HZ samples a second on each busy CPU (default %(default)s)",
    )


def split_off_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words before `--` and those after it."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:split], arguments[split + 1 :]


def parse_request(parser: Parser, arguments: list[str]) -> tuple[Namespace, RecordingRequest]:
    options, command = split_off_command(arguments)
    parsed, unknown = parser.parse_known_args(options)
    if unknown:
        raise UsageError(_explain_unknown(unknown[0]))
    return parsed, make_request(command, vars(parsed))


def _explain_unknown(word: str) -> str:
    if word.startswith("-"):
        return f"unknown option {word}; --help lists them"
    if word.isdigit():
        return f"unexpected {word}; for a process write --pid {word}, and for several --pid N,N"
    from difflib import get_close_matches  # noqa: PLC0415 - rarely needed

    for near in get_close_matches(word, COMMANDS, 1, 0.8):
        return f"unexpected {word}; is it `ebpfprof {near}`? To record a command, put -- before it"
    return f"unexpected {word}; to record a command, put -- before it"
