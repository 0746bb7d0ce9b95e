"""Opens and reads files in folders that other users control. Start at `Root`.

A file on a mount that can stall (mounts.py) is never opened in this process, where even closing it
could block for ever. Its descriptor is "guarded": an O_PATH one, which `read` and `stat` pass to a
worker process (guard.py, worker.py) and then wait for with a timeout (stalls.py).
"""

import errno
import fcntl
import io
import os
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ebpfprof.errors import ProfilerError
from ebpfprof.fs import mounts, worker
from ebpfprof.fs.mounts import mount_of
from ebpfprof.fs.stalls import StalledError
from ebpfprof.syscalls import buffer, libc

_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16
_OVERLAYFS, _BTRFS = 0x794C7630, 0x9123683E
_WORKER_READ_BYTES = 128 << 10
_MAX_BYTES_IN_MEMORY = 256 << 20

_Result = TypeVar("_Result")
FileIdentity = tuple[int, int, int | str]


class PathHandle:
    """An O_PATH descriptor of a file or folder. It is closed when this object is freed."""

    _FLAGS = os.O_PATH

    def __init__(self, path: str | int, pid: int | None = None) -> None:
        """Takes an O_PATH descriptor, or a trusted path: one from the user or the kernel."""
        self.fd = path if isinstance(path, int) else os.open(path, self._FLAGS)
        self.pid = pid  # of a process that has its mount
        weakref.finalize(self, os.close, self.fd)

    @cached_property
    def mount(self) -> int:
        return mount_of(self.fd)

    @cached_property
    def is_local(self) -> bool:
        return mounts.describe(self.mount, self.pid).is_local

    def identity(self) -> FileIdentity:
        """Returns the mount, device and inode. Where stat could stall, the path replaces them."""
        if not self.is_local:
            return self.mount, 0, _path_of(self.fd)
        status = os.fstat(self.fd)
        return self.mount, status.st_dev, status.st_ino

    def open_file(self, inode: int | None = None) -> int | None:
        """Opens it if it is a regular file with that inode. Raises StalledError."""
        return _unless_failed(lambda: self._reopen(inode))

    def _reopen(self, inode: int | None) -> int:
        if self.is_local:
            return worker.reopen(self.fd, inode)
        _in_worker(self.fd, "check", inode)
        return os.dup(self.fd)


_Handle = TypeVar("_Handle", bound=PathHandle)


class Root(PathHandle):
    """A folder that acts as the root directory: no path and no symbolic link leads out of it."""

    _FLAGS = os.O_PATH | os.O_DIRECTORY

    def open(self, path: str, inode: int | None = None) -> int | None:
        """Like `open_file`, for a path under this root."""
        return _unless_failed(lambda: self._adopt(PathHandle(self._find(path)))._reopen(inode))

    def folder(self, path: str) -> "Root | None":
        with suppress(OSError):
            return self._adopt(Root(self._find(path, os.O_DIRECTORY)))
        return None

    def names(self) -> list[str]:
        with suppress(OSError):
            return (
                worker.list_folder(self.fd) if self.is_local else _in_worker(self.fd, "list_folder")
            )
        return []

    def handle_of(self, name: str) -> int | None:
        """Returns an O_PATH descriptor of an entry, without following a symbolic link."""
        with suppress(OSError):
            return self._find(name, os.O_NOFOLLOW)
        return None

    def open_entry(self, name: str) -> int | None:
        """Like `open`, but it does not follow a symbolic link."""
        handle = self.handle_of(name)
        with suppress(StalledError):
            return None if handle is None else self._adopt(PathHandle(handle)).open_file()
        return None

    def remove(self, name: str) -> None:
        if self.is_local:
            worker.remove(self.fd, name)
        else:
            _in_worker(self.fd, "remove", name)

    def _adopt(self, found: _Handle) -> _Handle:
        """Passes on what is known of our mount, which stays true while this root is open."""
        found.pid = self.pid
        if found.mount == self.mount:
            found.is_local = self.is_local
        return found

    def _find(self, path: str, flags: int = 0) -> int:
        """Needs no worker if the kernel has the whole path cached, or if all mounts are local."""
        if "\0" in path:
            raise FileNotFoundError(path)
        name = os.fsencode(path)
        found = _try_look_up(self.fd, name, flags, worker.RESOLVE_CACHED)
        if found is None and self.is_local:
            found = _try_look_up(self.fd, name, flags, worker.RESOLVE_NO_XDEV)
            if found is None:
                found = self._find_by_steps(name, flags)
        if found is None:
            from ebpfprof.fs import guard  # noqa: PLC0415 - most hosts need no worker

            # The final mount is unknown, so the path's first folders serve as its key.
            parts = tuple(path.split("/"))
            found = guard.call((self.mount, parts[:3]), parts[:-1], self.fd, "look_up", name, flags)
        return found

    def _find_by_steps(self, path: bytes, flags: int) -> int | None:
        """Stops at a mount that can stall, and at a link, which could lead to one."""
        *parents, last = filter(None, (b"./" + path).split(b"/"))
        if b".." in (*parents, last):
            return None
        folder = self
        for name in parents:
            found = _try_look_up(folder.fd, name, os.O_DIRECTORY, worker.RESOLVE_NO_SYMLINKS)
            if found is None or not (folder := folder._adopt(Root(found))).is_local:
                return None
        return _try_look_up(folder.fd, last, flags, worker.RESOLVE_NO_SYMLINKS)


