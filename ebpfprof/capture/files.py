"""Finds the code that runs on this host: mapped files, the vDSO and the kernel."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ebpfprof.binary.elf import build_id_in
from ebpfprof.capture import procfs, vdso
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs import Origin, Root

_KALLSYMS_BLOCK_BYTES = 256 << 10


class HostFiles:
    def __init__(self) -> None:
        self._made_at = time.time_ns()
        self._vdsos: dict[bool, int] = {}  # by whether it is a 32-bit one

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        fd = self._open(mapped, pid)
        return None if fd is None else OpenFile(fd, Origin(Root("/"), mapped.path))

    def _open(self, mapped: Mapped, pid: int) -> int | None:
        if not mapped.inode:
            return self._open_vdso(mapped) if mapped.path == "[vdso]" else None
        for path, is_by_name in _routes_to(mapped, pid):
            # Look first: merely opening a device or a pipe can block, or set something off.
            with suppress(OSError), _handle(path) as handle:
                status = os.fstat(handle)
                is_same = stat.S_ISREG(status.st_mode) and status.st_ino == mapped.inode
                if is_same and not (is_by_name and self._has_changed(status, mapped)):
                    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
        return None

    def close(self) -> None:
        while self._vdsos:
            os.close(self._vdsos.popitem()[1])

    def kernel_symbols(self) -> Iterator[list[bytes]]:
        with suppress(OSError), open("/proc/kallsyms", "rb", _KALLSYMS_BLOCK_BYTES) as file:
            while lines := file.readlines(_KALLSYMS_BLOCK_BYTES):
                yield lines

    def kernel_build_id(self) -> str:
        with suppress(OSError), open("/sys/kernel/notes", "rb") as file:
            return build_id_in(file.read())
        return ""

    def _has_changed(self, status: os.stat_result, mapped: Mapped) -> bool:
        """A program that is built anew often gets the inode number of the one before."""
        now = time.time_ns()
        mapped_at = max(now - time.monotonic_ns() + mapped.time, self._made_at)
        return mapped_at < status.st_ctime_ns <= now  # a later time is some other clock's

    def _open_vdso(self, mapped: Mapped) -> int | None:
        """All processes of one word size share it."""
        is_32_bit = mapped.end <= 1 << 32
        if is_32_bit not in self._vdsos:
            is_like_ours = is_32_bit == (sys.maxsize < 1 << 32)
            fd = self._vdsos[is_32_bit] = os.memfd_create("vdso")
            os.write(fd, vdso.own_vdso() if is_like_ours else vdso.vdso_of_32_bit_processes())
        fd = self._vdsos[is_32_bit]
        return os.dup(fd) if os.fstat(fd).st_size else None


def _routes_to(mapped: Mapped, pid: int) -> Iterator[tuple[str, bool]]:
    """Paths, and whether each goes by the file's name. The others reach deleted files too."""
    span = f"{mapped.start:x}-{mapped.end:x}"
    yield f"/proc/{pid}/map_files/{span}", False
    yield f"/proc/{pid}/root{mapped.path}", True
    yield mapped.path, True  # for when the process is gone
    yield f"/proc/{pid}/exe", False
    # Once a main thread has exited, only the others have a view.
    for tid in procfs.thread_ids(pid)[1:2]:
        yield f"/proc/{tid}/map_files/{span}", False
        yield f"/proc/{tid}/root{mapped.path}", True


@contextmanager
def _handle(path: str) -> Iterator[int]:
    handle = os.open(path, os.O_PATH)
    try:
        yield handle
    finally:
        os.close(handle)
