"""`ebpfprof query`: report on the windows that agents have recorded."""

import re
import time
from argparse import Namespace
from contextlib import closing
from functools import partial

from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.report import add_report_options, check_outputs, print_report, report_options
from ebpfprof.cli.terminal import log
from ebpfprof.errors import UsageError
from ebpfprof.query import times
from ebpfprof.report.labels import parse_matcher
from ebpfprof.session import values
from ebpfprof.store.layout import DEFAULT_FOLDER
from ebpfprof.store.window import KINDS, WindowSelection

_LABEL_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_SERVER_OPTIONS = ("user", "password_file", "ca_file", "cert_file", "key_file")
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


def main(arguments: list[str]) -> int:
    now_ns = time.time_ns()
    parsed, unknown = parser(now_ns).parse_known_args(arguments)
    if unknown:  # its value may be a secret
        raise UsageError(f"unknown argument {unknown[0].partition('=')[0]}: see query --help")
    selection, base = _selections(parsed, now_ns)
    _check_label_names(parsed)
    options = report_options(parsed, base is not None, "--diff-since or --diff-label")
    server_options = {name: getattr(parsed, name) for name in _SERVER_OPTIONS}
    _check_source(parsed, server_options)
    check_outputs(parsed.output, is_difference=base is not None)
    from ebpfprof.query import dataset, sources  # noqa: PLC0415 - not for --help

    if parsed.url is None:
        source = sources.open_store(DEFAULT_FOLDER if parsed.store is None else parsed.store, log)
    else:
        source = sources.open_server(parsed.url, server_options)
    with closing(source):
        sides = dataset.query_datasets(options, source, selection, base, parsed.debug_dir, log)
        return print_report(*sides, parsed.output)


def parser(now_ns: int | None = None) -> Parser:
    parser = Parser(
        usage="ebpfprof query [--store DIR | --from URL] [OPTION]...",
        description="Sums, ranks and compares what `ebpfprof agent` has recorded.",
        epilog=_EXAMPLES,
    )
    now_ns = now_ns or time.time_ns()
    start, end = partial(times.parse_start, now_ns=now_ns), partial(times.parse_time, now_ns=now_ns)

    add = parser.add_argument_group("source").add_argument
    add("--store", metavar="DIR", help=f"an agent's store (default {DEFAULT_FOLDER})")
    add("--from", dest="url", metavar="URL", help="clickhouse[+https]://HOST[:PORT][/DATABASE]")
    add("--user", metavar="NAME", help="the user on that server")
    add("--password-file", metavar="FILE", help="holds the password; or set EBPFPROF_PASSWORD")
    add("--ca-file", metavar="FILE", help="trust this authority for TLS")
    add("--cert-file", metavar="FILE", help="a client certificate for TLS")
    add("--key-file", metavar="FILE", help="the certificate's key, if that is in another file")

    add = parser.add_argument_group("selection").add_argument
    add("--since", type=start, metavar="T", help="the start (default: an hour before --until)")
    add("--until", type=end, metavar="T", help="the end (default: now)")
    add("--mode", choices=KINDS, default="cpu", help="the kind of window (default %(default)s)")

    add = parser.add_argument_group("base to compare with").add_argument
    add("--diff-since", type=start, metavar="T", help="its start; by default it is equally long")
    add("--diff-until", type=end, metavar="T", help="its end; by default it is equally long")
    add(
        "--diff-label",
        action="append",
        type=values.checked_by(parse_matcher),
        default=[],
        metavar="K=V",
        help="replaces any --label for K in the base",
    )
    add_report_options(parser)
    return parser


def _selections(parsed: Namespace, now_ns: int) -> tuple[WindowSelection, WindowSelection | None]:
    """Returns the selection and its base, which inherits the length and the other labels."""
    span = times.main_range(parsed.since, parsed.until, now_ns)
    selection = WindowSelection(parsed.mode, *span, tuple(parsed.label))
    if parsed.diff_since is None and parsed.diff_until is None and not parsed.diff_label:
        return selection, None
    replaced = {matcher.name for matcher in parsed.diff_label}
    kept = [matcher for matcher in parsed.label if matcher.name not in replaced]
    base_span = times.base_range(parsed.diff_since, parsed.diff_until, span)
    return selection, WindowSelection(parsed.mode, *base_span, (*kept, *parsed.diff_label))


def _check_label_names(parsed: Namespace) -> None:
    for matcher in (*parsed.label, *parsed.diff_label):
        if not re.fullmatch(_LABEL_NAME, matcher.name):
            raise UsageError(f"invalid label {str(matcher)!r}: expected NAME=VALUE or NAME!=VALUE")
    if parsed.by and not re.fullmatch(_LABEL_NAME, parsed.by):
        raise UsageError(f"--by: invalid value {parsed.by!r}: expected a label such as service")


def _check_source(parsed: Namespace, server_options: dict[str, str | None]) -> None:
    if parsed.url is None:
        if given := [name for name, value in server_options.items() if value is not None]:
            raise UsageError(f"--{given[0].replace('_', '-')} is for a server: add --from URL")
        if parsed.store and "://" in parsed.store:
            raise UsageError("--store takes a folder: give a URL to --from")
    elif parsed.store is not None:
        raise UsageError("give either --store or --from, not both")
    elif parsed.debug_dir:
        raise UsageError("ClickHouse keeps no addresses to name: give --debug-dir to the agents")
