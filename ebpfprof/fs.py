"""Opening files in folders that others control."""

import ctypes
import errno
import os
import stat
import struct
import weakref
from contextlib import suppress
from typing import NamedTuple

_OPENAT2 = 437  # on every CPU
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_ATTEMPTS = 4  # the kernel gives up on ".." when anything is renamed or mounted meanwhile

_libc = ctypes.CDLL(None, use_errno=True)


class Root:
    """A folder that no path and no link leads out of. It stays open while anyone holds it."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._fd)

    def open(self, path: str) -> int | None:
        """A descriptor of a regular file, for the caller to close."""
        with suppress(OSError):
            return None if "\0" in path else _reopen(self._handle(os.fsencode(path)))
        return None

    def identity(self) -> tuple[int, int]:
        """Its mount and its inode. No other root has them while this one is open."""
        with open(f"/proc/self/fdinfo/{self._fd}", "rb", buffering=0) as file:
            mount = file.read().partition(b"mnt_id:")[2].split()[0]
        return int(mount), os.fstat(self._fd).st_ino

    def _handle(self, path: bytes) -> int:
        resolve = _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
        how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, resolve)
        for _ in range(_ATTEMPTS):
            handle: int = _libc.syscall(_OPENAT2, self._fd, path, how, ctypes.c_size_t(len(how)))
            if handle >= 0:
                return handle
            if ctypes.get_errno() != errno.EAGAIN:
                break
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Origin(NamedTuple):
    """Where a file lies in the eyes of those who run it. Its debug files are looked for there."""

    root: Root
    path: str


def open_regular(path: str) -> int | None:
    """As `Root.open`, for a path that the user or the kernel vouches for."""
    with suppress(OSError, ValueError):
        return _reopen(os.open(path, os.O_PATH))
    return None


def _reopen(handle: int) -> int | None:
    """Looks first: merely opening a device or a pipe can block, or set something off."""
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            return None
        # Without the flag, a lease on the file would make us wait for its holder.
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)
