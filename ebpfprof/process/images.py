"""The code behind mappings, opened once however many processes map it."""

import os

from ebpfprof.binary.eh_frame import EhFrame, Fde
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.events import FileSource, Mapped


class Image:
    """An ELF file, or code that has none: anonymous, foreign, or out of our reach."""

    def __init__(self, first_mapping: Mapped, elf: Elf | None, is_unreadable: bool) -> None:
        self._first_mapping = first_mapping
        self.path = first_mapping.path
        self.elf = elf
        self.eh_frame = EhFrame(elf) if elf else None
        self.is_unreadable = is_unreadable

    def address_of(self, offset: int) -> int:
        """The link address of a file offset. Outside ELF segments the offset serves as one."""
        address = self.elf.link_address(offset) if self.elf else None
        return offset if address is None else address

    def entry_at(self, address: int) -> Fde | None:
        """The unwind table's entry, which also tells the function's bounds."""
        try:
            return self.eh_frame.find(address) if self.eh_frame else None
        except BadFileError:
            return None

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
    def __init__(self, files: FileSource) -> None:
        self._files = files
        self._by_identity: dict[tuple[int, int, int, int], Image] = {}
        self._without_file: dict[tuple[str, int], Image] = {}
        self._descriptors: list[int] = []

    def behind(self, mapped: Mapped, pid: int) -> Image:
        fd = self._files.open_mapped(mapped, pid)
        if fd is None:
            key = (mapped.path, mapped.inode)
            if key not in self._without_file:
                self._without_file[key] = Image(mapped, None, is_unreadable=mapped.inode != 0)
            return self._without_file[key]

        # Size and time tell a file that was rewritten in place from its former self.
        status = os.fstat(fd)
        identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if identity in self._by_identity:
            os.close(fd)
        else:
            self._descriptors.append(fd)
            self._by_identity[identity] = Image(mapped, _parse(fd), is_unreadable=False)
        return self._by_identity[identity]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _parse(fd: int) -> Elf | None:
    try:
        return Elf(fd)
    except BadFileError:
        return None
