"""`ebpfprof agent`: profile continuously."""

import os

from ebpfprof.cli.agent.settings import read_settings


def main(arguments: list[str]) -> int:
    settings = read_settings(arguments, os.environ)
    from ebpfprof.cli.agent.run import run  # noqa: PLC0415 - --help needs no pipeline

    return run(settings, lambda: read_settings(arguments, os.environ))
