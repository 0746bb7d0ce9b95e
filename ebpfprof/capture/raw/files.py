"""Finds, on this host, the files that a saved capture speaks of."""

import os
import re
import resource
from collections.abc import Iterator, Sequence

from ebpfprof.capture.limits import lift_limit
from ebpfprof.capture.raw.layout import Fingerprint, fingerprint
from ebpfprof.events import Mapped, OpenFile

_KERNEL_SYMBOL = re.compile(rb"^[0-9a-f]{8,16} \S \S+.*\n", re.MULTILINE)


class SavedFiles:
    """A replayed mapping's inode is the number of its file in the capture."""

    def __init__(self, sysroots: Sequence[str]) -> None:
        lift_limit(resource.RLIMIT_NOFILE)  # each file stays open to the end
        self.missing: dict[str, str] = {}  # by path, what is wrong
        self._roots = [*sysroots, "/"]
        self._contents: dict[int, Fingerprint | bytes] = {}
        self._found: dict[tuple[int, str], int | None] = {}
        self._kernel_symbols: list[bytes] = []
        self._kernel_build_id = ""

    def add(self, content: Fingerprint | bytes) -> None:
        self._contents[len(self._contents) + 1] = content

    def set_kernel_symbols(self, text: bytes) -> None:
        self._kernel_symbols = _KERNEL_SYMBOL.findall(text)

    def set_kernel_build_id(self, build_id: str) -> None:
        self._kernel_build_id = build_id

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        key = (mapped.inode, mapped.path)
        if key not in self._found:
            self._found[key] = self._find(mapped)
        fd = self._found[key]
        return None if fd is None else OpenFile(os.dup(fd))

    def kernel_symbols(self) -> list[list[bytes]]:
        return [self._kernel_symbols] if self._kernel_symbols else []

    def kernel_build_id(self) -> str:
        return self._kernel_build_id

    def close(self) -> None:
        for fd in filter(None, self._found.values()):
            os.close(fd)
        self._found.clear()

    def _find(self, mapped: Mapped) -> int | None:
        wanted = self._contents.get(mapped.inode, Fingerprint())
        if wanted == Fingerprint():
            return None
        if isinstance(wanted, bytes) or wanted.size < 0:
            fd = os.memfd_create("saved")  # of a file that is no ELF file, nothing is needed
            os.write(fd, wanted if isinstance(wanted, bytes) else b"")
            return fd
        problem = "is not there"
        for path in filter(os.path.isfile, self._candidates(mapped.path)):
            try:
                with open(path, "rb") as file:
                    if fingerprint(file.fileno()) == wanted:
                        return os.dup(file.fileno())
                problem = "is there only in another build"
            except OSError as error:
                problem = f"cannot be opened ({error.strerror})"
        self.missing[mapped.path] = problem + (
            f" (build id {wanted.build_id})" if wanted.build_id else ""
        )
        return None

    def _candidates(self, path: str) -> Iterator[str]:
        """Sysroots differ in whether /lib is /usr/lib, and some are just a folder of files."""
        plain, name = path.removeprefix("/usr"), os.path.basename(path)
        for root in self._roots:
            for place in (path, plain, f"/usr{plain}", f"/lib/{name}", f"/{name}"):
                yield root.rstrip("/") + place
