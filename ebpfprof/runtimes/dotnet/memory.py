"""Reads a .NET process. A read that fails raises BadFileError, as does data that makes no sense."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import read_i32_le, read_i64_le, read_u16_le

Read = Callable[[int, int], bytes]  # all the bytes at an address, or none

_POINTER_MASK: Final = (1 << 60) - 1
_PAGE_BYTES: Final = 4096
_BLOCK_BITS: Final = 11
_BLOCK_BYTES: Final = 1 << _BLOCK_BITS
_MAX_TEXT_BYTES: Final = 1024


class UnreadableError(BadFileError):
    """The memory is not mapped, or the process is gone."""


def check(is_sound: object, what: str) -> None:
    if not is_sound:
        raise BadFileError(f"{what} has an unknown layout")


def u16_in(data: bytes, at: int) -> int:
    check(0 <= at <= len(data) - 2, "a record")
    return int(read_u16_le(data, at))


def u32_in(data: bytes, at: int) -> int:
    check(0 <= at <= len(data) - 4, "a record")
    return int(read_i32_le(data, at)) & 0xFFFFFFFF


def word_in(data: bytes, at: int) -> int:
    check(0 <= at <= len(data) - 8, "a record")
    return int(read_i64_le(data, at) & _POINTER_MASK)


class Memory:
    def __init__(self, read: Read) -> None:
        self.read = read

    def take(self, address: int, size: int) -> bytes:
        data = self.read(address, size) if size else b""
        if len(data) != size:
            raise UnreadableError("its memory cannot be read")
        return data

    def up_to(self, address: int, size: int) -> bytes:
        """For data of unknown length. The result ends early if the next page is not mapped."""
        rest_of_page = _PAGE_BYTES - address % _PAGE_BYTES
        return self.read(address, size) or self.take(address, min(size, rest_of_page))

    def u8(self, address: int) -> int:
        return self.take(address, 1)[0]

    def u16(self, address: int) -> int:
        return u16_in(self.take(address, 2), 0)

    def u32(self, address: int) -> int:
        return u32_in(self.take(address, 4), 0)

    def word(self, address: int) -> int:
        return word_in(self.take(address, 8), 0)

    def text(self, address: int) -> str:
        data = self.up_to(address, 128)
        if b"\0" not in data:
            data = self.up_to(address, _MAX_TEXT_BYTES)
        return data.partition(b"\0")[0].decode(errors="backslashreplace")


class ConstantMemory(Memory):
    """Caches memory that does not change: a mapped assembly."""

    def __init__(self, read: Read, max_bytes: int) -> None:
        super().__init__(read)
        self._blocks: dict[int, bytes] = {}
        self._max_blocks = max_bytes >> _BLOCK_BITS

    def take(self, address: int, size: int) -> bytes:
        start = address & _BLOCK_BYTES - 1
        if size == 0 or size > _BLOCK_BYTES:
            return super().take(address, size)
        data = self._block(address)[start : start + size]
        rest = size - len(data)
        return data + self._block(address + len(data))[:rest] if rest else data

    def up_to(self, address: int, size: int) -> bytes:
        try:
            return self.take(address, size)
        except UnreadableError:
            return self._block(address)[address & _BLOCK_BYTES - 1 :][:size]

    def u8(self, address: int) -> int:
        return self._block(address)[address & _BLOCK_BYTES - 1]

    def u16(self, address: int) -> int:
        start = address & _BLOCK_BYTES - 1
        if start > _BLOCK_BYTES - 2:
            return super().u16(address)
        return int(read_u16_le(self._block(address), start))

    def u32(self, address: int) -> int:
        start = address & _BLOCK_BYTES - 1
        if start > _BLOCK_BYTES - 4:
            return super().u32(address)
        return int(read_i32_le(self._block(address), start)) & 0xFFFFFFFF

    def _block(self, address: int) -> bytes:
        number = address >> _BLOCK_BITS
        block = self._blocks.get(number)
        if block is None:
            block = super().take(number << _BLOCK_BITS, _BLOCK_BYTES)
            if len(self._blocks) >= self._max_blocks:
                self._blocks.clear()
            self._blocks[number] = block
        return block


class CopiedMemory(Memory):
    """Bytes whose addresses start at 0."""

    def __init__(self, data: bytes) -> None:
        super().__init__(lambda at, size: data[at : at + size] if 0 <= at < len(data) else b"")
