"""Reading DWARF's numbers, with every read checked against the end."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError

POINTER_OMITTED: Final = 0xFF
POINTER_FORMAT: Final = 0x0F
_POINTER_BASE: Final = 0x70
_RELATIVE_TO_ITSELF: Final = 0x10
_RELATIVE_TO_DATA: Final = 0x30
_MAX_LEB128_BITS: Final = 70
_CUT: Final = "a table ends in the middle of an entry"


@mypyc_attr(acyclic=True)
class Cursor:
    """A position in `data`, whose first byte has the link address `address`."""

    def __init__(self, data: bytes, address: int = 0, word_size: int = 8) -> None:
        self.data = data
        self.address = address
        self.word_size = word_size
        self.position = 0

    def at_end(self) -> bool:
        return self.position >= len(self.data)

    def byte(self) -> int:
        position = self.position
        if position >= len(self.data):
            raise BadFileError(_CUT)
        self.position = position + 1
        return self.data[position]

    def take(self, size: int) -> bytes:
        if self.position + size > len(self.data):
            raise BadFileError(_CUT)
        self.position += size
        return self.data[self.position - size : self.position]

    def block(self) -> bytes:
        """Bytes that follow their own length."""
        return self.take(self.uleb128())

    def string(self) -> bytes:
        end = self.data.find(b"\0", self.position)
        if end < 0:
            raise BadFileError("a string has no end")
        return self.take(end + 1 - self.position)[:-1]

    def unsigned(self, size: int) -> int:
        value = 0
        for index in range(size):
            value |= self.byte() << 8 * index
        return value

    def signed(self, size: int) -> int:
        return _sign_extend(self.unsigned(size), 8 * size)

    def uleb128(self) -> int:
        value = 0
        for shift in range(0, _MAX_LEB128_BITS, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadFileError("a number has no end")

    def sleb128(self) -> int:
        start = self.position
        value = self.uleb128()
        return _sign_extend(value, 7 * (self.position - start))

    def pointer(self, encoding: int, data_base: int = 0) -> int:
        """A pointer in one of the DW_EH_PE encodings."""
        here = self.address + self.position
        value = self._number(encoding & POINTER_FORMAT)
        base = encoding & _POINTER_BASE
        if base == _RELATIVE_TO_ITSELF:
            # An unsigned distance leads backwards by wrapping around.
            return here + value if encoding & 8 else (here + value) % (1 << 8 * self.word_size)
        if base == _RELATIVE_TO_DATA:
            return data_base + value
        if base:
            raise BadFileError(f"unknown pointer encoding {encoding:#x}")
        return value

    def _number(self, form: int) -> int:
        is_signed, width = form & 8, form & 7
        if width == 1:
            return self.sleb128() if is_signed else self.uleb128()
        if width > 4:
            raise BadFileError(f"unknown pointer format {form:#x}")
        size = 1 << width - 1 if width else self.word_size
        return self.signed(size) if is_signed else self.unsigned(size)


def _sign_extend(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> bits - 1 else value
