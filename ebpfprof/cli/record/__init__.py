"""`ebpfprof record`: profile a target and write the files."""

from ebpfprof.cli.record.arguments import parse, parser
from ebpfprof.session.signals import block_pause_signals

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    block_pause_signals()
    request = parse(arguments)
    from ebpfprof.cli.record.run import run  # noqa: PLC0415 - --help needs no pipeline

    return run(request)
