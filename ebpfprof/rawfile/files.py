"""Finds the files that a raw capture refers to, on this host or in sysroots."""

import os
import re
from collections.abc import Iterator, Sequence

from ebpfprof.binary.elf import Elf
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs import Origin, Root, open_regular
from ebpfprof.rawfile.layout import Fingerprint, fingerprint

_KERNEL_SYMBOL = re.compile(rb"^[0-9a-f]{8,16} \S \S+.*\n", re.MULTILINE)


class SavedFiles:
    """A replayed mapping's inode is the number of its file in the capture."""

    def __init__(self, sysroots: Sequence[str]) -> None:
        self.missing: dict[str, str] = {}  # by path, what is wrong
        self.vdso_bytes = 0
        self._roots = {folder: Root(folder) for folder in (*sysroots, "/")}
        self._contents: dict[int, Fingerprint | bytes] = {}
        self._found: dict[tuple[int, str], tuple[str, Origin] | None] = {}
        self._kernel_symbols: list[bytes] = []
        self._kernel_build_id = ""

    def add(self, content: Fingerprint | bytes) -> None:
        self._contents[len(self._contents) + 1] = content
        self.vdso_bytes += len(content) if isinstance(content, bytes) else 0

    def set_kernel_symbols(self, text: bytes) -> None:
        self._kernel_symbols = _KERNEL_SYMBOL.findall(text)

    def set_kernel_build_id(self, build_id: str) -> None:
        self._kernel_build_id = build_id

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        wanted = self._contents.get(mapped.inode, Fingerprint())
        if wanted == Fingerprint():
            return None
        if isinstance(wanted, bytes) or wanted.size < 0:
            fd = os.memfd_create("saved")  # of a file that is no ELF file, nothing is needed
            os.fchmod(fd, 0o400)
            os.write(fd, wanted if isinstance(wanted, bytes) else b"")
            return OpenFile(fd)
        key = (mapped.inode, mapped.path)
        if key not in self._found:
            self._found[key] = self._find(mapped.path, wanted)
        if (found := self._found[key]) and (opened := open_regular(found[0])) is not None:
            return OpenFile(opened, found[1])
        return None

    def kernel_symbols(self, addresses: list[int]) -> list[list[bytes]]:
        return [self._kernel_symbols] if self._kernel_symbols else []

    def kernel_build_id(self) -> str:
        return self._kernel_build_id

    def _find(self, path: str, wanted: Fingerprint) -> tuple[str, Origin] | None:
        problem = "is not there"
        for candidate, origin in self._candidates(path):
            if not os.path.isfile(candidate):
                continue
            try:
                with open(candidate, "rb") as file:
                    if fingerprint(file.fileno()) != wanted:
                        problem = "is there only in another build"
                    elif _has_code(Elf(file.fileno())):
                        return candidate, origin
                    else:
                        problem = "is there only cut short, or as a debug file"
            except OSError as error:
                problem = f"cannot be opened ({error.strerror})"
        self.missing[path] = problem + (f" (build id {wanted.build_id})" if wanted.build_id else "")
        return None

    def _candidates(self, path: str) -> Iterator[tuple[str, Origin]]:
        """Sysroots differ in whether /lib is /usr/lib, and some are just a folder of files."""
        plain, name = path.removeprefix("/usr"), os.path.basename(path)
        for folder, root in self._roots.items():
            for place in (path, plain, f"/usr{plain}", f"/lib/{name}", f"/{name}"):
                yield folder.rstrip("/") + place, Origin(root, place)


def _has_code(elf: Elf) -> bool:
    return all(0 < part.size <= elf.size - part.offset for part in elf.code_segments())
