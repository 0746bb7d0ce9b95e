"""What the commands' parsers share."""

import argparse
import os
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ebpfprof.capture.options import LOADERS, CaptureOptions
from ebpfprof.cli import values
from ebpfprof.errors import UsageError
from ebpfprof.profile.formats import FORMATS
from ebpfprof.unwind.outcome import METHODS

DEFAULT_OUTPUT = "profile.pb.gz"


class Parser(argparse.ArgumentParser):
    def __init__(self, usage: str, description: str, epilog: str) -> None:
        super().__init__(
            prog="ebpfprof",
            usage=usage,
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))

    def add_debug_dirs(self) -> None:
        self.add_argument(
            "--debug-dir",
            action="append",
            type=values.folder,
            default=[],
            metavar="DIR",
            help="look for debug files in DIR, before /usr/lib/debug",
        )

    def add_profile_options(self, more_endings: Sequence[str] = ()) -> None:
        endings = ", ".join([*FORMATS, *more_endings])
        self.add_argument(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help=f"ends in {endings}; may be repeated (default {DEFAULT_OUTPUT})",
        )
        self.add_argument(
            "--stats", metavar="FILE", help="write counts, losses and reasons as JSON"
        )
        self.add_argument(
            "--unwind",
            type=values.methods,
            default=frozenset(METHODS),
            metavar="METHODS",
            help=f"some of {','.join(METHODS)}, or no-NAME for all the others (default all)",
        )
        self.add_argument(
            "--no-inline",
            action="store_true",
            help="function names alone: no source lines, and no inlined frames",
        )
        self.add_debug_dirs()

    def add_capture_options(self) -> None:
        defaults, add = CaptureOptions(), self.add_argument
        add(
            "--stack-limit",
            type=values.stack_limit,
            default=defaults.stack_limit,
            metavar="SIZE",
            help=f"the most stack that a sample copies (default {defaults.stack_limit >> 10}K)",
        )
        add(
            "--loader",
            choices=("auto", *LOADERS),
            default=defaults.loader,
            help="how BPF gets into the kernel (default %(default)s)",
        )
        add("-v", "--verbose", action="store_true", help="say which loader is in use, and more")


class Outputs(NamedTuple):
    profiles: list[str]
    stats: str | None


def outputs_of(parsed: argparse.Namespace, other: str | None, needs_profile: bool) -> Outputs:
    """`other` is a capture or a log of this run, which no output may replace."""
    profiles = list(dict.fromkeys(parsed.output)) or [DEFAULT_OUTPUT] * needs_profile
    named = [path for path in (other, *profiles, parsed.stats) if path]
    real = [os.path.realpath(path) for path in named]
    for index, path in enumerate(named):
        if real[index] in real[:index]:
            raise UsageError(f"{path} would overwrite another file of this run; give another name")
    return Outputs(profiles, parsed.stats)
