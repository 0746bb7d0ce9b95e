"""Chooses a profile's format by the file's ending."""

from collections.abc import Callable, Iterator
from importlib import import_module

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.model import Profile

Encoder = Callable[[Profile], Iterator[bytes]]

FORMATS = {
    ".pb.gz": "pprof",
    ".pprof": "pprof",
    ".folded": "folded",
    ".html": "html",
    ".svg": "svg",
    ".speedscope.json": "speedscope",
}
_IN_FLAMEGRAPH = ("html", "svg", "speedscope")


def format_of(path: str) -> str:
    for ending, name in FORMATS.items():
        if path.lower().endswith(ending):
            return name
    raise ProfilerError(f"cannot tell the format of {path}: end its name in {', '.join(FORMATS)}")


def encoder_for(path: str) -> Encoder:
    """Imports the encoder on demand, so that a run loads only the formats that it writes."""
    name = format_of(path)
    package = "ebpfprof.profile.flamegraph" if name in _IN_FLAMEGRAPH else "ebpfprof.profile"
    encoder: Encoder = import_module(f"{package}.{name}").encode
    return encoder
