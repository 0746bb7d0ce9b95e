"""Reads and writes the compressed stream of a raw capture, which docs/formats.md describes."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ebpfprof.rawfile import layout

_HEAD = layout.MAGIC + layout.VERSION_FIELD.pack(layout.VERSION)


def inflated(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(len(_HEAD))
        yield from map(zlib.decompressobj().decompress, iter(partial(file.read, 1 << 16), b""))


def write_uncompressed(path: Path, pieces: Iterable[bytes]) -> None:
    """A live recording inflates nothing, so a replay that stands in for one should not."""
    packer = zlib.compressobj(0)
    path.touch(0o600)
    with open(path, "wb") as file:
        file.write(_HEAD)
        file.writelines(map(packer.compress, pieces))
        file.write(packer.flush())
