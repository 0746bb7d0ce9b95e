"""The base parser, the options that several commands share, and the resolution of outputs."""

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from ebpfprof import __version__
from ebpfprof.capture.options import LOADERS, CaptureOptions
from ebpfprof.cli import terminal
from ebpfprof.errors import UsageError
from ebpfprof.modes.registry import ModeSpec
from ebpfprof.output import StandardOutput, leads_to_standard_output
from ebpfprof.profile.formats import FORMATS
from ebpfprof.session import values
from ebpfprof.unwind.outcome import METHODS

DEFAULT_OUTPUT = "profile.pb.gz"

_BINARY_FORMAT = "pprof"
_DEFAULT_COLUMNS = 80
_KEYED_METAVARS = ("NAME=", "[GLOB=]")  # such options may be repeated, once for each name

# Our messages are in English. Looking for translations of argparse's would cost 2 ms in every run.
vars(argparse)["_"] = lambda message: message


class _Quiet(argparse.Action):
    def __call__(self, *_: object) -> None:
        terminal.set_quiet(True)


class _RejectRepeats(argparse.Action):
    """Rejects a second, different value for an option. argparse would silently keep the last."""

    def __call__(self, parser: Any, parsed: Any, value: Any, option: str | None = None) -> None:
        self._check(parser.seen_values, value, option)
        super().__call__(parser, parsed, value, option)

    def _check(self, seen: dict[object, tuple[str, object]], value: Any, option: Any) -> None:
        if option is None:
            return
        name, what = None, option
        if isinstance(self, argparse._AppendAction):
            if not str(self.metavar).startswith(_KEYED_METAVARS):
                return
            name = value.partition("=")[0].strip() if isinstance(value, str) else value[0]
            what = f"{option} for {name[:80]!r}"
        value = self.const if self.nargs == 0 else value
        first, earlier = seen.setdefault((self.dest, name), (option, value))
        if earlier == value:
            return
        if self.nargs == 0:
            raise UsageError(f"give either {first} or {option}, not both")
        raise UsageError(f"{what} is given twice, and takes one value: leave one out")


_ACTIONS = {
    name: type(action.__name__, (_RejectRepeats, action), {})
    for name, action in (
        ("store", argparse._StoreAction),
        ("store_const", argparse._StoreConstAction),
        ("store_true", argparse._StoreTrueAction),
        ("store_false", argparse._StoreFalseAction),
        ("append", argparse._AppendAction),
    )
}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Gets the width without importing shutil, which argparse would do on every run."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=terminal_columns() - 2)


def terminal_columns() -> int:
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    with suppress(OSError):
        return os.get_terminal_size(1).columns or _DEFAULT_COLUMNS
    return _DEFAULT_COLUMNS


