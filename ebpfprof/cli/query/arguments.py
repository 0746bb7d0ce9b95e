"""The arguments of `ebpfprof query`."""

import re
import time
from argparse import ArgumentTypeError, Namespace
from functools import partial
from typing import NamedTuple

from ebpfprof.cli import values
from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.query import times
from ebpfprof.errors import UsageError
from ebpfprof.fleet.source import Matcher, Selection
from ebpfprof.fleet.store.layout import DEFAULT_FOLDER, HOUR_NS
from ebpfprof.fleet.window import KINDS
from ebpfprof.profile.formats import FORMATS

_LABEL_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_EXAMPLES = """\
T is a time ago (90s, 30m, 2h, 7d), or an ISO 8601 time, which is local unless it has a zone.

examples:
  ebpfprof query                                    the last hour's hottest functions
  ebpfprof query --since 1d --by service            who used the CPU
  ebpfprof query --since 22:00 --until 06:00 --label service=redis -o night.pb.gz
  ebpfprof query --since 1h --diff-since 25h        what has changed since yesterday
  ebpfprof query --from clickhouse://db --label host=canary --diff-label host=web1
"""


class Remote(NamedTuple):
    url: str
    user: str | None
    password_file: str | None
    ca_file: str | None
    cert_file: str | None
    key_file: str | None


class Request(NamedTuple):
    source: str | Remote  # a store's folder, or a server
    selection: Selection
    base: Selection | None
    scales_by_time: bool
    lists_labels: bool
    by_label: str | None
    by_total: bool
    limit: int
    outputs: list[str]


def parse(arguments: list[str]) -> Request:
    now_ns = time.time_ns()
    parsed, strays = _parser(now_ns).parse_known_args(arguments)
    if strays:
        # What follows an unknown option may be a secret.
        raise UsageError(f"unknown argument {strays[0].partition('=')[0]}: see query --help")
    until_ns = now_ns if parsed.until is None else parsed.until
    since_ns = times.clamped(until_ns - HOUR_NS) if parsed.since is None else parsed.since
    selection = _checked(Selection(parsed.mode, since_ns, until_ns, tuple(parsed.label)), "--")
    base = _base_of(parsed, selection)
    if parsed.labels and (base or parsed.by):
        raise UsageError("--labels lists all labels; to rank or compare one, give --by NAME alone")
    if parsed.diff_scale and not base:
        raise UsageError("--diff-scale needs a base: add --diff-since or --diff-label")
    return Request(
        source=_source_of(parsed),
        selection=selection,
        base=base,
        scales_by_time=parsed.diff_scale == "time",
        lists_labels=parsed.labels,
        by_label=parsed.by,
        by_total=parsed.sort == "total",
        limit=parsed.limit or 1 << 62,
        outputs=list(dict.fromkeys(parsed.output)),
    )


def _source_of(parsed: Namespace) -> str | Remote:
    remote = Remote(*(getattr(parsed, field) for field in Remote._fields))
    if parsed.url is not None:
        if parsed.store is not None:
            raise UsageError("give either --store or --from, not both")
        return remote
    for field, value in remote._asdict().items():
        if value is not None:
            raise UsageError(f"--{field.replace('_', '-')} is for a server: add --from URL")
    if parsed.store and "://" in parsed.store:
        raise UsageError("--store takes a folder: give a URL to --from")
    return DEFAULT_FOLDER if parsed.store is None else str(parsed.store)


def _base_of(parsed: Namespace, selection: Selection) -> Selection | None:
    """What the options leave open is as in the selection: the length, and the other labels."""
    since_ns, until_ns = parsed.diff_since, parsed.diff_until
    if since_ns is None and until_ns is None:
        if not parsed.diff_label:
            return None
        since_ns = selection.since_ns
    length_ns = selection.until_ns - selection.since_ns
    if until_ns is None:
        until_ns = times.clamped(since_ns + length_ns)
    if since_ns is None:
        since_ns = times.clamped(until_ns - length_ns)
    replaced = {matcher.name for matcher in parsed.diff_label}
    kept = [matcher for matcher in selection.matchers if matcher.name not in replaced]
    base = Selection(selection.kind, since_ns, until_ns, (*kept, *parsed.diff_label))
    return _checked(base, "--diff-")


