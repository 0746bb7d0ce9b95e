"""ClickHouse's RowBinary format: little-endian numbers, and lengths as LEB128."""

from collections.abc import Iterator, Sequence
from struct import Struct, pack

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader
from ebpfprof.profile.wire import encode_varint

UINT16, UINT32, UINT64, INT64 = Struct("<H"), Struct("<I"), Struct("<Q"), Struct("<q")


def string(content: bytes) -> bytes:
    return encode_varint(len(content)) + content


def array(code: str, numbers: Sequence[int]) -> bytes:
    """`code` is the struct module's format of one element."""
    return encode_varint(len(numbers)) + pack(f"<{len(numbers)}{code}", *numbers)


def numbered_strings(rows: bytes) -> Iterator[tuple[int, bytes]]:
    """Parses rows of a UInt64 and a String. Raises ValueError if the last is truncated."""
    reader = ByteReader(rows)
    try:
        while not reader.at_end():
            yield int.from_bytes(reader.take(UINT64.size), "little"), reader.block()
    except BadFileError:
        raise ValueError("a row is cut short") from None
