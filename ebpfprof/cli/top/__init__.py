"""`ebpfprof top`: the hottest functions and processes, live.

    feed ──► history ──► state ◄── keys
                           │
                         layout ──► screen or plain

Only `feed` knows of the kernel, and only `screen` of the terminal.
"""

from ebpfprof.cli.top.arguments import parse, parser

__all__ = ["main", "parser"]


def main(arguments: list[str]) -> int:
    request = parse(arguments)
    from ebpfprof.top.app import run  # noqa: PLC0415 - --help needs no pipeline

    return run(request)
