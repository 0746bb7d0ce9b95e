"""Finds the code that runs on this host: mapped files, the vDSO and the kernel."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

from ebpfprof.capture import procfs, vdso
from ebpfprof.capture.kernel_code import KernelCode
from ebpfprof.capture.syscalls import buffer, libc
from ebpfprof.capture.views import Views
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs import Origin, Root, open_regular

# On overlayfs and btrfs, stat can give another device than the kernel's records of mappings do.
_SEVERAL_DEVICES = (0x794C7630, 0x9123683E)


class HostFiles:
    """A path means something else in each root, and at each moment. What counts is the inode."""

    def __init__(self) -> None:
        self.views = Views()
        self.kernel = KernelCode()
        self._made_at = time.time_ns()
        self._vdsos: dict[bool, int] = {}  # by whether it is a 32-bit one

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        if not mapped.inode:
            return self._open_vdso(mapped) if mapped.path == "[vdso]" else None
        return (
            self._through_process(mapped, pid)
            or self._through_others(mapped, pid)
            or (self._without_process(mapped) if self.views.survey() else None)
        )

    def kernel_symbols(self) -> Iterator[list[bytes]]:
        return self.kernel.symbols()

    def kernel_build_id(self) -> str:
        return self.kernel.build_id()

    def close(self) -> None:
        self.views.expire(0)
        self.kernel.close()
        while self._vdsos:
            os.close(self._vdsos.popitem()[1])

    def _through_others(self, mapped: Mapped, pid: int) -> OpenFile | None:
        # Once a main thread has exited, only the other threads have a view.
        for tid in procfs.thread_ids(pid)[1:2]:
            if file := self._through_process(mapped, tid):
                return file
        return self._without_process(mapped)

    def _through_process(self, mapped: Mapped, pid: int) -> OpenFile | None:
        root = self.views.root_of(pid)
        if root is None:
            return None
        # These two reach deleted files as well. Either fails for want of a capability.
        for link in (f"map_files/{mapped.start:x}-{mapped.end:x}", "exe"):
            fd = open_regular(f"/proc/{pid}/{link}")
            if fd is not None and self._is_the_file(fd, mapped, is_still_mapped=link != "exe"):
                return OpenFile(fd, _origin(mapped.path, root, pid))
        fd = root.open(mapped.path)
        if fd is not None and self._is_the_file(fd, mapped):
            return OpenFile(fd, Origin(root, mapped.path))
        return None

    def _without_process(self, mapped: Mapped) -> OpenFile | None:
        """Where the device does not tell, only a file that no other contests is taken."""
        likely: list[OpenFile] = []
        with ExitStack() as others:
            for fd, root in self.views.candidates(mapped.path, mapped.inode):
                if self._is_the_file(fd, mapped):
                    file = OpenFile(fd, Origin(root, mapped.path) if root else None)
                    if os.fstat(fd).st_dev == mapped.device:
                        return file
                    others.callback(os.close, fd)
                    likely.append(file)
            if len({_version(file.fd) for file in likely}) == 1:
                return likely[0]._replace(fd=os.dup(likely[0].fd))
        return None

    def _is_the_file(self, fd: int, mapped: Mapped, is_still_mapped: bool = False) -> bool:
        """Closes it if not."""
        status = os.fstat(fd)
        is_it = status.st_ino == mapped.inode and (
            is_still_mapped
            or (
                (status.st_dev == mapped.device or _file_system(fd) in _SEVERAL_DEVICES)
                and not self._has_changed(status, mapped)
            )
        )
        if not is_it:
            os.close(fd)
        return is_it

    def _has_changed(self, status: os.stat_result, mapped: Mapped) -> bool:
        """A program that is built anew often gets the inode number of the one before."""
        now = time.time_ns()
        mapped_at = max(now - time.monotonic_ns() + mapped.time, self._made_at)
        changed_at = status.st_ctime_ns if status.st_nlink else status.st_mtime_ns
        return mapped_at < changed_at <= now  # a later time is some other clock's

    def _open_vdso(self, mapped: Mapped) -> OpenFile | None:
        """All processes of one word size share it."""
        is_32_bit = mapped.end <= 1 << 32
        if is_32_bit not in self._vdsos:
            is_like_ours = is_32_bit == (sys.maxsize < 1 << 32)
            fd = self._vdsos[is_32_bit] = os.memfd_create("vdso")
            os.write(fd, vdso.own_vdso() if is_like_ours else vdso.vdso_of_32_bit_processes())
        fd = self._vdsos[is_32_bit]
        return OpenFile(os.dup(fd)) if os.fstat(fd).st_size else None


def _origin(path: str, root: Root, pid: int) -> Origin:
    """/proc gives the paths of a process in a chroot as we see them, and perf as it does."""
    try:
        jail = os.readlink(f"/proc/{pid}/root")
    except OSError:
        jail = "/"
    return Origin(root, path[len(jail) :] if path.startswith(f"{jail}/") else path)


def _version(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_ctime_ns


def _file_system(fd: int) -> int:
    answer = buffer(bytes(256))  # struct statfs begins with the type
    libc.fstatfs(fd, answer)
    return int.from_bytes(answer.raw[:4], "little")
