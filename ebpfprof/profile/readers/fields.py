"""Reads protobuf's wire format, for pprof files and the store.

The protobuf library makes a Python object for every message and number that is read from it. That
takes most of a report's time, and importing the library takes most of a small report's.
"""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.native import i64, read_u16_le
from ebpfprof.profile.readers.common import CUT_OR_FOREIGN, MalformedError

# A field's key is its number times 8, plus one of these wire types.
VARINT: Final = 0
LENGTH: Final = 2
_FIXED_64: Final = 1
_FIXED_32: Final = 5

_MORE: Final = 0x80
_SMALL_BITS: Final = 56
_SMALL_LIMIT: Final = 1 << 61
_KEY_LIMIT: Final = 1 << 32


@mypyc_attr(acyclic=True)
class Fields:
    """A cursor in one message. It raises MalformedError if the message is damaged."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.value = 0  # of the last field, if it is a varint
        self.start: i64 = 0  # of the last field's content
        self.at: i64 = 0
        self.end: i64 = len(data)

    def enter(self, outer: "Fields") -> None:
        """Moves to the content of the last field of `outer`, which has the same data."""
        self.at, self.end = outer.start, outer.at

    def content(self) -> bytes:
        return self.data[self.start : self.at]

    def next_key(self) -> i64:
        """Reads a field, and returns its key. Returns 0 at the end."""
        if self.at >= self.end:
            return 0
        key = self.varint()
        wire_type, length = key & 7, 0
        if wire_type == LENGTH:
            length = self.varint()
        elif wire_type in (_FIXED_64, _FIXED_32):
            length = 8 if wire_type == _FIXED_64 else 4
        elif wire_type != VARINT:
            raise MalformedError(CUT_OR_FOREIGN)
        if not 8 <= key < _KEY_LIMIT or length > int(self.end - self.at):
            raise MalformedError(CUT_OR_FOREIGN)
        self.start = self.at
        self.at += length
        if wire_type == VARINT:
            self.value = self.varint()
        return key

    def varint(self) -> int:
        """Reads an unsigned number."""
        at = self.at
        if at + 2 <= self.end:  # most have one byte or two
            pair = i64(read_u16_le(self.data, at))
            if not pair & _MORE:
                self.at = at + 1
                return pair & _MORE - 1
            if not pair & _MORE << 8:
                self.at = at + 2
                return pair & _MORE - 1 | pair >> 8 << 7
        value: i64 = 0
        shift: i64 = 0
        while at < self.end and shift < _SMALL_BITS:
            byte: i64 = self.data[at]
            value |= (byte & _MORE - 1) << shift
            at += 1
            if byte < _MORE:
                self.at = at
                return value
            shift += 7
        self.at = at
        return self._large(value)

    def _large(self, value: int) -> int:
        """Reads the ninth and tenth bytes."""
        for shift in (_SMALL_BITS, _SMALL_BITS + 7):
            if self.at < self.end:
                byte = self.data[self.at]
                value |= byte % _MORE << shift
                self.at += 1
                if byte < _MORE:
                    return value % (1 << 64)
        raise MalformedError(CUT_OR_FOREIGN)

    def numbers(self, count: i64) -> list[int]:
        """Reads the rest of a message of varints. Field N is at index N, and 0 if it is absent."""
        numbers = [0] * (count + 1)
        while key := self.next_key():
            if key & 7 == VARINT and key >> 3 <= count:
                numbers[key >> 3] = self.value
        return numbers


def signed(value: int) -> int:
    """Returns the int64 that has the same low 64 bits."""
    if -_SMALL_LIMIT < value < _SMALL_LIMIT:
        return value
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
