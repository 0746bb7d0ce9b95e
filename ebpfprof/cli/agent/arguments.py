"""The parser of `ebpfprof agent`. It leaves values as text, as the other layers give them."""

import argparse
from typing import Any

from ebpfprof.agent.options import OPTIONS
from ebpfprof.capture.options import LOADERS
from ebpfprof.cli.arguments import Parser

_EXAMPLES = """\
examples:
  ebpfprof agent --all                       keep two weeks in /var/lib/ebpfprof
  ebpfprof agent --all --push clickhouse://db:8123 --label env=prod --listen 7070
  ebpfprof agent --config /etc/ebpfprof.toml

Each option is also a key in the TOML file, and a variable such as EBPFPROF_CPU_BUDGET.
SIGHUP reloads; SIGTERM flushes and stops.
"""


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof agent [OPTION]... (--all | --cgroup PATH | --pid N[,N] | -- COMMAND...)",
        description="Profiles continuously, into a local store or to servers.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--config", metavar="FILE", help="TOML; or set EBPFPROF_CONFIG")
    for option in OPTIONS:
        flags = [*([f"-{option.letter}"] if option.letter else []), f"--{option.name}"]
        text = option.help + (f" (default {option.default})" if option.default else "")
        how: dict[str, Any] = {"action": "store_const", "const": True}
        if option.metavar:
            how = {"action": "append" if option.is_list else "store", "metavar": option.metavar}
        parser.add_argument(*flags, dest=option.name, help=text.replace("%", "%%"), **how)
    # It means the same as when recording.
    parser.add_argument(
        "--no-inline", dest="inline", action="store_const", const=False, help=argparse.SUPPRESS
    )
    parser.suggestions["loader"] = ("auto", *LOADERS)
    return parser
