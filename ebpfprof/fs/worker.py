"""The system calls that can block on a file system, and the worker process that makes them.

The process runs this file as a script, so only the standard library is imported here.
"""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Callable
from contextlib import suppress

RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_CACHED = 0x20  # from Linux 5.12
MAX_MESSAGE_BYTES = 136 << 10  # under the default size of a socket's buffer

_OPENAT2 = 437  # on every CPU
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_ATTEMPTS = 4  # the kernel gives up on ".." when anything is renamed or mounted meanwhile
_FILES_KEPT_S = 1  # an open file keeps its mount busy
_MAX_FILES = 64
_EXIT_AFTER_S = 60

_libc = ctypes.CDLL(None, use_errno=True)


def look_up(root: int, path: bytes, flags: int, resolve: int = 0) -> int:
    """Returns an O_PATH descriptor. No symbolic link leads out of the root."""
    resolve |= _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
    how = struct.pack("=QQQ", flags | os.O_PATH | os.O_CLOEXEC, 0, resolve)
    for _ in range(1 if resolve & RESOLVE_CACHED else _ATTEMPTS):
        handle: int = _libc.syscall(_OPENAT2, root, path, how, ctypes.c_size_t(len(how)))
        if handle >= 0:
            return handle
        if ctypes.get_errno() != errno.EAGAIN:
            break
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def reopen(handle: int, inode: int | None = None) -> int:
    """Checks the type first: opening a device or a pipe can block, or have side effects."""
    status = os.fstat(handle)
    if not stat.S_ISREG(status.st_mode) or inode not in (None, status.st_ino):
        raise OSError(errno.ENOENT, "not the regular file that was asked for")
    # Without the flag, a lease on the file would make us wait for its holder.
    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)


def list_folder(handle: int) -> list[str]:
    return os.listdir(f"/proc/self/fd/{handle}")


def remove(handle: int, name: str) -> None:
    os.unlink(name, dir_fd=handle)


class _Files:
    """Files stay open between reads, since FUSE and NFS may drop cached pages at each open."""

    def __init__(self) -> None:
        self.open: dict[tuple[int, int], int] = {}

    def check(self, handle: int, inode: int | None = None) -> int:
        status = os.fstat(handle)
        key = (status.st_dev, status.st_ino)
        if key not in self.open or inode not in (None, status.st_ino):
            if len(self.open) == _MAX_FILES:
                self.close()
            self.open[key] = reopen(handle, inode)
        return self.open[key]

    def read(self, handle: int, size: int, offset: int) -> bytes:
        return os.pread(self.check(handle), size, offset)

    def close(self) -> None:
        while self.open:
            with suppress(OSError):
                os.close(self.open.popitem()[1])


def _serve() -> None:
    """Answers requests on standard input.

    A request is a call's name and arguments, with a descriptor. An answer is the result or the
    error, and the seconds that the call has waited.
    """
    import pickle  # noqa: PLC0415 - the profiler imports this file at each start
    import socket  # noqa: PLC0415
    import time  # noqa: PLC0415

    files, channel = _Files(), socket.socket(fileno=0)
    calls: dict[str, Callable[..., object]] = {
        call.__name__: call
        for call in (look_up, list_folder, remove, os.fstat, files.check, files.read)
    }
    channel.send(b"!")  # ready
    while True:
        channel.settimeout(_FILES_KEPT_S if files.open else _EXIT_AFTER_S)
        try:
            request, handles, _, _ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, 1)
        except TimeoutError:
            if not files.open:
                return
            files.close()
            continue
        if not request:
            return
        name, *arguments = pickle.loads(request)
        started = time.monotonic() - time.process_time()
        try:
            result = calls[name](handles[0], *arguments)
        except OSError as error:
            result = error
        waited_s = time.monotonic() - time.process_time() - started
        found = [result] if name == "look_up" and isinstance(result, int) else []
        answer = pickle.dumps((result, waited_s))
        if len(answer) > MAX_MESSAGE_BYTES:
            answer = pickle.dumps((OSError(errno.EMSGSIZE, "the answer is too long"), waited_s))
        socket.send_fds(channel, [answer], found)
        for fd in (*handles, *found):
            os.close(fd)


if __name__ == "__main__":
    _serve()
