"""Checks and writes the output files, and says how to open them."""

import shlex
from collections.abc import Callable, Iterable
from functools import partial

from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.terminal import log, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.output import StandardOutput, check_writable, write_elsewhere, write_whole
from ebpfprof.profile.formats import encoder_for, format_of
from ebpfprof.profile.model import Profile
from ebpfprof.report.unique_names import encode_file

_NEXT_STEPS = {
    "pprof": "Read it with: ebpfprof report {0} (or go tool pprof -http=: {0})",
    "folded": "Read it with: ebpfprof report {} (add -o flame.html to draw it)",
    "html": "Open it in any browser, here or elsewhere: xdg-open {}",
    "svg": "Open it in a browser, or put it in a document: xdg-open {}",
    "speedscope": "Open it at https://www.speedscope.app, or with: npx speedscope {}",
}


def check(outputs: Outputs) -> None:
    """Raises now if an output could not be written later."""
    for path in outputs.profiles:
        encoder_for(path)
    for path in outputs.paths():
        check_writable(path)


def save_profile(profile: Profile, paths: list[str]) -> list[str]:
    """Returns the paths that were written."""
    return [path for path in paths if save(path, partial(encode_file, profile, path))]


def save(path: str, encode: Callable[[], Iterable[bytes]]) -> bool:
    """Like `write`, but falls back to a temporary folder. Returns whether `path` was written."""
    if write(path, encode()):
        return True
    if fallback := write_elsewhere(path, encode):
        warn(f"Saved it as {fallback} instead.")
    else:
        warn("Cannot save it in a temporary folder either: set TMPDIR to one that has room.")
    return False


def write(path: str, chunks: Iterable[bytes]) -> bool:
    """Logs a failure instead of raising, so that the other outputs are still written."""
    try:
        write_whole(path, chunks)
    except ProfilerError as error:
        log(f"ebpfprof: {error}")
        return False
    return True


def how_to_open(path: str) -> str:
    if isinstance(path, StandardOutput):
        return "Wrote the profile to standard output."
    argument = shlex.quote(f"./{path}" if path.startswith("-") else path)
    return f"Wrote {path}. {_NEXT_STEPS[format_of(path)].format(argument)}"
