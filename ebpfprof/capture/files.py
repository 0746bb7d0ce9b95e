"""Finds the code that runs on this host: mapped files, the vDSO and the kernel."""

import ctypes
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.binary.elf import build_id_in
from ebpfprof.capture import procfs
from ebpfprof.events import Mapped

_KALLSYMS_BLOCK_BYTES = 256 << 10


class HostFiles:
    def open_mapped(self, mapped: Mapped, pid: int) -> int | None:
        if not mapped.inode:
            return _own_vdso() if mapped.path == "[vdso]" else None
        for path in _routes_to(mapped, pid):
            with suppress(OSError):
                return _open_if_same(path, mapped.inode)
        return None

    def kernel_symbols(self) -> Iterator[list[bytes]]:
        with suppress(OSError), open("/proc/kallsyms", "rb", _KALLSYMS_BLOCK_BYTES) as file:
            while lines := file.readlines(_KALLSYMS_BLOCK_BYTES):
                yield lines

    def kernel_build_id(self) -> str:
        with suppress(OSError), open("/sys/kernel/notes", "rb") as file:
            return build_id_in(file.read())
        return ""


def _routes_to(mapped: Mapped, pid: int) -> Iterator[str]:
    """The first reaches deleted files too. The third is for when the process is gone."""
    span = f"{mapped.start:x}-{mapped.end:x}"
    yield f"/proc/{pid}/map_files/{span}"
    yield f"/proc/{pid}/root{mapped.path}"
    yield mapped.path
    yield f"/proc/{pid}/exe"
    # Once a main thread has exited, only the others have a view.
    for tid in procfs.thread_ids(pid)[1:2]:
        yield f"/proc/{tid}/map_files/{span}"
        yield f"/proc/{tid}/root{mapped.path}"


def _open_if_same(path: str, inode: int) -> int:
    # Look first: merely opening a device or a pipe can block, or set something off.
    handle = os.open(path, os.O_PATH)
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode) or status.st_ino != inode:
            raise FileNotFoundError(path)
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)


def _own_vdso() -> int | None:
    """All processes of our word size share it, so it is there even when the target is not."""
    for event in procfs.snapshot(os.getpid(), 0):
        if isinstance(event, Mapped) and event.path == "[vdso]":
            fd = os.memfd_create("vdso")
            os.write(fd, ctypes.string_at(event.start, event.end - event.start))
            return fd
    return None
