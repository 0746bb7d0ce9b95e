"""A file's ending picks its format."""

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
_PICTURES = ("html", "svg", "speedscope")


def format_of(path: str) -> str:
    for ending, name in FORMATS.items():
        if path.lower().endswith(ending):
            return name
    raise ProfilerError(f"cannot tell the format of {path}: end its name in {', '.join(FORMATS)}")


def encoder_for(path: str) -> Encoder:
    """Imports it too, so that no run pays for another format."""
    name = format_of(path)
    package = "ebpfprof.profile.flamegraph" if name in _PICTURES else "ebpfprof.profile"
    encoder: Encoder = import_module(f"{package}.{name}").encode
    return encoder
