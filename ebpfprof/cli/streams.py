"""Resolves `-` among a command's outputs, and --format."""

import os
from argparse import Namespace
from collections.abc import Iterable

from ebpfprof.errors import UsageError
from ebpfprof.output import StandardOutput, leads_to_standard_output

_BINARY_FORMAT = "pprof"


def format_names(endings: Iterable[str]) -> dict[str, str]:
    """The endings by the names that --format takes."""
    return {ending.split(".")[1]: ending for ending in endings if ending != ".pb.gz"}


def claim_standard_output(parsed: Namespace, formats: dict[str, str]) -> None:
    """Puts a `StandardOutput` in the place of the one `-`."""
    given, profiles = vars(parsed), list(dict.fromkeys(parsed.output))
    wanted = [("-o", path) for path in profiles]
    wanted += [(f"--{name}", given[name]) for name in ("stats", "raw", "log") if given.get(name)]
    if parsed.format and "-" not in profiles:
        raise UsageError("--format is for -o -; a file's format goes by its ending")
    if not any(path == "-" for option, path in wanted if option != "--log"):
        return
    rivals = [f"{o} {path}" for o, path in wanted if path == "-" or leads_to_standard_output(path)]
    if len(rivals) > 1:
        raise UsageError(f"{rivals[0]} and {rivals[1]} both take standard output: name a file")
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
