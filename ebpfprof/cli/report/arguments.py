"""The arguments of `ebpfprof report`."""

import os
from typing import NamedTuple

from ebpfprof.cli.arguments import DEFAULT_OUTPUT, Parser
from ebpfprof.cli.report.question import ReportOptions, add_question, question_of
from ebpfprof.errors import UsageError
from ebpfprof.report.labels import Matcher

_EXAMPLES = """\
PATTERN is a regular expression. FUNCTION is a whole name, or else a pattern.

examples:
  ebpfprof report profile.pb.gz                     the hottest functions
  ebpfprof report profile.pb.gz --tree --focus parse
  ebpfprof report profile.pb.gz --callers parse
  ebpfprof report profile.pb.gz --source parse --source-dir .
  ebpfprof report before.pb.gz after.pb.gz -o both.folded
  ebpfprof report after.pb.gz --diff before.pb.gz --fail-above 5%
"""


class Request(NamedTuple):
    paths: list[str]
    base_paths: list[str]
    matchers: list[Matcher]
    debug_dirs: list[str]
    question: ReportOptions


def parse(arguments: list[str]) -> Request:
    options = parser()
    parsed, strays = options.parse_known_args(arguments)
    for stray in strays:
        if stray.startswith("-") and stray != "-":
            raise UsageError(f"unknown argument {stray}: see report --help")
    paths = [*parsed.files, *strays]
    if strays:  # they are files that follow an option, and have put off the settling of `-o -`
        options.parse_known_args([], parsed)
    if not paths and not os.path.exists(DEFAULT_OUTPUT):
        raise UsageError(f"there is no {DEFAULT_OUTPUT} here: name a file, or - for standard input")
    paths = paths or [DEFAULT_OUTPUT]
    inputs = [*paths, *parsed.diff]
    if inputs.count("-") > 1:
        raise UsageError("standard input can be read only once: give - once")
    real = {os.path.realpath(path) for path in inputs if path != "-"}
    for path in parsed.output:
        if os.path.realpath(path) in real:
            raise UsageError(f"{path} would overwrite a profile being read; give another name")
    question = question_of(parsed, bool(parsed.diff), "--diff BASE")
    return Request(paths, parsed.diff, parsed.label, parsed.debug_dir, question)


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof report [FILE]... [--diff BASE] [OPTION]...",
        description="Ranks, compares, merges and converts profiles, whoever made them.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help=f"pprof, folded or gperftools'; - is standard input (default {DEFAULT_OUTPUT})",
    )
    parser.add_argument(
        "--diff",
        action="append",
        default=[],
        metavar="BASE",
        help="show what grew and shrank since this profile; may be repeated",
    )
    parser.add_debug_dirs()
    add_question(parser)
    return parser
