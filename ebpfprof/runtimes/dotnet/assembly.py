"""An assembly's PE image, as it lies in the process."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.runtimes.dotnet.memory import Memory, check, u16_in, u32_in
from ebpfprof.runtimes.dotnet.metadata import MAGIC

_PE32_PLUS: Final = 0x20B
_DEBUG_DIRECTORY: Final = 6
_CLI_DIRECTORY: Final = 14
_CLI_HEADER_BYTES: Final = 72
_SECTION_BYTES: Final = 40
_MAX_SECTIONS: Final = 16
_DEBUG_ENTRY_BYTES: Final = 28
_MAX_DEBUG_ENTRIES: Final = 16


class PeImage:
    """The runtime maps a precompiled assembly by its sections, and any other as a plain file."""

    def __init__(self, memory: Memory, base: int) -> None:
        self.memory = memory
        self._base = base
        check(memory.take(base, 2) == b"MZ", "an assembly")
        start = base + memory.u32(base + 0x3C)
        header = memory.take(start, 26)
        count = u16_in(header, 6)
        check(header[:4] == b"PE\0\0" and count <= _MAX_SECTIONS, "an assembly")
        self._directories = start + (136 if u16_in(header, 24) == _PE32_PLUS else 120)
        self._sections = memory.take(start + 24 + u16_in(header, 20), count * _SECTION_BYTES)
        self._is_plain_file = True
        self.metadata_address = self._find_metadata()
        if not self.metadata_address:
            self._is_plain_file = False
            self.metadata_address = self._find_metadata()
        check(self.metadata_address, "an assembly")

    def debug_data(self, kind: int) -> tuple[int, int]:
        """The address and size of the first such entry of the debug directory, or zeros."""
        offset, size = self._directory(_DEBUG_DIRECTORY)
        for index in range(min(size // _DEBUG_ENTRY_BYTES, _MAX_DEBUG_ENTRIES)):
            address = self._address_of(offset) + index * _DEBUG_ENTRY_BYTES
            entry = self.memory.take(address, _DEBUG_ENTRY_BYTES)
            # A precompiled assembly also refers to a native PDB, with another version.
            if u32_in(entry, 12) == kind and u16_in(entry, 8) >= 0x100:
                return self._address_of(u32_in(entry, 20)), u32_in(entry, 16)
        return 0, 0

    def _find_metadata(self) -> int:
        try:
            header = self.memory.take(self._address_of(self._directory(_CLI_DIRECTORY)[0]), 12)
            if u32_in(header, 0) != _CLI_HEADER_BYTES:
                return 0
            address = self._address_of(u32_in(header, 8))
            return address if self.memory.take(address, 4) == MAGIC else 0
        except BadFileError:
            return 0

    def _directory(self, number: int) -> tuple[int, int]:
        entry = self.memory.take(self._directories + 8 * number, 8)
        return u32_in(entry, 0), u32_in(entry, 4)

    def _address_of(self, relative: int) -> int:
        if not self._is_plain_file:
            return self._base + relative
        sections = self._sections
        for at in range(0, len(sections), _SECTION_BYTES):
            offset = relative - u32_in(sections, at + 12)
            if 0 <= offset < u32_in(sections, at + 16):
                return self._base + u32_in(sections, at + 20) + offset
        raise BadFileError("an assembly has an unknown layout")
