"""Opening and reading files in folders that others control.

A file on a mount that can stall is never opened in this process, where even closing it could
wait for ever. Its descriptor is an O_PATH one, which `read` and `stat` hand to a worker.
"""

import errno
import fcntl
import io
import os
import struct
import weakref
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
_BYTES_IN_AN_ANSWER = 128 << 10
_MAX_BYTES_IN_MEMORY = 256 << 20


class Handle:
    """Holds on to a file or a folder without opening it, for as long as anyone holds this."""

    _FLAGS = os.O_PATH

    def __init__(self, path: str | int, pid: int | None = None) -> None:
        """Takes an O_PATH descriptor, or a path that the user or the kernel vouches for."""
        self.fd = path if isinstance(path, int) else os.open(path, self._FLAGS)
        self.pid = pid  # of a process that sees it
        weakref.finalize(self, os.close, self.fd)

    @cached_property
    def mount(self) -> int:
        return mount_of(self.fd)

    @cached_property
    def is_local(self) -> bool:
        return mounts.describe(self.mount, self.pid).is_local

    def identity(self) -> tuple[int, int, int | str]:
        """Its mount, device and inode. Where asking could stall, its path stands for the inode."""
        if not self.is_local:
            return self.mount, 0, _path_of(self.fd)
        status = os.fstat(self.fd)
        return self.mount, status.st_dev, status.st_ino

    def open_file(self, inode: int | None = None) -> int | None:
        """A descriptor of a regular file, for the caller to close. Raises StalledError."""
        try:
            if self.is_local:
                return worker.reopen(self.fd, inode)
            _ask(self.fd, "check", inode)
            return os.dup(self.fd)
        except StalledError:
            raise
        except OSError:
            return None


_H = TypeVar("_H", bound=Handle)


class Root(Handle):
    """A folder that no path and no link leads out of."""

    _FLAGS = os.O_PATH | os.O_DIRECTORY

    def open(self, path: str, inode: int | None = None) -> int | None:
        """As `open_file`."""
        try:
            return self._within(Handle(self._find(path))).open_file(inode)
        except StalledError:
            raise
        except OSError:
            return None

    def folder(self, path: str) -> "Root | None":
        with suppress(OSError):
            return self._within(Root(self._find(path, os.O_DIRECTORY)))
        return None

    def names(self) -> list[str]:
        with suppress(OSError):
            return worker.list_folder(self.fd) if self.is_local else _ask(self.fd, "list_folder")
        return []

    def handle_of(self, name: str) -> int | None:
        """Of an entry of this very folder, be it a link. It is for the caller to close."""
        with suppress(OSError):
            return self._find(name, os.O_NOFOLLOW)
        return None

    def open_entry(self, name: str) -> int | None:
        """As `open`, but it follows no link."""
        handle = self.handle_of(name)
        with suppress(StalledError):
            return None if handle is None else self._within(Handle(handle)).open_file()
        return None

    def remove(self, name: str) -> None:
        if self.is_local:
            worker.remove(self.fd, name)
        else:
            _ask(self.fd, "remove", name)

    def _within(self, found: _H) -> _H:
        """What is known of this mount holds for as long as it is open."""
        found.pid = self.pid
        if found.mount == self.mount:
            found.is_local = self.is_local
        return found

    def _find(self, path: str, flags: int = 0) -> int:
        """By itself, if the kernel has the whole path cached or it stays on local mounts."""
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

            # It is not known which mount the path leads to, so its beginning stands for that.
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
            if found is None or not (folder := folder._within(Root(found))).is_local:
                return None
        return _try_look_up(folder.fd, last, flags, worker.RESOLVE_NO_SYMLINKS)


class Origin(NamedTuple):
    """Where a file lies in the eyes of those who run it. Its debug files are looked for there."""

    root: Root
    path: str


def _check_openat2() -> None:
    """Without it, no file could be found inside a process's root."""
    root = Handle("/")
    try:
        os.close(worker.look_up(root.fd, b"/", 0))
    except OSError as error:
        raise ProfilerError(
            f"the system call openat2 is refused ({error.strerror}): allow it in the seccomp "
            "profile, and under systemd leave out RestrictSUIDSGID"
        ) from None


def open_regular(path: str, inode: int | None = None) -> int | None:
    """A true descriptor of a regular file that the user vouches for, and so waits for."""
    with suppress(OSError, ValueError):
        handle = Handle(path)
        return worker.reopen(handle.fd, inode)
    return None


def open_link(pid: int, link: str, inode: int | None = None) -> int | None:
    """As `Handle.open_file`, for what a link in /proc/PID leads to."""
    try:
        handle = Handle(f"/proc/{pid}/{link}", pid)
    except OSError:
        return None
    return handle.open_file(inode)


def is_guarded(fd: int) -> bool:
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH)


def read(fd: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(fd, size, offset)
    except OSError as error:
        if error.errno != errno.EBADF or not is_guarded(fd):
            raise
    pieces = []
    for start in range(offset, offset + size, _BYTES_IN_AN_ANSWER):
        pieces.append(_ask(fd, "read", min(offset + size - start, _BYTES_IN_AN_ANSWER), start))
        if len(pieces[-1]) < _BYTES_IN_AN_ANSWER:
            break
    return b"".join(pieces)


def read_at_most(file: BinaryIO, limit: int) -> bytes:
    """`file.read(limit)` would allocate the limit, however short the file."""
    data = io.BytesIO()
    while data.write(file.read(min(limit - data.tell(), 1 << 20))):
        pass
    return data.getvalue()


def stat(fd: int) -> os.stat_result:
    return _ask(fd, "fstat") if is_guarded(fd) else os.fstat(fd)


def status_of(fd: int) -> os.stat_result | None:
    """None once its file system has failed, as NFS and FUSE can. Raises StalledError."""
    try:
        return stat(fd)
    except StalledError:
        raise
    except OSError:
        return None


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    """Only the time of its last change tells of every write: a copy can keep size and mtime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def close(fd: int) -> None:
    """Such a file system fails this too, though the descriptor is closed."""
    with suppress(OSError):
        os.close(fd)


def copy_for(owner: object, fd: int) -> int:
    """A descriptor that stays open as long as its owner lives, whatever becomes of `fd`."""
    copy = os.dup(fd)
    weakref.finalize(owner, close, copy)
    return copy


def keeps_a_mount_busy(fd: int) -> bool:
    return mount_of(fd) not in mounts.permanent_mounts()


def content_for(owner: object, fd: int) -> int:
    """As `copy_for`, but in memory if the file would keep a mount busy and is not huge."""
    if not keeps_a_mount_busy(fd) or (size := stat(fd).st_size) > _MAX_BYTES_IN_MEMORY:
        return copy_for(owner, fd)
    with open(os.memfd_create("copy"), "wb") as copy:
        copy.write(read(fd, size, 0))
        return copy_for(owner, copy.fileno())


def generation_of(fd: int) -> int:
    """It tells the files apart that have had an inode number in turn. 0 if it is not known."""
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


def _try_look_up(root: int, path: bytes, flags: int, resolve: int) -> int | None:
    """None if it cannot be told under that restriction."""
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


def _ask(fd: int, *request: object) -> Any:
    from ebpfprof.fs import guard  # noqa: PLC0415 - most hosts need no worker

    return guard.call(mount_of(fd), _path_of(fd), fd, *request)
