"""Under sudo, what we make for the user becomes theirs."""

import os
import pwd
import stat
from contextlib import suppress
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
