"""`ebpfprof report`: rank, compare and convert saved profiles. `query` shares its options."""

import os
import re
from argparse import Action, Namespace
from typing import TYPE_CHECKING, Any

from ebpfprof.cli.arguments import DEFAULT_OUTPUT, Outputs, Parser
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError, UsageError
from ebpfprof.profile.formats import format_of
from ebpfprof.report.labels import parse_matcher
from ebpfprof.report.options import EXCEEDED_STATUS, NO_LIMIT, VIEWS, ReportOptions
from ebpfprof.session import values

if TYPE_CHECKING:
    from ebpfprof.report.dataset import Dataset

_DEFAULT_MIN_SHARE = 0.005
_VIEW_OF_OPTION = {"inverted": "tree", "depth": "tree", "min_share": "tree", "source_dir": "source"}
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


def main(arguments: list[str]) -> int:
    parsed, paths = _parse(arguments)
    options = report_options(parsed, bool(parsed.diff), "--diff BASE")
    check_outputs(parsed.output, is_difference=bool(parsed.diff))
    from ebpfprof.report.files import load_datasets  # noqa: PLC0415 - not for --help

    now, base = load_datasets(options, paths, parsed.diff, parsed.label, parsed.debug_dir, log)
    return print_report(now, base, parsed.output)


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof report [FILE]... [--diff BASE] [OPTION]...",
        description="Ranks, compares, merges and converts profiles from any profiler.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    formats = "pprof, folded stacks or gperftools"
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help=f"{formats}; - is standard input (default {DEFAULT_OUTPUT})",
    )
    add(
        "--diff",
        action="append",
        default=[],
        metavar="BASE",
        help="show what grew and shrank since this profile; may be repeated",
    )
    add_report_options(parser)
    return parser


def add_report_options(parser: Parser) -> None:
    parser.add_debug_dirs()
    pattern: dict[str, Any] = {"action": _OnePattern, "type": _name, "metavar": "PATTERN"}
    function: dict[str, Any] = pattern | {"metavar": "FUNCTION"}

    add = parser.add_argument_group("filters").add_argument
    add("--focus", **pattern, help="keep stacks with a matching function, source file or library")
    add("--ignore", **pattern, help="drop stacks with a matching function, source file or library")
    add(
        "--label",
        action="append",
        type=values.checked_by(parse_matcher),
        default=[],
        metavar="K=V",
        help="keep samples with this label, or without it (K!=V); may be repeated",
    )
    add("--sample-type", metavar="NAME", help="the value to report, such as samples or alloc_space")
    add("--no-inline", action="store_true", help="count inlined calls as their callers")

    add = parser.add_argument_group("views (by default, the hottest functions)").add_argument
    add("--lines", action="store_true", help="the hottest source lines")
    add("--tree", action="store_true", help="the call tree")
    add("--callers", "--callees", **function, help="a function's callers and callees")
    add("--source", **function, help="a function's source, with each line's weight")
    add("--by", type=_name, metavar="LABEL", help="rank a label's values")
    add("--labels", action="store_true", help="list the labels and their values")

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--sort", choices=("self", "total"), default="self", help="by which weight (default self)")
    add("-n", "--limit", type=values.count, default=20, metavar="N", help="rows; 0 for all (20)")
    add("--exact", action="store_true", help="whole numbers in the profile's own unit")
    add("--inverted", action="store_true", default=None, help="start the tree at the leaves")
    add("--depth", type=values.depth, metavar="N", help="the tree's maximum depth")
    add("--min-share", type=_share, metavar="PERCENT", help="hide lighter calls in a tree (0.5%%)")
    add(
        "--source-dir",
        action="append",
        type=values.folder,
        metavar="DIR",
        help="look for source files in DIR; may be repeated",
    )
    parser.add_outputs("also write the profile", group=output)

    add = parser.add_argument_group("comparison with a base").add_argument
    add(
        "--diff-scale",
        choices=("total", "time", "none"),
        help="scale the base to the same total, to the same recorded time, or not "
        "(default: time if both sides are spans of time, else none)",
    )
    add(
        "--fail-above",
        type=_share,
        metavar="PERCENT",
        help=f"exit with {EXCEEDED_STATUS} if anything grew by more than this share of the base",
    )


