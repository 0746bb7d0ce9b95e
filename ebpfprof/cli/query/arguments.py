"""The arguments of `ebpfprof query`."""

import re
import time
from argparse import Namespace
from functools import partial
from typing import NamedTuple

from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.report.question import ReportOptions, add_question, question_of
from ebpfprof.errors import UsageError
from ebpfprof.query import times
from ebpfprof.report.labels import parse_matcher
from ebpfprof.session import values
from ebpfprof.store.layout import DEFAULT_FOLDER, HOUR_NS
from ebpfprof.store.window import KINDS, WindowSelection

_LABEL_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_EXAMPLES = """\
T is a time ago (90s, 30m, 2h, 7d), or an ISO 8601 time, which is local unless it has a zone.

examples:
  ebpfprof query                                    the last hour's hottest functions
  ebpfprof query --since 1d --by service            who used the CPU
  ebpfprof query --since 22:00 --until 06:00 --label service=redis -o night.pb.gz
  ebpfprof query --label service=redis --tree --focus malloc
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
    selection: WindowSelection
    base: WindowSelection | None
    debug_dirs: list[str]
    question: ReportOptions


def parse(arguments: list[str]) -> Request:
    now_ns = time.time_ns()
    parsed, strays = parser(now_ns).parse_known_args(arguments)
    if strays:
        # What follows an unknown option may be a secret.
        raise UsageError(f"unknown argument {strays[0].partition('=')[0]}: see query --help")
    until_ns = now_ns if parsed.until is None else parsed.until
    since_ns = parsed.since(until_ns) if parsed.since else times.clamped(until_ns - HOUR_NS)
    selection = _checked(
        WindowSelection(parsed.mode, since_ns, until_ns, tuple(parsed.label)), "--"
    )
    base = _base_of(parsed, selection)
    _check_label_names(parsed)
    question = question_of(parsed, base is not None, "--diff-since or --diff-label")
    return Request(_source_of(parsed), selection, base, parsed.debug_dir, question)


def _source_of(parsed: Namespace) -> str | Remote:
    remote = Remote(*(getattr(parsed, field) for field in Remote._fields))
    if parsed.url is not None:
        if parsed.store is not None:
            raise UsageError("give either --store or --from, not both")
        if parsed.debug_dir:
            raise UsageError(
                "ClickHouse keeps no addresses to name: give --debug-dir to the agents"
            )
        return remote
    for field, value in remote._asdict().items():
        if value is not None:
            raise UsageError(f"--{field.replace('_', '-')} is for a server: add --from URL")
    if parsed.store and "://" in parsed.store:
        raise UsageError("--store takes a folder: give a URL to --from")
    return DEFAULT_FOLDER if parsed.store is None else str(parsed.store)


def _base_of(parsed: Namespace, selection: WindowSelection) -> WindowSelection | None:
    """What the options leave open is as in the selection: the length, and the other labels."""
    until_ns = parsed.diff_until
    since_ns = parsed.diff_since and parsed.diff_since(until_ns)
    if since_ns is None and until_ns is None:
        if not parsed.diff_label:
            return None
        since_ns = selection.since_ns
    length_ns = selection.until_ns - selection.since_ns
    if until_ns is None:
        until_ns = times.clamped(since_ns + length_ns)
    if since_ns is None:
        since_ns = times.clamped(until_ns - length_ns)
    replaced = {each.name for each in parsed.diff_label}
    kept = [each for each in selection.matchers if each.name not in replaced]
    base = WindowSelection(selection.kind, since_ns, until_ns, (*kept, *parsed.diff_label))
    return _checked(base, "--diff-")


def _checked(selection: WindowSelection, prefix: str) -> WindowSelection:
    if selection.since_ns >= selection.until_ns:
        raise UsageError(
            f"the range {times.range_text(selection.since_ns, selection.until_ns)} is empty: "
            f"{prefix}since must be earlier than {prefix}until"
        )
    return selection


def _check_label_names(parsed: Namespace) -> None:
    for each in (*parsed.label, *parsed.diff_label):
        if not re.fullmatch(_LABEL_NAME, each.name):
            raise UsageError(f"{str(each)!r} is no label: write NAME=VALUE or NAME!=VALUE")
    if parsed.by and not re.fullmatch(_LABEL_NAME, parsed.by):
        raise UsageError(f"--by: {parsed.by!r} is no label's name: give one such as service")


def parser(now_ns: int | None = None) -> Parser:
    parser = Parser(
        usage="ebpfprof query [--store DIR | --from URL] [OPTION]...",
        description="Sums, ranks and compares what `ebpfprof agent` has recorded.",
        epilog=_EXAMPLES,
    )
    now_ns = now_ns or time.time_ns()
    start, moment = partial(times.start, now_ns=now_ns), partial(times.moment, now_ns=now_ns)

    add = parser.add_argument_group("where from").add_argument
    add("--store", metavar="DIR", help=f"an agent's store (default {DEFAULT_FOLDER})")
    add("--from", dest="url", metavar="URL", help="clickhouse[+https]://HOST[:PORT][/DATABASE]")
    add("--user", metavar="NAME", help="on that server")
    add("--password-file", metavar="FILE", help="holds the password; or set EBPFPROF_PASSWORD")
    add("--ca-file", metavar="FILE", help="trust this authority for TLS")
    add("--cert-file", metavar="FILE", help="a client certificate for TLS")
    add("--key-file", metavar="FILE", help="its key, if that is in another file")

    add = parser.add_argument_group("which samples").add_argument
    add("--since", type=start, metavar="T", help="default: an hour before --until")
    add("--until", type=moment, metavar="T", help="default: now")
    add("--mode", choices=KINDS, default=KINDS[0], help="default: %(default)s")

    add = parser.add_argument_group("compared with which, the base").add_argument
    add("--diff-since", type=start, metavar="T", help="alone, starts a range of the same length")
    add("--diff-until", type=moment, metavar="T", help="alone, ends one")
    add(
        "--diff-label",
        action="append",
        type=values.checked_by(parse_matcher),
        default=[],
        metavar="K=V",
        help="in place of any --label for K",
    )
    parser.add_debug_dirs()
    add_question(parser)
    return parser
