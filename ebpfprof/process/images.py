"""The code behind mappings, opened once however many processes map it."""

import os

from ebpfprof.binary.debug_file import DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import Tables
from ebpfprof.events import FileSource, Mapped, OpenFile


class Image:
    """An ELF file, or code that has none: anonymous, foreign, or out of our reach."""

    def __init__(self, first_mapping: Mapped, tables: Tables | None, is_unreadable: bool) -> None:
        self._first_mapping = first_mapping
        self.path = first_mapping.path
        self.tables = tables
        self.elf = tables.elf if tables else None
        self.is_unreadable = is_unreadable

    def address_of(self, offset: int) -> int:
        """The link address of a file offset. Outside ELF segments the offset serves as one."""
        address = self.elf.link_address(offset) if self.elf else None
        return offset if address is None else address

    def first_load_bias(self) -> int:
        """Run-time minus link address, in the first process in which the image was seen."""
        mapped = self._first_mapping
        mapped_end = mapped.file_offset + mapped.end - mapped.start
        bias = mapped.start - mapped.file_offset
        for segment in self.elf.code_segments() if self.elf else []:
            if segment.offset < mapped_end and mapped.file_offset < segment.offset + segment.size:
                return bias + segment.offset - segment.address
        return bias


class Images:
    def __init__(self, files: FileSource, search: DebugSearch | None = None) -> None:
        self._files = files
        self._search = search or DebugSearch()
        self._by_identity: dict[tuple[int, int, int, int], Image] = {}
        self._without_file: dict[tuple[str, int], Image] = {}
        self._descriptors: list[int] = []

    def behind(self, mapped: Mapped, pid: int) -> Image:
        file = self._files.open_mapped(mapped, pid)
        if file is None:
            key = (mapped.path, mapped.inode)
            if key not in self._without_file:
                has_file = mapped.inode != 0 or mapped.path == "[vdso]"
                self._without_file[key] = Image(mapped, None, is_unreadable=has_file)
            return self._without_file[key]

        # Size and time tell a file that was rewritten in place from its former self.
        fd = file.fd
        status = os.fstat(fd)
        identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if identity in self._by_identity:
            os.close(fd)
        else:
            self._descriptors.append(fd)
            self._by_identity[identity] = Image(mapped, self._parse(file), is_unreadable=False)
        return self._by_identity[identity]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _parse(self, file: OpenFile) -> Tables | None:
        try:
            return Tables(Elf(file.fd), self._search, file.origin)
        except BadFileError:
            return None