def _checked(selection: Selection, prefix: str) -> Selection:
    if selection.since_ns >= selection.until_ns:
        raise UsageError(
            f"the range {times.range_text(selection.since_ns, selection.until_ns)} is empty: "
            f"{prefix}since must be earlier than {prefix}until"
        )
    return selection


def _matcher(text: str) -> Matcher:
    match = re.fullmatch(rf"\s*({_LABEL_NAME})\s*(!=|==?)\s*(.*?)\s*", text, re.DOTALL)
    if not match:
        raise ArgumentTypeError(f"{text!r} is no label: write NAME=VALUE or NAME!=VALUE")
    name, operator, value = match.groups()
    if value.startswith("~"):
        raise ArgumentTypeError(f"{text!r}: patterns are not supported; give the whole value")
    is_quoted = len(value) > 1 and value[0] == value[-1] == '"'  # as in Prometheus
    return Matcher(name, value[1:-1] if is_quoted else value, operator == "!=")


def _label_name(text: str) -> str:
    if not re.fullmatch(_LABEL_NAME, text):
        raise ArgumentTypeError(f"{text!r} is no label's name: give one such as service")
    return text


def _parser(now_ns: int) -> Parser:
    parser = Parser(
        usage="ebpfprof query [--store DIR | --from URL] [OPTION]...",
        description="Sums, ranks and compares what `ebpfprof agent` has recorded.",
        epilog=_EXAMPLES,
    )
    moment = partial(times.moment, now_ns=now_ns)

    add = parser.add_argument_group("where from").add_argument
    add("--store", metavar="DIR", help=f"an agent's store (default {DEFAULT_FOLDER})")
    add("--from", dest="url", metavar="URL", help="clickhouse[+https]://HOST[:PORT][/DATABASE]")
    add("--user", metavar="NAME", help="on that server")
    add("--password-file", metavar="FILE", help="holds the password; or set EBPFPROF_PASSWORD")
    add("--ca-file", metavar="FILE", help="trust this authority for TLS")
    add("--cert-file", metavar="FILE", help="a client certificate for TLS")
    add("--key-file", metavar="FILE", help="its key, if that is in another file")

    add = parser.add_argument_group("which samples").add_argument
    add("--since", type=moment, metavar="T", help="default: an hour before --until")
    add("--until", type=moment, metavar="T", help="default: now")
    add_matcher = partial(add, action="append", type=_matcher, default=[], metavar="K=V")
    add_matcher("--label", help="or K!=V; may be repeated, and all must hold")
    add("--mode", choices=KINDS, default=KINDS[0], help="default: %(default)s")

    add = parser.add_argument_group("compared with which, the base").add_argument
    add("--diff-since", type=moment, metavar="T", help="alone, starts a range of the same length")
    add("--diff-until", type=moment, metavar="T", help="alone, ends one")
    add_matcher = partial(add, action="append", type=_matcher, default=[], metavar="K=V")
    add_matcher("--diff-label", help="in place of any --label for K")
    add(
        "--diff-scale",
        choices=("total", "time"),
        help="scale the base to the same total (the default), or to the same recorded time",
    )

    add = parser.add_argument_group("the answer").add_argument
    add("--by", type=_label_name, metavar="LABEL", help="rank its values, instead of functions")
    add("--labels", action="store_true", help="list the labels and their values")
    add("--sort", choices=("self", "total"), default="self", help="default: %(default)s")
    add("-n", "--limit", type=values.count, default=20, metavar="N", help="rows; 0 for all (20)")
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help=f"also write the profile; ends in {', '.join(FORMATS)}; may be repeated",
    )
    return parser
