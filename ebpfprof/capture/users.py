"""The user that a launched command runs as."""

import os
import pwd
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError, UsageError


class CommandUser(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str
    ran_sudo: bool

    def environment(self, ours: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Without what sudo has set for root."""
        result = {k: v for k, v in ours.items() if k not in _SET_BY_SUDO}
        own = {b"USER": self.name, b"LOGNAME": self.name, b"HOME": self.home}
        if b"SHELL" in ours:
            own[b"SHELL"] = self.shell
        if self.ran_sudo and (root := _entry(0)):  # sudo -E keeps the user's own values
            for name, roots in ((b"HOME", root.pw_dir), (b"SHELL", root.pw_shell)):
                if name in ours and ours[name] != os.fsencode(roots):
                    del own[name]
        return result | {name: os.fsencode(value) for name, value in own.items()}

    def take_over_streams(self) -> None:
        """With use_pty, sudo makes them for root, and the user could not open /dev/stderr."""
        with suppress(OSError), open(f"/proc/{os.getppid()}/comm", "rb") as parent:
            if self.ran_sudo and os.getsid(0) == os.getppid() and parent.read() == b"sudo\n":
                for fd in range(3):
                    self.take_over(fd)

    def take_over(self, fd: int) -> None:
        """Only a pseudo-terminal or an unnamed pipe of root's."""
        with suppress(OSError):
            status, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
            is_terminal = stat.S_ISCHR(status.st_mode) and path.startswith("/dev/pts/")
            if status.st_uid == 0 and (is_terminal or path.startswith("pipe:")):
                os.fchown(fd, self.uid, -1)

    def become(self) -> None:
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


_SET_BY_SUDO = {
    b"MAIL",
    *(b"SUDO_" + name for name in (b"COMMAND", b"USER", b"UID", b"GID", b"HOME", b"TTY")),
}


def command_user(name: str | None) -> CommandUser | None:
    """The named one, or else the one who ran sudo. None if that is our own."""
    invoker = sudo.invoking_user()
    if name is None:
        return _invoking(invoker) if invoker else None
    if (entry := _entry(name) or (_entry(int(name)) if name.isdecimal() else None)) is None:
        raise UsageError(f"there is no user {name!r}: give a name or a uid that `id` knows")
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid():
        raise ProfilerError(f"only root can run a command as {name}: run with sudo")
    ran_sudo = invoker is not None and invoker.uid == entry.pw_uid
    return _of_entry(entry, entry.pw_gid, ran_sudo)


def _invoking(user: sudo.User) -> CommandUser:
    name = os.environ.get("SUDO_USER", str(user.uid))
    for entry in (_entry(name), _entry(user.uid)):  # several names may share a uid
        if entry and entry.pw_uid == user.uid:
            return _of_entry(entry, user.gid, ran_sudo=True)
    home = os.environ.get("SUDO_HOME", "/")
    return CommandUser(name, user.uid, user.gid, [user.gid], home, "/bin/sh", ran_sudo=True)


def _of_entry(entry: pwd.struct_passwd, gid: int, ran_sudo: bool) -> CommandUser:
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    shell = entry.pw_shell or "/bin/sh"
    return CommandUser(entry.pw_name, entry.pw_uid, gid, groups, entry.pw_dir, shell, ran_sudo)


def _entry(key: str | int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(key) if isinstance(key, str) else pwd.getpwuid(key)
    except (KeyError, ValueError, OverflowError):
        return None
