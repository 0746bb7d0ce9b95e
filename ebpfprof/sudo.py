"""Under sudo, gives the files and folders that we create to the invoking user."""

import os
import pwd
import stat
from contextlib import ExitStack, suppress
from typing import NamedTuple


class User(NamedTuple):
    uid: int
    gid: int

    def may_create_in(self, folder: os.stat_result) -> bool:
        if folder.st_uid == self.uid or folder.st_mode & stat.S_IWOTH:
            return True
        return bool(folder.st_mode & stat.S_IWGRP) and folder.st_gid in self._groups()

    def _groups(self) -> list[int]:
        try:
            return os.getgrouplist(pwd.getpwuid(self.uid).pw_name, self.gid)
        except (KeyError, OSError):
            return [self.gid]


def invoking_user() -> User | None:
    """The user who ran sudo, if we are root through sudo."""
    try:
        user = User(int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))
    except (KeyError, ValueError):
        return None
    return user if os.geteuid() == 0 and user.uid > 0 and user.gid >= 0 else None


def hand_over(fd: int, folder: int, replaced: os.stat_result | None = None) -> None:
    """Gives a new file to the invoking user, but only if that user could have created it.

    Owning a file in /etc would be a way to root, which a rule in sudoers may not mean to grant.
    """
    user = invoking_user()
    if user is None or (replaced is not None and replaced.st_uid != user.uid):
        return
    parent = os.fstat(folder)
    if replaced is not None or user.may_create_in(parent):
        with suppress(OSError, OverflowError):  # FAT has no owners, and NFS may not trust root
            os.fchown(fd, user.uid, -1 if parent.st_mode & stat.S_ISGID else user.gid)


def would_hand_over(path: str) -> bool:
    """Whether `hand_over` would give `path` away. If its folder is gone, an ancestor decides."""
    user, path = invoking_user(), os.path.realpath(path)
    with suppress(OSError):
        if user and os.path.exists(path):
            return os.stat(path).st_uid == user.uid
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return user is not None and user.may_create_in(os.stat(path))
    return False


def hand_over_empty(path: str) -> None:
    """`hand_over` by path, for a new file or folder. Does nothing if it has been swapped."""
    if invoking_user() is None:
        return
    parent, name = os.path.split(os.path.abspath(path))
    with suppress(OSError), ExitStack() as cleanup:
        folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        cleanup.callback(os.close, fd)
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            is_new = not os.listdir(fd)
        else:
            is_new = stat.S_ISREG(status.st_mode) and (status.st_size, status.st_nlink) == (0, 1)
        if is_new and status.st_uid == 0:
            hand_over(fd, folder)


def make_folders(path: str, mode: int = 0o777) -> None:
    """Like `os.makedirs`, and hands over the folders that it creates."""
    missing, folder = [], os.path.abspath(path)
    while invoking_user() and not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder, mode if folder == missing[0] else 0o777)
            hand_over_empty(folder)
    os.makedirs(path, mode, exist_ok=True)
