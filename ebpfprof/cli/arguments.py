"""What the commands' parsers share."""

import argparse
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from ebpfprof import __version__
from ebpfprof.capture.options import JIT_MAPS, LOADERS, CaptureOptions
from ebpfprof.cli import streams, terminal
from ebpfprof.errors import UsageError
from ebpfprof.profile.formats import FORMATS
from ebpfprof.session import values
from ebpfprof.unwind.outcome import METHODS

DEFAULT_OUTPUT = "profile.pb.gz"

_USUAL_COLUMNS = 80
_KEYED_METAVARS = ("NAME=", "[GLOB=]")  # such options may be repeated, once for each name


class _Quiet(argparse.Action):
    def __call__(self, *_: object) -> None:
        terminal.set_quiet(True)


class _Once(argparse.Action):
    """argparse's own actions let an option's last value replace the others in silence."""

    def __call__(self, parser: Any, parsed: Any, value: Any, option: str | None = None) -> None:
        self._check(parser.given, value, option)
        super().__call__(parser, parsed, value, option)

    def _check(self, given: dict[object, tuple[str, object]], value: Any, option: Any) -> None:
        if option is None:
            return
        name, what = None, option
        if isinstance(self, argparse._AppendAction):
            if not str(self.metavar).startswith(_KEYED_METAVARS):
                return
            name = value.partition("=")[0].strip() if isinstance(value, str) else value[0]
            what = f"{option} for {name[:80]!r}"
        value = self.const if self.nargs == 0 else value
        first, earlier = given.setdefault((self.dest, name), (option, value))
        if earlier == value:
            return
        if self.nargs == 0:
            raise UsageError(f"give either {first} or {option}, not both")
        raise UsageError(f"{what} is given twice, and takes one value: leave one out")


_ACTIONS = {
    name: type("Once", (_Once, action), {})
    for name, action in (
        ("store", argparse._StoreAction),
        ("store_const", argparse._StoreConstAction),
        ("store_true", argparse._StoreTrueAction),
        ("store_false", argparse._StoreFalseAction),
        ("append", argparse._AppendAction),
    )
}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """argparse makes one for each option, and would import shutil to learn the width."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=_columns() - 2)


def _columns() -> int:
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    with suppress(OSError):
        return os.get_terminal_size(1).columns or _USUAL_COLUMNS
    return _USUAL_COLUMNS


class Parser(argparse.ArgumentParser):
    """Gives every command the same habits."""

    def __init__(self, usage: str, description: str, epilog: str) -> None:
        super().__init__(
            prog="ebpfprof",
            usage=usage,
            description=description,
            epilog=epilog,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        for name, action in (*_ACTIONS.items(), (None, _ACTIONS["store"])):
            self.register("action", name, action)
        self.given: dict[object, tuple[str, object]] = {}  # for `_Once`
        self.suggestions: dict[str, Iterable[str]] = {}  # by dest: for completion, without choices
        self._formats: dict[str, str] = {}
        self.add_argument("--version", action="version", version=f"ebpfprof {__version__}")
        self.add_argument(
            "-q",
            "--quiet",
            action=_Quiet,
            nargs=0,
            default=argparse.SUPPRESS,
            help="say nothing on standard error but warnings and errors",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        self.given.clear()
        parsed, strays = super().parse_known_args(args, namespace)
        if self._formats and not strays:
            streams.claim_standard_output(parsed, self._formats)
        return parsed, strays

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

    def add_outputs(
        self,
        purpose: str,
        more_endings: Sequence[str] = (),
        group: argparse._ArgumentGroup | None = None,
    ) -> None:
        """-o and --format. What they yield, `-` included, is for `results.write`."""
        endings, add = [*FORMATS, *more_endings], (group or self).add_argument
        self._formats = streams.format_names(endings)
        add(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help=f"{purpose}; ends in {', '.join(endings)}; - is standard output; may be repeated",
        )
        add(
            "--format",
            choices=self._formats,
            metavar="NAME",
            help=f"for -o -: {', '.join(self._formats)} (default pprof)",
        )

    def add_profile_options(self, more_endings: Sequence[str] = ()) -> None:
        self.add_outputs(f"the profile (default {DEFAULT_OUTPUT})", more_endings)
        self.add_argument(
            "--stats", metavar="FILE", help="write counts, losses and reasons as JSON"
        )
        self.add_unwind_options()

    def add_unwind_options(self) -> None:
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
            help="no source lines, and no inlined frames but those of Java and Go",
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
            "--ring-size",
            type=values.ring_size,
            default=defaults.ring_size,
            metavar="SIZE",
            help="the buffer between BPF and ebpfprof, rounded up to a power of two "
            "(default: 8M or more, by -F and the CPUs)",
        )
        add(
            "--loader",
            choices=("auto", *LOADERS),
            default=defaults.loader,
            help="how BPF gets into the kernel (default %(default)s)",
        )
        add(
            "--jit-maps",
            choices=JIT_MAPS,
            default=defaults.jit_maps,
            help="have a command's JIT name its code: auto is for a .NET, on also for Node",
        )
        add(
            "--ask-dotnet",
            action="store_true",
            help="have running .NET processes name their code; this has crashed some",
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
