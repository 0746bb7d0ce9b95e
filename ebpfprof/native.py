"""Machine integers and byte access for the hot modules.

mypyc compiles these names to single instructions. Uncompiled, `i64` is `int`. On CPUs for which
librt has no build, the standard library replaces it.
"""

from struct import Struct
from typing import TYPE_CHECKING

from mypy_extensions import i32, i64, u8

__all__ = [
    "BytesWriter",
    "append",
    "i32",
    "i64",
    "read_i32_le",
    "read_i64_le",
    "read_u16_le",
    "u8",
    "vec",
    "write_i32_le",
    "write_i64_le",
]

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
