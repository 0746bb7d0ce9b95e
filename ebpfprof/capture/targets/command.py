"""A command as the target, recorded from its first instruction."""

import errno
import os
import pwd
import signal
import stat
from binascii import a2b_base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from ebpfprof import sudo
from ebpfprof.capture.bpf import pid_filter
from ebpfprof.capture.targets import Target, TargetSelector, death_of
from ebpfprof.errors import CommandNotFoundError, CommandNotRunnableError, ProfilerError, UsageError
from ebpfprof.linux import signal_mask
from ebpfprof.runtimes.jit.environment import Jit, jits_in, not_asked_by_user, with_maps

_NOTED = "_EBPFPROF_"  # how the variables of bin/ebpfprof begin
_SHELL = "/bin/sh"
_HEAD_BYTES = 256  # as much as the kernel reads to tell a program's format
_CANNOT_CHANGE_USER = 255  # in the place of an errno


# MERGED: The user that a launched command runs as.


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




class LaunchedCommand(Target):
    """Forks at once, so the command inherits none of the limits that we lift later.

    The child then waits on a pipe. If we die first, it exits without running anything.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[bytes, bytes],
        user: CommandUser | None = None,
    ) -> None:
        self._name, self._user = arguments[0], user
        path = find_program(self._name)
        self.arguments = [*[_SHELL] * _is_plain_script(path), path, *arguments[1:]]
        self.environment = user.environment(environment) if user else environment
        if user:
            user.take_over_streams()
        wait_for_go, self._go = os.pipe()
        self._errors, report_error = os.pipe()
        # While it is ignored, as some parents leave it, the kernel throws exit statuses away.
        ignores_children = signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN
        if ignores_children:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if self.pid == 0:
            if ignores_children:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.close(self._go)
            self._become(path, arguments, wait_for_go, report_error)
        os.close(wait_for_go)
        os.close(report_error)
        self.scope = pid_filter.SCOPE_MARKED
        self.pidfds = []
        self._is_running = False
        self._jits = Jit(0)
        self._status: int | None = None

    def select(self, selection: TargetSelector) -> None:
        self.pidfds.append(os.pidfd_open(self.pid))
        children = pid_filter.CHILDREN if selection.follow_children else 0
        selection.pid_filter.set(self.pid, pid_filter.AFTER_EXEC | children)
        self._jits = jits_in(self.arguments, selection.jit_maps)
        ours = not_asked_by_user(self._jits, self.arguments, self.environment)
        selection.jit_files.clear_away_after(ours)

    def start(self) -> None:
        with suppress(BrokenPipeError):  # killed while it waited
            os.write(self._go, bytes([self._jits]))
        if failure := os.read(self._errors, 1):
            raise self._explain(failure[0])
        self._is_running = True

    def wait(self) -> int:
        """Its exit status, or minus the signal that it died of."""
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        return os.waitstatus_to_exitcode(self._status)

    def shell_status(self) -> int:
        """As `wait`, but with 128 plus the signal."""
        status = self.wait()
        return status if status >= 0 else 128 - status

    def deaths(self) -> list[str]:
        """Known after `wait`."""
        return death_of(self._name, self._status or 0)

    def close(self) -> None:
        """A command that has started runs on."""
        for fd in (self._go, self._errors, *self.pidfds):
            os.close(fd)
        if not self._is_running:
            self.wait()

    def _become(self, path: str, arguments: Sequence[str], go: int, errors: int) -> NoReturn:
        try:
            if jits := os.read(go, 1):
                environment = with_maps(Jit(jits[0]), self.environment)
                if self._user:
                    try:
                        self._user.become()
                    except OSError:
                        raise OSError(_CANNOT_CHANGE_USER, "") from None
                _restore_signals()
                try:
                    os.execve(path, list(arguments), environment)
                except OSError as error:
                    if error.errno != errno.ENOEXEC or self.arguments[0] == path:
                        raise
                os.execve(_SHELL, self.arguments, environment)  # as execvp does
        except OSError as error:
            os.write(errors, bytes([error.errno or errno.EINVAL]))
        finally:
            os._exit(CommandNotRunnableError.exit_status)

    def _explain(self, number: int) -> ProfilerError:
        start, reason = f"cannot run {self._name}", os.strerror(number)
        if self._user and number == _CANNOT_CHANGE_USER:
            return ProfilerError(
                f"{start} as {self._user.name}: grant CAP_SETUID and CAP_SETGID, "
                "or give --user root, or in the agent --command-user root"
            )
        if self._user and number == errno.EACCES:
            return CommandNotRunnableError(
                f"{start} as {self._user.name} ({reason}): check its mode and its folders', "
                "or run it as root: --user root, or in the agent --command-user root"
            )
        kind = CommandNotFoundError if number == errno.ENOENT else CommandNotRunnableError
        return kind(f"{start} ({reason}): check its #! line, or that it suits this host")


def original_environment() -> dict[bytes, bytes]:
    """The shell of bin/ebpfprof changes its own, and in the C locale Python adds LC_CTYPE."""
    try:
        entries = [
            entry.partition(b"=")[::2] for entry in _first_environ().split(b"\0") if b"=" in entry
        ]
    except OSError:
        entries = list(os.environb.items())
    return {name: value for name, value in entries if name and not name.startswith(_NOTED.encode())}


def _first_environ() -> bytes:
    with suppress(KeyError, ValueError):
        numbers = range(int(os.environ[f"{_NOTED}PARTS"]), 0, -1)
        return a2b_base64("".join(os.environ[f"{_NOTED}PART_{n}"] for n in numbers))
    with open("/proc/self/environ", "rb") as file:
        return file.read()


def find_program(name: str) -> str:
    folders = [""] if "/" in name else os.get_exec_path()
    existing = [path for folder in folders if os.path.exists(path := os.path.join(folder, name))]
    for path in existing:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    if not name:
        raise ProfilerError("the command is empty: name a program after --")
    if existing:
        raise CommandNotRunnableError(f"{existing[0]} is not an executable file: check its mode")
    hint = f"write ./{name}" if os.path.exists(name) else "check its spelling, or give its path"
    raise CommandNotFoundError(f"command not found: {name}; {hint}")


def _is_plain_script(path: str) -> bool:
    """Text with no #! line. Shells refuse a binary that the kernel does not know, and so do we."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        line = file.read(_HEAD_BYTES).partition(b"\n")[0]
        return not line.startswith((b"#!", b"\x7fELF")) and b"\0" not in line
    return False


def _noted_signals(name: str) -> set[int]:
    with suppress(KeyError, ValueError):
        mask = int(os.environ[_NOTED + name], 16)
        return {number for number in signal.valid_signals() if mask >> number - 1 & 1}
    return set()


def _restore_signals() -> None:
    """Undoes what the shell, Python and we have done to them."""
    for number in {signal.SIGPIPE, signal.SIGXFSZ} - _noted_signals("IGNORED"):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal_mask.restore()
    signal.pthread_sigmask(signal.SIG_BLOCK, _noted_signals("BLOCKED"))


Command = LaunchedCommand  # FORWARD  # noqa  # fmt: skip
