"""Under sudo, what we make for the user becomes theirs."""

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
    """Whoever has made us root with sudo."""
    try:
        user = User(int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))
    except (KeyError, ValueError):
        return None
    return user if os.geteuid() == 0 and user.uid > 0 and user.gid >= 0 else None


def hand_over(made: int, folder: int, replaced: os.stat_result | None = None) -> None:
    """`made` is ours and new. It is given only where the user could have made it themselves.

    A file of theirs in /etc would be a way to root, which a rule in sudoers may not mean to grant.
    """
    user = invoking_user()
    if user is None or (replaced is not None and replaced.st_uid != user.uid):
        return
    place = os.fstat(folder)
    if replaced is not None or user.may_create_in(place):
        with suppress(OSError, OverflowError):  # FAT has no owners, and NFS may not trust root
            os.fchown(made, user.uid, -1 if place.st_mode & stat.S_ISGID else user.gid)


def would_hand_over(path: str) -> bool:
    """Where its folder is gone, by the nearest that is left."""
    user, path = invoking_user(), os.path.realpath(path)
    with suppress(OSError):
        if user and os.path.exists(path):
            return os.stat(path).st_uid == user.uid
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return user is not None and user.may_create_in(os.stat(path))
    return False


def hand_over_empty(path: str) -> None:
    """For a file or a folder that we have just made. Whatever else lies there by now is left."""
    if invoking_user() is None:
        return
    parent, name = os.path.split(os.path.abspath(path))
    with suppress(OSError), ExitStack() as cleanup:
        folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, folder)
        made = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        cleanup.callback(os.close, made)
        status = os.fstat(made)
        if stat.S_ISDIR(status.st_mode):
            is_new = not os.listdir(made)
        else:
            is_new = stat.S_ISREG(status.st_mode) and (status.st_size, status.st_nlink) == (0, 1)
        if is_new and status.st_uid == 0:
            hand_over(made, folder)


def make_folders(path: str, mode: int = 0o777) -> None:
    """As `os.makedirs`. Those that were there already keep their owners."""
    missing, folder = [], os.path.abspath(path)
    while invoking_user() and not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder, mode if folder == missing[0] else 0o777)
            hand_over_empty(folder)
    os.makedirs(path, mode, exist_ok=True)
