"""The VM's compressed numbers, and the two kinds of records that are made of them."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import BytesWriter, write_i32_le

_MAX_NUMBER_BYTES: Final = 5
_FIRST_HIGH_BYTE: Final = 192  # from here on, another byte follows
_ESCAPE: Final = 0xFF
_MAX_INLINING: Final = 256


class Stream:
    """Raises IndexError past the end."""

    def __init__(self, data: bytes, position: int, lowest_byte: int) -> None:
        self.position = position
        self._data = data
        self._lowest_byte = lowest_byte

    def byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def number(self) -> int:
        number = 0
        for index in range(_MAX_NUMBER_BYTES):
            byte = self.byte()
            number += (byte - self._lowest_byte) << 6 * index
            if byte < _FIRST_HIGH_BYTE:
                break
        return number & 0xFFFFFFFF

    def signed_number(self) -> int:
        number = self.number()
        return number >> 1 ^ -(number & 1)


def line_table(stream: Stream) -> bytes:
    """Pairs of i32: a bytecode index and the line that starts there, in the class file's order."""
    pairs = BytesWriter()
    index = line = 0
    try:
        while byte := stream.byte():
            if byte == _ESCAPE:
                index += stream.signed_number()
                line += stream.signed_number()
            else:
                index += byte >> 3
                line += byte & 7
            write_i32_le(pairs, index & 0xFFFF)
            write_i32_le(pairs, line & 0xFFFF)
    except IndexError:
        return b""
    return pairs.getvalue()


def scope_chain(stream: Stream) -> list[tuple[int, int]]:
    """Innermost first: each method's number in the blob's metadata, and its bytecode index."""
    chain: list[tuple[int, int]] = []
    try:
        for _ in range(_MAX_INLINING):
            caller = stream.number()
            chain.append((stream.number() - 1, stream.number() - 1))
            if not caller:
                return chain
            stream.position = caller
    except IndexError:
        pass
    return []


def calling_methods(stream: Stream, scopes: list[int]) -> set[int]:
    """The numbers of the methods that these scopes are inlined into, however deeply."""
    numbers: set[int] = set()
    seen: set[int] = set()
    try:
        for scope in scopes:
            stream.position = scope
            caller = stream.number()
            while caller and caller not in seen:
                seen.add(caller)
                stream.position = caller
                caller = stream.number()
                numbers.add(stream.number() - 1)
    except IndexError:
        pass
    return numbers
