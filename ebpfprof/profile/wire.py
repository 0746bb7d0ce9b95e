"""Writes protobuf's wire format, for pprof files.

The protobuf library takes 19 ms and 4.6 MiB to import, and 143 ms to encode 50,000 stacks of 30
frames. Compiled, this module and pprof.py take 16 ms for them. Everything else uses the library.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.errors import ProfilerError
from ebpfprof.native import BytesWriter, i64, u8

_MORE: Final = 0x80
_LENGTH_FOLLOWS: Final = 2
_SMALL_LIMIT: Final = 1 << 60


class Message:
    """Fields are numbered up to 15, so each key is one byte."""

    def __init__(self) -> None:
        self._written = BytesWriter()

    def number(self, field: i64, value: int) -> None:
        if value:
            self._written.append(u8(field << 3))
            self.varint(value)

    def part(self, field: i64, content: bytes) -> None:
        """Writes a length-delimited field: a string, a message, or packed numbers."""
        self._written.append(u8(field << 3 | _LENGTH_FOLLOWS))
        self.small(len(content))
        self._written.write(content)

    def nest(self, field: i64, inner: "Message") -> None:
        """Writes `inner` as a field, and empties it."""
        self.part(field, inner.take())

    def varint(self, value: int) -> None:
        if not 0 <= value < _SMALL_LIMIT:
            if not -(1 << 63) <= value < 1 << 64:
                raise ProfilerError("a figure is too large for pprof: write another format")
            value %= 1 << 64
            while value >= _SMALL_LIMIT:
                self._written.append(value % _MORE + _MORE)
                value >>= 7
        self.small(value)

    def small(self, value: i64) -> None:
        """Writes a varint that is known not to be negative."""
        written = self._written
        while value >= _MORE:
            written.append(u8(value & 0xFF | _MORE))
            value >>= 7
        written.append(u8(value))

    def fields(self, encoded: bytes) -> None:
        self._written.write(encoded)

    def size(self) -> i64:
        return len(self._written)

    def take(self) -> bytes:
        """Returns the encoded message, and empties it."""
        content = self._written.getvalue()
        self._written.truncate(0)
        return content


def of_numbers(*values: int) -> bytes:
    """Encodes a message whose fields are these values, numbered from 1."""
    message = Message()
    for field, value in enumerate(values, 1):
        message.number(field, value)
    return message.take()


def encode_varint(value: int) -> bytes:
    """Unsigned LEB128, which ClickHouse's RowBinary uses too."""
    message = Message()
    message.varint(value)
    return message.take()
