"""ClickHouse's RowBinary format: little-endian numbers, and lengths as LEB128."""

from collections.abc import Iterator, Sequence
from struct import Struct, pack

from ebpfprof.store.varint import varint

UINT16, UINT32, UINT64, INT64 = Struct("<H"), Struct("<I"), Struct("<Q"), Struct("<q")


def string(content: bytes) -> bytes:
    return varint(len(content)) + content


def array(code: str, numbers: Sequence[int]) -> bytes:
    """`code` is the struct module's, for one element."""
    return varint(len(numbers)) + pack(f"<{len(numbers)}{code}", *numbers)


def numbered_strings(rows: bytes) -> Iterator[tuple[int, bytes]]:
    """Rows of a UInt64 and a String. Raises ValueError if the last is cut short."""
    start = 0
    while start < len(rows):
        position = start + UINT64.size
        size = shift = 0
        for byte in rows[position : position + 10]:
            position += 1
            size |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        if not shift or position + size > len(rows):
            raise ValueError("a row is cut short")
        yield UINT64.unpack_from(rows, start)[0], rows[position : position + size]
        start = position + size