class Origin(NamedTuple):
    """A file's path as the process that maps it sees it. Debug files are searched there."""

    root: Root
    path: str


def _check_openat2() -> None:
    """Without it, no file could be found inside a process's root."""
    root = PathHandle("/")
    try:
        os.close(worker.look_up(root.fd, b"/", 0))
    except OSError as error:
        raise ProfilerError(
            f"the system call openat2 is refused ({error.strerror}): allow it in the seccomp "
            "profile, and under systemd leave out RestrictSUIDSGID"
        ) from None


def open_regular(path: str, inode: int | None = None) -> int | None:
    """Opens a regular file that the user has named. It is not guarded, so it may block."""
    with suppress(OSError, ValueError):
        handle = PathHandle(path)
        return worker.reopen(handle.fd, inode)
    return None


def open_link(pid: int, link: str, inode: int | None = None) -> int | None:
    """Like `PathHandle.open_file`, for a link in /proc/PID."""
    return _unless_failed(lambda: PathHandle(f"/proc/{pid}/{link}", pid).open_file(inode))


def is_guarded(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH)


def read(fd: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(fd, size, offset)
    except OSError as error:
        if error.errno != errno.EBADF or not is_guarded(fd):
            raise
    pieces = []
    for start in range(offset, offset + size, _WORKER_READ_BYTES):
        pieces.append(_in_worker(fd, "read", min(offset + size - start, _WORKER_READ_BYTES), start))
        if len(pieces[-1]) < _WORKER_READ_BYTES:
            break
    return b"".join(pieces)


def read_at_most(file: BinaryIO, limit: int) -> bytes:
    """`file.read(limit)` would allocate the limit, however short the file."""
    data = io.BytesIO()
    while data.write(file.read(min(limit - data.tell(), 1 << 20))):
        pass
    return data.getvalue()


def stat(fd: int) -> os.stat_result:
    return _in_worker(fd, "fstat") if is_guarded(fd) else os.fstat(fd)


def status_of(fd: int) -> os.stat_result | None:
    """Returns None if the file system has failed, as NFS and FUSE can. Raises StalledError."""
    return _unless_failed(lambda: stat(fd))


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    """Includes ctime, which alone changes with every write: a copy can keep size and mtime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def close(fd: int) -> None:
    """Ignores the error of a failed file system, since the descriptor is closed anyway."""
    with suppress(OSError):
        os.close(fd)


def copy_for(owner: object, fd: int) -> int:
    """Returns a duplicate of `fd` that is closed when `owner` is freed."""
    copy = os.dup(fd)
    weakref.finalize(owner, close, copy)
    return copy


def keeps_a_mount_busy(fd: int) -> bool:
    return mount_of(fd) not in mounts.permanent_mounts()


def content_for(owner: object, fd: int) -> int:
    """Like `copy_for`, but copies to memory if the file would keep a mount busy and is not huge."""
    if not keeps_a_mount_busy(fd) or (size := stat(fd).st_size) > _MAX_BYTES_IN_MEMORY:
        return copy_for(owner, fd)
    with open(os.memfd_create("copy"), "wb") as copy:
        copy.write(read(fd, size, 0))
        return copy_for(owner, copy.fileno())


def generation_of(fd: int) -> int:
    """Distinguishes files that have had the same inode number. 0 if it is unknown."""
    try:
        return int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))[:4], "little")
    except OSError:
        return 0


def has_several_devices(fd: int) -> bool:
    """On overlayfs and btrfs, stat can give another device than the records of mappings do."""
    if is_guarded(fd):
        return mounts.describe(mount_of(fd), None).may_be_overlay
    answer = buffer(bytes(256))  # struct statfs begins with the type
    libc.fstatfs(fd, answer)
    return int.from_bytes(answer.raw[:4], "little") in (_OVERLAYFS, _BTRFS)


def _unless_failed(call: Callable[[], _Result]) -> _Result | None:
    """A stall is still raised, since it says nothing about the file."""
    try:
        return call()
    except StalledError:
        raise
    except OSError:
        return None


def _try_look_up(root: int, path: bytes, flags: int, resolve: int) -> int | None:
    """Returns None if the restriction in `resolve` prevents the lookup."""
    try:
        return worker.look_up(root, path, flags, resolve)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EPERM):
            _check_openat2()
        if error.errno in (errno.EAGAIN, errno.EXDEV, errno.ELOOP, errno.EINVAL):
            return None
        raise


def _path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def _in_worker(fd: int, *request: object) -> Any:
    from ebpfprof.fs import guard  # noqa: PLC0415 - most hosts need no worker

    return guard.call(mount_of(fd), _path_of(fd), fd, *request)