class Parser(argparse.ArgumentParser):
    """Adds --version and --quiet, and raises UsageError instead of exiting."""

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
        self.seen_values: dict[object, tuple[str, object]] = {}  # for `_RejectRepeats`
        self.suggestions: dict[str, Iterable[str]] = {}  # completions, by dest
        self._formats: dict[str, str] = {}  # file endings, by their names for --format
        self.add_argument("--version", action="version", version=f"ebpfprof {__version__}")
        self.add_argument(
            "-q",
            "--quiet",
            action=_Quiet,
            nargs=0,
            default=argparse.SUPPRESS,
            help="print only warnings and errors on standard error",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        self.seen_values.clear()
        parsed, unknown = super().parse_known_args(args, namespace)
        if self._formats and not unknown:
            _resolve_standard_output(parsed, self._formats)
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))

    def arguments(self) -> Sequence[argparse.Action]:
        """All options and operands. argparse has no public way to list them."""
        return self._actions

    def add_folders(self, flag: str, purpose: str) -> None:
        text = f"{purpose}; may be repeated"
        self.add_argument(
            flag, action="append", type=values.folder, default=[], metavar="DIR", help=text
        )

    def add_debug_dirs(self) -> None:
        self.add_folders("--debug-dir", "search DIR for debug files before /usr/lib/debug")

    def add_outputs(
        self,
        purpose: str,
        more_endings: Sequence[str] = (),
        group: argparse._ArgumentGroup | None = None,
    ) -> None:
        """Adds -o and --format. Pass the parsed paths, also `-`, to `output_files.write`."""
        endings, add = [*FORMATS, *more_endings], (group or self).add_argument
        self._formats = {e.split(".")[1]: e for e in endings if e != ".pb.gz"}
        add(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help=f"{purpose}; the ending selects the format: {', '.join(endings)}; "
            "- is standard output; may be repeated",
        )
        add(
            "--format",
            choices=self._formats,
            metavar="NAME",
            help=f"the format of -o -: {', '.join(self._formats)} (default pprof)",
        )

    def add_profile_options(self, more_endings: Sequence[str] = ()) -> None:
        self.add_outputs(f"write the profile to FILE (default {DEFAULT_OUTPUT})", more_endings)
        self.add_argument(
            "--stats",
            metavar="FILE",
            help="write counts, losses and the reasons for incomplete stacks to FILE, as JSON",
        )
        self.add_unwind_options()

    def add_unwind_options(self) -> None:
        self.add_argument(
            "--unwind",
            type=values.methods,
            default=frozenset(METHODS),
            metavar="METHODS",
            help=f"the unwinding methods to use, from {','.join(METHODS)}; no-NAME leaves one out "
            "(default all)",
        )
        self.add_argument(
            "--no-inline",
            action="store_true",
            help="skip source lines and inlined frames, which is faster; Java and Go keep theirs",
        )
        self.add_debug_dirs()

    def add_mode(self, modes: Mapping[str, ModeSpec]) -> None:
        summaries = "; ".join(f"{name}: {spec.summary}" for name, spec in modes.items())
        self.add_argument(
            "--mode",
            choices=modes,
            default=CaptureOptions().mode,
            help=f"what to measure (default %(default)s). {summaries}",
        )

    def add_capture_options(self) -> None:
        defaults, add = CaptureOptions(), self.add_argument
        add(
            "--stack-limit",
            type=values.stack_limit,
            default=defaults.stack_limit,
            metavar="SIZE",
            help="copy at most SIZE bytes of stack for each sample "
            f"(default {defaults.stack_limit >> 10}K)",
        )
        add(
            "--ring-size",
            type=values.ring_size,
            default=defaults.ring_size,
            metavar="SIZE",
            help="the size of the BPF ring buffer, rounded up to a power of two "
            "(default: 8M or more, depending on -F and the number of CPUs)",
        )
        add(
            "--loader",
            choices=("auto", *LOADERS),
            default=defaults.loader,
            help="how to load the BPF programs; auto tries libbpf, then bcc (default %(default)s)",
        )
        add("-v", "--verbose", action="store_true", help="print details, such as the loader in use")


class Outputs(NamedTuple):
    profiles: list[str]
    stats: str | None

    def paths(self) -> list[str]:
        return self.profiles if self.stats is None else [*self.profiles, self.stats]


def outputs_of(parsed: argparse.Namespace, other: str | None, needs_profile: bool) -> Outputs:
    """`other` is a capture or log of this run, which no output may overwrite."""
    profiles = list(dict.fromkeys(parsed.output)) or [DEFAULT_OUTPUT] * needs_profile
    named = [path for path in (other, *profiles, parsed.stats) if path]
    real = [os.path.realpath(path) for path in named]
    for index, path in enumerate(named):
        if real[index] in real[:index]:
            raise UsageError(f"{path} would overwrite another file of this run; give another name")
    return Outputs(profiles, parsed.stats)


def _resolve_standard_output(parsed: argparse.Namespace, formats: dict[str, str]) -> None:
    """Replaces `-` with a `StandardOutput`. Only one output may use that stream."""
    given, profiles = vars(parsed), list(dict.fromkeys(parsed.output))
    wanted = [("-o", path) for path in profiles]
    wanted += [(f"--{name}", given[name]) for name in ("stats", "raw", "log") if given.get(name)]
    if parsed.format and "-" not in profiles:
        raise UsageError("--format is for -o -; a file's ending selects its format")
    if not any(path == "-" for option, path in wanted if option != "--log"):
        return
    users = [f"{o} {path}" for o, path in wanted if path == "-" or leads_to_standard_output(path)]
    if len(users) > 1:
        raise UsageError(f"{users[0]} and {users[1]} both take standard output: name a file")
    if "-" in profiles:
        name = parsed.format or _BINARY_FORMAT
        if name == _BINARY_FORMAT and os.isatty(1):
            raise UsageError(
                "will not write pprof to a terminal: pipe it, name a file, or add --format folded"
            )
        parsed.output = [StandardOutput(formats[name]) if p == "-" else p for p in profiles]
    for name in ("stats", "raw"):
        if given.get(name) == "-":
            given[name] = StandardOutput()
