"""Opening files in folders that others control."""

import ctypes
import errno
import fcntl
import io
import os
import stat
import struct
import weakref
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ebpfprof.syscalls import libc

_OPENAT2 = 437  # on every CPU
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16
_ATTEMPTS = 4  # the kernel gives up on ".." when anything is renamed or mounted meanwhile


class Root:
    """A folder that no path and no link leads out of. It stays open while anyone holds it."""

    def __init__(self, path: str, within: int | None = None) -> None:
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY, dir_fd=within)
        weakref.finalize(self, os.close, self._fd)

    def open(self, path: str, inode: int | None = None) -> int | None:
        """A descriptor of a regular file, for the caller to close."""
        with suppress(OSError):
            return None if "\0" in path else _reopen(self._handle(os.fsencode(path)), inode)
        return None

    def folder(self, path: str) -> "Root | None":
        with suppress(OSError):
            handle = self._handle(os.fsencode(path))
            try:
                return Root(".", handle)
            finally:
                os.close(handle)
        return None

    def names(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(f"/proc/self/fd/{self._fd}")
        return []

    def handle_of(self, name: str) -> int | None:
        """Of an entry of this very folder, be it a link. It is for the caller to close."""
        with suppress(OSError, ValueError):
            return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._fd)
        return None

    def open_entry(self, name: str) -> int | None:
        """As `open`, but it follows no link."""
        handle = self.handle_of(name)
        with suppress(OSError):
            return None if handle is None else _reopen(handle, None)
        return None

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self._fd)

    def identity(self) -> tuple[int, int]:
        """Its mount and its inode. No other root has them while this one is open."""
        return mount_of(self._fd), os.fstat(self._fd).st_ino

    def _handle(self, path: bytes) -> int:
        resolve = _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
        how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, resolve)
        for _ in range(_ATTEMPTS):
            handle: int = libc.syscall(_OPENAT2, self._fd, path, how, ctypes.c_size_t(len(how)))
            if handle >= 0:
                return handle
            if ctypes.get_errno() != errno.EAGAIN:
                break
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Origin(NamedTuple):
    """Where a file lies in the eyes of those who run it. Its debug files are looked for there."""

    root: Root
    path: str


def open_regular(path: str, inode: int | None = None) -> int | None:
    """As `Root.open`, for a path that the user or the kernel vouches for."""
    with suppress(OSError, ValueError):
        return _reopen(os.open(path, os.O_PATH), inode)
    return None


def read_at_most(file: BinaryIO, limit: int) -> bytes:
    """`file.read(limit)` would allocate the limit, however short the file."""
    data = io.BytesIO()
    while data.write(file.read(min(limit - data.tell(), 1 << 20))):
        pass
    return data.getvalue()


def status_of(fd: int) -> os.stat_result | None:
    """None once its file system has failed, as NFS and FUSE can at any moment."""
    try:
        return os.fstat(fd)
    except OSError:
        return None


def close(fd: int) -> None:
    """Such a file system fails this too, though the descriptor is closed."""
    with suppress(OSError):
        os.close(fd)


def copy_for(owner: object, fd: int) -> int:
    """A descriptor that stays open as long as its owner lives, whatever becomes of `fd`."""
    copy = os.dup(fd)
    weakref.finalize(owner, close, copy)
    return copy


def mount_of(fd: int) -> int:
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as file:
        return int(file.read().partition(b"mnt_id:")[2].split()[0])


def generation_of(fd: int) -> int:
    """It tells the files apart that have had an inode number in turn. 0 if it is not known."""
    try:
        return int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))[:4], "little")
    except OSError:
        return 0


def _reopen(handle: int, inode: int | None) -> int | None:
    """Looks first: merely opening a device or a pipe can block, or set something off."""
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode) or inode not in (None, status.st_ino):
            return None
        # Without the flag, a lease on the file would make us wait for its holder.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)
