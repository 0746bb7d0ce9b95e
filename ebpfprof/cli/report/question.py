"""The options that `report` and `query` share: filters, views, the threshold and outputs."""

import re
from argparse import Action, ArgumentTypeError, Namespace
from typing import Any, NamedTuple

from ebpfprof.cli.arguments import Parser
from ebpfprof.errors import UsageError
from ebpfprof.report.labels import parse_matcher
from ebpfprof.session import values

EXCEEDED_STATUS = 3

_NO_LIMIT = 1 << 62
_DEFAULT_MIN_SHARE = 0.005
_VIEWS = ("lines", "tree", "callers", "source", "by", "labels")
_VIEW_OF_OPTION = {"inverted": "tree", "depth": "tree", "min_share": "tree", "source_dir": "source"}


class ReportOptions(NamedTuple):
    view: str  # "top", or one of _VIEWS
    topic: str  # the function or the label that the view is about
    focus: str | None
    ignore: str | None
    sample_type: str | None
    with_inlined: bool
    by_total: bool
    limit: int
    is_exact: bool
    is_inverted: bool
    max_depth: int
    min_share: float
    source_dirs: list[str]
    scale: str | None  # of the base: "total", "time" or "none"
    threshold: float | None
    outputs: list[str]

    @property
    def is_about_labels(self) -> bool:
        return self.view in ("by", "labels")

    def filter_text(self) -> str:
        pairs = (("--focus", self.focus), ("--ignore", self.ignore))
        return " ".join(f"{option} {pattern}" for option, pattern in pairs if pattern)


def question_of(parsed: Namespace, has_base: bool, base_options: str) -> ReportOptions:
    views = [view for view in _VIEWS if getattr(parsed, view)]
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
        topic=parsed.callers or parsed.source or parsed.by or "",
        focus=parsed.focus,
        ignore=parsed.ignore,
        sample_type=parsed.sample_type,
        with_inlined=not parsed.no_inline,
        by_total=parsed.sort == "total",
        limit=parsed.limit or _NO_LIMIT,
        is_exact=parsed.exact,
        is_inverted=bool(parsed.inverted),
        max_depth=parsed.depth or _NO_LIMIT,
        min_share=_DEFAULT_MIN_SHARE if parsed.min_share is None else parsed.min_share,
        source_dirs=parsed.source_dir or [],
        scale=parsed.diff_scale,
        threshold=parsed.fail_above,
        outputs=list(dict.fromkeys(parsed.output)),
    )


def add_question(parser: Parser) -> None:
    add = parser.add_argument_group("filters").add_argument
    add(
        "--focus",
        action=_OnePattern,
        type=_text,
        metavar="PATTERN",
        help="keep stacks with a function, source file or library that matches",
    )
    add("--ignore", action=_OnePattern, type=_text, metavar="PATTERN", help="drop such stacks")
    add(
        "--label",
        action="append",
        type=values.checked_by(parse_matcher),
        default=[],
        metavar="K=V",
        help="or K!=V; may be repeated, and all must hold",
    )
    add("--sample-type", metavar="NAME", help="what to weigh by, such as samples or alloc_space")
    add("--no-inline", action="store_true", help="count inlined calls as their callers")

    add = parser.add_argument_group("views (by default, the hottest functions)").add_argument
    add("--lines", action="store_true", help="the hottest source lines")
    add("--tree", action="store_true", help="the call tree")
    add(
        "--callers",
        "--callees",
        action=_OnePattern,
        type=_text,
        metavar="FUNCTION",
        help="who calls it, and whom it calls",
    )
    add(
        "--source",
        action=_OnePattern,
        type=_text,
        metavar="FUNCTION",
        help="its source, with each line's weight",
    )
    add("--by", type=_text, metavar="LABEL", help="rank its values")
    add("--labels", action="store_true", help="list the labels and their values")

    answer = parser.add_argument_group("the answer")
    add = answer.add_argument
    add("--sort", choices=("self", "total"), default="self", help="default: %(default)s")
    add("-n", "--limit", type=values.count, default=20, metavar="N", help="rows; 0 for all (20)")
    add("--exact", action="store_true", help="whole numbers in the profile's own unit")
    add("--inverted", action="store_true", default=None, help="grow the tree from the leaves")
    add("--depth", type=values.depth, metavar="N", help="of the tree")
    add("--min-share", type=_share, metavar="PERCENT", help="of a call in the tree (0.5%%)")
    add(
        "--source-dir",
        action="append",
        type=values.folder,
        metavar="DIR",
        help="holds the sources, wherever they were built; may be repeated",
    )
    parser.add_outputs("also write the profile", group=answer)

    add = parser.add_argument_group("against a base").add_argument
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


class _OnePattern(Action):
    """A second one would silently replace the first."""

    def __call__(self, _: object, parsed: Namespace, pattern: Any, option: Any = None) -> None:
        if getattr(parsed, self.dest):
            raise UsageError(f"give {' or '.join(self.option_strings)} once: 'a|b' matches either")
        setattr(parsed, self.dest, pattern)


def _text(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("it is empty: give a name")
    return text


def _share(text: str) -> float:
    match = re.fullmatch(r"\+?([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+) ?%?", text.strip())
    if not match:
        raise ArgumentTypeError(f"{text!r} is no percentage: give one such as 5% or 0.5")
    return float(match[1]) / 100
