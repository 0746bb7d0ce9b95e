"""Machine integers, byte access and compression for the hot modules.

mypyc compiles librt's names to single instructions. Uncompiled, `i64` is `int`. On CPUs for which
librt and isal have no builds, the standard library replaces them.
"""

from collections.abc import Iterable, Iterator
from struct import Struct
from typing import TYPE_CHECKING

from mypy_extensions import i32, i64, u8

__all__ = [
    "BytesWriter",
    "append",
    "fast_zlib",
    "i32",
    "i64",
    "inflate_stream",
    "read_i32_le",
    "read_i64_le",
    "read_u16_le",
    "u8",
    "vec",
    "write_i32_le",
    "write_i64_le",
]

if TYPE_CHECKING:
    import zlib as fast_zlib
else:
    try:
        from isal import isal_zlib as fast_zlib  # four times as fast, with levels up to 3
    except ImportError:
        import zlib as fast_zlib

try:
    from librt.strings import (
        BytesWriter,
        read_i32_le,
        read_i64_le,
        read_u16_le,
        write_i32_le,
        write_i64_le,
    )
    from librt.vecs import append, vec
except ImportError:
    if not TYPE_CHECKING:
        vec = list
        _I32, _I64 = Struct("<i"), Struct("<q")

        def append(items, item):
            items.append(item)
            return items

        def _reader(layout):
            return lambda data, offset: layout.unpack_from(data, offset)[0]

        read_u16_le = _reader(Struct("<H"))
        read_i32_le = _reader(_I32)
        read_i64_le = _reader(_I64)

        class BytesWriter(bytearray):
            write = bytearray.extend

            def truncate(self, size):
                del self[size:]

            def getvalue(self):
                return bytes(self)

        def write_i32_le(writer, value):
            writer.extend(_I32.pack(value))

        def write_i64_le(writer, value):
            writer.extend(_I64.pack(value))


def inflate_stream(
    inflater: "fast_zlib._Decompress", compressed: Iterable[bytes], piece_bytes: int
) -> Iterator[bytes]:
    """Yields pieces of at most that size. The stream was whole if `inflater.eof` is set after."""
    for data in compressed:
        yield (piece := inflater.decompress(data, piece_bytes))
        while len(piece) == piece_bytes and not inflater.eof:
            yield (piece := inflater.decompress(inflater.unconsumed_tail, piece_bytes))
        if inflater.eof:
            return
