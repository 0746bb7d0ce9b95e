"""`ebpfprof agent`: profile continuously."""

import argparse
import logging
import os
from collections.abc import Mapping
from typing import Any

from ebpfprof.agent import config
from ebpfprof.agent.options import OPTIONS
from ebpfprof.agent.settings import AgentSettings
from ebpfprof.capture.options import LOADERS
from ebpfprof.cli import terminal
from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.sampling import split_off_command
from ebpfprof.errors import UsageError
from ebpfprof.session.signals import AgentSignals

_EXAMPLES = """\
examples:
  ebpfprof agent --all                       keep two weeks in /var/lib/ebpfprof
  ebpfprof agent --all --push clickhouse://db:8123 --label env=prod --listen 7070
  ebpfprof agent --config /etc/ebpfprof.toml

Each option is also a key in the TOML file, and a variable such as EBPFPROF_CPU_BUDGET.
SIGHUP reloads; SIGTERM flushes and stops.
"""

_log = logging.getLogger("ebpfprof")


def main(arguments: list[str]) -> int:
    signals = AgentSignals()  # first, so that an early SIGHUP does not kill us
    settings = read_settings(arguments, os.environ)
    _start_logging()
    for warning in config.unknown_variables(os.environ):
        _log.warning("%s", warning)
    from ebpfprof.agent.run import run  # noqa: PLC0415 - --help needs no pipeline

    return run(settings, signals, lambda: read_settings(arguments, os.environ))


def parser() -> Parser:
    """Leaves values as text: `agent.config` parses them, wherever they come from."""
    parser = Parser(
        usage="ebpfprof agent [OPTION]... (--all | --cgroup PATH | --pid N[,N] | -- COMMAND...)",
        description="Profiles continuously, into a local store or to servers.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file; or set EBPFPROF_CONFIG")
    for option in OPTIONS:
        flags = [*([f"-{option.letter}"] if option.letter else []), f"--{option.name}"]
        text = option.help + (f" (default {option.default})" if option.default else "")
        how: dict[str, Any] = {"action": "store_const", "const": True}
        if option.metavar:
            how = {"action": "append" if option.is_list else "store", "metavar": option.metavar}
        parser.add_argument(*flags, dest=option.name, help=text.replace("%", "%%"), **how)
    # The default here, but accepted because `record` has it.
    parser.add_argument(
        "--no-inline", dest="inline", action="store_const", const=False, help=argparse.SUPPRESS
    )
    parser.suggestions["loader"] = ("auto", *LOADERS)
    return parser


def read_settings(arguments: list[str], environment: Mapping[str, str]) -> AgentSettings:
    flags, command = split_off_command(arguments)
    parsed, unknown = parser().parse_known_args(flags)
    if unknown:
        flag = unknown[0].partition("=")[0]  # its value may be a secret
        if flag.removeprefix("--") in config.SECRET_KEYS:
            raise UsageError(f"anyone can read a command line: use {flag}-file instead of {flag}")
        raise UsageError(config.unknown_name("option", flag, [f"--{o.name}" for o in OPTIONS]))
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    path = given.pop("config", None)
    return config.load_settings(given, command, environment, path)


class _TerminalHandler(logging.Handler):
    """Writes each record as one line, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        terminal.warn(self.format(record))


def _start_logging() -> None:
    handler = _TerminalHandler()
    date = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # the journal adds its own
    handler.setFormatter(
        logging.Formatter(f"{date}%(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    )
    _log.addHandler(handler)
    level = logging.WARNING if terminal.is_quiet() else logging.INFO
    _log.setLevel(logging.DEBUG if os.environ.get("EBPFPROF_DEBUG") else level)
