"""`ebpfprof trace`: count and time the calls of chosen functions."""

from ebpfprof.cli.signals import hold_pause_signals
from ebpfprof.cli.trace.arguments import parse, parser

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    hold_pause_signals()
    request = parse(arguments)
    from ebpfprof.cli.trace.run import run  # noqa: PLC0415 - --help needs no pipeline

    return run(request)
