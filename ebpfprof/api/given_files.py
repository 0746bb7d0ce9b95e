"""The ELF files that a caller has named, as if a process had mapped them."""

import os

from ebpfprof import fs
from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import PT_LOAD
from ebpfprof.binary.programs import open_program
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Mapped, OpenFile

ADDRESS_LIMIT = 1 << 60


class GivenFiles:
    """A mapping's inode is the number of its file."""

    def __init__(self) -> None:
        self._root = fs.Root("/")
        self._files: list[OpenFile] = []
        self._by_arch: dict[Arch, str] = {}
        self.mappings: list[Mapped] = []

    def add(self, path: str, address: int) -> None:
        if (fd := fs.open_regular(path)) is None:
            raise ProfilerError(f"{path} is no file that can be read: check the path")
        self._files.append(OpenFile(fd, fs.Origin(self._root, os.path.realpath(path))))
        elf, arch = open_program(path, fd)
        self._by_arch[arch] = path
        linked_at = min(s.address - s.offset for s in elf.segments if s.kind == PT_LOAD)
        bias, added = address - linked_at if address else 0, []
        for segment in elf.code_segments():
            start, end = segment.address + bias, segment.address + segment.size + bias
            if address < 0 or end >= min(ADDRESS_LIMIT, 256**arch.word_size):
                raise ProfilerError(f"{path} cannot lie at {address:#x}: check its address")
            for other in self.mappings:
                if start < other.end and other.start < end:
                    raise ProfilerError(f"{path} overlaps {other.path}: check their addresses")
            added.append(Mapped(0, 1, start, end, segment.offset, len(self._files), path))
        self.mappings += added

    def arch(self) -> Arch:
        if not self._by_arch:
            raise ProfilerError("there are no files to unwind by: give the program and libraries")
        if len(self._by_arch) > 1:
            said = " and ".join(f"{path} is for {a.name}" for a, path in self._by_arch.items())
            raise ProfilerError(f"{said}: give the files of one process")
        return next(iter(self._by_arch))

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        file = self._files[mapped.inode - 1]
        return file._replace(fd=os.dup(file.fd))

    def kernel_symbols(self, addresses: list[int]) -> list[list[bytes]]:
        return []

    def kernel_build_id(self) -> str:
        return ""

    def close(self) -> None:
        while self._files:
            fs.close(self._files.pop().fd)
