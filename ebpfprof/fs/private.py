"""Opens a folder that only this user can have written to, without following another's link."""

import errno
import os
import pwd
import stat
from contextlib import suppress

from ebpfprof.fs import PathHandle
from ebpfprof.sudo import invoking_user

_MAX_LINKS = 40
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH


def own_cache_folder() -> str:
    """Empty if there is none. Under sudo, the environment may name the invoking user's folders."""
    environment = {} if invoking_user() else os.environ
    if os.path.isabs(chosen := environment.get("XDG_CACHE_HOME", "")):
        return chosen
    with suppress(KeyError):
        home = environment.get("HOME") or pwd.getpwuid(os.geteuid()).pw_dir
        if os.path.isdir(home) and os.path.isabs(home):
            return os.path.join(home, ".cache")
    return ""


def open_private_folder(path: str, create: bool) -> int:
    """Returns a descriptor of a folder of ours that has mode 0700. Raises OSError.

    Each step of the path is checked through its descriptor, so it cannot be swapped afterwards.
    """
    folder, links = PathHandle("/"), 0
    names = os.path.abspath(path).split("/")[::-1]
    while names:
        if not (name := names.pop()):
            continue
        entry = _open_entry(folder, name, create)
        if not entry.is_local:  # its server could stall, or report any owner
            raise OSError(errno.EREMOTE, f"{name} is not on a local disk")
        status = os.fstat(entry.fd)
        if status.st_uid not in (0, os.geteuid()):
            raise OSError(errno.EPERM, f"{name} belongs to another user")
        if not stat.S_ISLNK(status.st_mode):
            folder = entry
            continue
        if (links := links + 1) > _MAX_LINKS or os.fstat(folder.fd).st_mode & _OTHERS_MAY_WRITE:
            raise OSError(errno.ELOOP, f"{name} is a symbolic link that cannot be trusted")
        target = os.readlink("", dir_fd=entry.fd)
        names += target.split("/")[::-1]
        if os.path.isabs(target):
            folder = PathHandle("/")
    status = os.fstat(folder.fd)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise OSError(errno.EPERM, "other users have access to it")
    return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder.fd)


def _open_entry(folder: PathHandle, name: str, create: bool) -> PathHandle:
    try:
        return PathHandle(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder.fd))
    except FileNotFoundError:
        if not create:
            raise
    with suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=folder.fd)
    return _open_entry(folder, name, create=False)
