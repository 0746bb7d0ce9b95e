"""`ebpfprof agent`: profile continuously."""

import os

from ebpfprof.agent.config import read_settings
from ebpfprof.cli.agent.arguments import parser
from ebpfprof.session.signals import AgentSignals

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    signals = AgentSignals()  # first, so that an early SIGHUP does not kill us
    settings = read_settings(arguments, os.environ)
    from ebpfprof.agent.run import run  # noqa: PLC0415 - --help needs no pipeline

    return run(settings, signals, lambda: read_settings(arguments, os.environ))