def report_options(parsed: Namespace, has_base: bool, base_options: str) -> ReportOptions:
    """`base_options` names the options that give a base, for messages."""
    views = [view for view in VIEWS if getattr(parsed, view)]
    if parsed.labels and (has_base or parsed.by):
        raise UsageError("--labels lists all labels; to rank or compare one, give --by NAME alone")
    if len(views) > 1:
        raise UsageError(f"--{views[0]} and --{views[1]} are two views: give one at a time")
    for name, view in _VIEW_OF_OPTION.items():
        if getattr(parsed, name) is not None and view not in views:
            raise UsageError(f"--{name.replace('_', '-')} is for another view: add --{view}")
    for name in ("diff_scale", "fail_above"):
        if getattr(parsed, name) is not None and not has_base:
            raise UsageError(f"--{name.replace('_', '-')} needs a base: add {base_options}")
    return ReportOptions(
        view=views[0] if views else "top",
        view_argument=parsed.callers or parsed.source or parsed.by or "",
        focus=parsed.focus,
        ignore=parsed.ignore,
        sample_type=parsed.sample_type,
        with_inlined=not parsed.no_inline,
        by_total=parsed.sort == "total",
        limit=parsed.limit or NO_LIMIT,
        is_exact=parsed.exact,
        is_inverted=bool(parsed.inverted),
        max_depth=parsed.depth or NO_LIMIT,
        min_share=_DEFAULT_MIN_SHARE if parsed.min_share is None else parsed.min_share,
        source_dirs=parsed.source_dir or [],
        scale=parsed.diff_scale,
        threshold=parsed.fail_above,
    )


def check_outputs(paths: list[str], is_difference: bool) -> None:
    if not paths:
        return
    from ebpfprof.cli import output_files  # noqa: PLC0415 - not for --help

    for path in paths:
        if is_difference and format_of(path) == "folded":
            raise UsageError(f"{path} cannot hold a difference: end it in .pb.gz, .html or .svg")
    output_files.check(Outputs(paths, None))


def print_report(now: "Dataset", base: "Dataset | None", paths: list[str]) -> int:
    """Prints the report, writes its profile to `paths`, and returns the exit status."""
    from ebpfprof.report.comparison import make_report  # noqa: PLC0415 - not for --help

    report, status = make_report(now, base), 0
    show(*report.lines())
    for path in dict.fromkeys(paths):
        from ebpfprof.cli import output_files  # noqa: PLC0415 - not for --help

        if output_files.write(path, report.encode(path)):
            log(output_files.how_to_open(path))
        else:
            status = ProfilerError.exit_status
    report.check_threshold()
    return status


def _parse(arguments: list[str]) -> tuple[Namespace, list[str]]:
    """Returns the options and the profiles to read."""
    options = parser()
    parsed, extra = options.parse_known_args(arguments)
    for word in extra:
        if word.startswith("-") and word != "-":
            raise UsageError(f"unknown argument {word}: see report --help")
    paths = [*parsed.files, *extra]
    if extra:  # files after an option; the parser resolves `-o -` only if nothing is left over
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
    return parsed, paths


class _OnePattern(Action):
    """Refuses a second pattern, and explains how to match several."""

    def __call__(self, _: object, parsed: Namespace, pattern: Any, option: Any = None) -> None:
        if getattr(parsed, self.dest):
            raise UsageError(f"give {' or '.join(self.option_strings)} once: 'a|b' matches either")
        setattr(parsed, self.dest, pattern)


def _name(text: str) -> str:
    if not text.strip():
        raise values.invalid(text, "a name")
    return text


def _share(text: str) -> float:
    match = re.fullmatch(r"\+?([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+) ?%?", text.strip())
    if not match:
        raise values.invalid(text, "a percentage such as 5% or 0.5")
    return float(match[1]) / 100
