"""A command as the target: it is launched as the right user, and recorded from its exec on."""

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
from ebpfprof.capture.bpf.pid_filter import AFTER_EXEC, CHILDREN
from ebpfprof.capture.targets import Target, TargetSelector, describe_death
from ebpfprof.errors import CommandNotFoundError, CommandNotRunnableError, ProfilerError, UsageError
from ebpfprof.linux import signal_mask

# The wrapper script bin/ebpfprof saves the caller's environment and signal state in such variables.
_WRAPPER_PREFIX = "_EBPFPROF_"
_SHELL = "/bin/sh"
_HEAD_BYTES = 256  # as much as the kernel reads to recognise a program's format
_CANNOT_CHANGE_USER = 255  # the child reports it in place of an errno
_SET_BY_SUDO = {
    b"MAIL",
    *(b"SUDO_" + name for name in (b"COMMAND", b"USER", b"UID", b"GID", b"HOME", b"TTY")),
}


class CommandUser(NamedTuple):
    """The user that a launched command runs as."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str
    ran_sudo: bool

    def environment(self, ours: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Replaces the variables that sudo has set for root."""
        result = {name: value for name, value in ours.items() if name not in _SET_BY_SUDO}
        own = {b"USER": self.name, b"LOGNAME": self.name, b"HOME": self.home}
        if b"SHELL" in ours:
            own[b"SHELL"] = self.shell
        if self.ran_sudo and (root := _passwd_entry(0)):  # sudo -E keeps the user's own values
            for name, value_for_root in ((b"HOME", root.pw_dir), (b"SHELL", root.pw_shell)):
                if name in ours and ours[name] != os.fsencode(value_for_root):
                    del own[name]
        return result | {name: os.fsencode(value) for name, value in own.items()}

    def take_over_streams(self) -> None:
        """With use_pty, sudo makes root their owner, and the user could not open /dev/stderr."""
        with suppress(OSError), open(f"/proc/{os.getppid()}/comm", "rb") as parent:
            if self.ran_sudo and os.getsid(0) == os.getppid() and parent.read() == b"sudo\n":
                for fd in range(3):
                    self.take_over(fd)

    def take_over(self, fd: int) -> None:
        """Makes the user the owner, if this is root's pseudo-terminal or unnamed pipe."""
        with suppress(OSError):
            status, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
            is_terminal = stat.S_ISCHR(status.st_mode) and path.startswith("/dev/pts/")
            if status.st_uid == 0 and (is_terminal or path.startswith("pipe:")):
                os.fchown(fd, self.uid, -1)

    def become(self) -> None:
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)


class LaunchedCommand(Target):
    """Forks at once, so that the command inherits none of the limits that we raise later.

    The child waits on a pipe until `start`. If we die first, it exits without running anything.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[bytes, bytes],
        user: CommandUser | None = None,
    ) -> None:
        super().__init__()
        self._name, self._user = arguments[0], user
        path = find_program(self._name)
        # What is really run: the program's path comes first, or the shell and then the script's.
        self.arguments = [*([_SHELL] if _is_plain_script(path) else []), path, *arguments[1:]]
        self.environment = user.environment(environment) if user else environment
        self._has_started = False
        self._wait_status: int | None = None
        if user:
            user.take_over_streams()
        start_reader, self._start_writer = os.pipe()
        self._error_reader, error_writer = os.pipe()
        # Some parents leave SIGCHLD ignored, and the kernel then discards exit statuses.
        was_ignored = signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN
        if was_ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.pid = os.fork()
        if self.pid == 0:
            if was_ignored:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.close(self._start_writer)
            self._run_child(path, arguments, start_reader, error_writer)
        os.close(start_reader)
        os.close(error_writer)

    def select(self, selector: TargetSelector) -> None:
        self.pidfds.append(os.pidfd_open(self.pid))
        children = CHILDREN if selector.options.follow_children else 0
        selector.pid_filter.set(self.pid, AFTER_EXEC | children)

    def start(self) -> None:
        # The pipe is broken if the child was killed while it waited.
        with suppress(BrokenPipeError):
            os.write(self._start_writer, b"!")
        if error := os.read(self._error_reader, 1):
            raise self._explain(error[0])
        self._has_started = True

    def wait(self) -> int:
        """Returns the exit status, or minus the signal that killed the command."""
        if self._wait_status is None:
            self._wait_status = os.waitpid(self.pid, 0)[1]
        return os.waitstatus_to_exitcode(self._wait_status)

    def shell_status(self) -> int:
        """Like `wait`, but a signal gives 128 plus its number."""
        status = self.wait()
        return status if status >= 0 else 128 - status

    def deaths(self) -> list[str]:
        """Call it after `wait`."""
        return describe_death(self._name, self._wait_status or 0)

    def close(self) -> None:
        """A command that has started keeps running."""
        os.close(self._start_writer)
        os.close(self._error_reader)
        super().close()
        if not self._has_started:
            self.wait()

    def _run_child(self, path: str, arguments: Sequence[str], start: int, errors: int) -> NoReturn:
        try:
            if not os.read(start, 1):  # the parent is gone
                raise EOFError
            if self._user:
                try:
                    self._user.become()
                except OSError:
                    raise OSError(_CANNOT_CHANGE_USER, "") from None
            _restore_signals()
            try:
                os.execve(path, list(arguments), self.environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC or self.arguments[0] == path:
                    raise
            os.execve(_SHELL, self.arguments, self.environment)  # as execvp does
        except OSError as error:
            os.write(errors, bytes([error.errno or errno.EINVAL]))
        finally:
            os._exit(CommandNotRunnableError.exit_status)

    def _explain(self, error: int) -> ProfilerError:
        start, reason = f"cannot run {self._name}", os.strerror(error)
        if self._user and error == _CANNOT_CHANGE_USER:
            return ProfilerError(
                f"{start} as {self._user.name}: grant CAP_SETUID and CAP_SETGID, "
                "or give --user root, or in the agent --command-user root"
            )
        if self._user and error == errno.EACCES:
            return CommandNotRunnableError(
                f"{start} as {self._user.name} ({reason}): check its mode and its folders', "
                "or run it as root: --user root, or in the agent --command-user root"
            )
        kind = CommandNotFoundError if error == errno.ENOENT else CommandNotRunnableError
        return kind(f"{start} ({reason}): check its #! line, or that it suits this host")


def find_program(name: str) -> str:
    """Searches PATH. Unlike shutil.which, it distinguishes "not found" from "not executable"."""
    if not name:
        raise ProfilerError("the command is empty: name a program after --")
    folders = [""] if "/" in name else os.get_exec_path()
    existing = [path for folder in folders if os.path.exists(path := os.path.join(folder, name))]
    for path in existing:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    if existing:
        raise CommandNotRunnableError(f"{existing[0]} is not an executable file: check its mode")
    hint = f"write ./{name}" if os.path.exists(name) else "check its spelling, or give its path"
    raise CommandNotFoundError(f"command not found: {name}; {hint}")


def _is_plain_script(path: str) -> bool:
    """Whether it is text without a #! line. Like a shell, we do not run unknown binaries so."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        line = file.read(_HEAD_BYTES).partition(b"\n")[0]
        return not line.startswith((b"#!", b"\x7fELF")) and b"\0" not in line
    return False


def original_environment() -> dict[bytes, bytes]:
    """The environment that our caller gave.

    os.environ differs: the wrapper's shell changes it, and in the C locale Python adds LC_CTYPE.
    """
    try:
        entries = [e.partition(b"=")[::2] for e in _original_environ().split(b"\0") if b"=" in e]
    except OSError:
        entries = list(os.environb.items())
    prefix = _WRAPPER_PREFIX.encode()
    return {name: value for name, value in entries if name and not name.startswith(prefix)}


def _original_environ() -> bytes:
    with suppress(KeyError, ValueError):
        numbers = range(int(os.environ[f"{_WRAPPER_PREFIX}PARTS"]), 0, -1)
        return a2b_base64("".join(os.environ[f"{_WRAPPER_PREFIX}PART_{n}"] for n in numbers))
    with open("/proc/self/environ", "rb") as file:
        return file.read()


def _original_signals(state: str) -> set[int]:
    with suppress(KeyError, ValueError):
        mask = int(os.environ[_WRAPPER_PREFIX + state], 16)
        return {number for number in range(1, signal.NSIG) if mask >> number - 1 & 1}
    return set()


def _restore_signals() -> None:
    """Undoes the changes that the wrapper's shell, Python and ebpfprof have made."""
    for number in {signal.SIGPIPE, signal.SIGXFSZ} - _original_signals("IGNORED"):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal_mask.restore()
    signal.pthread_sigmask(signal.SIG_BLOCK, _original_signals("BLOCKED"))


def command_user(name: str | None) -> CommandUser | None:
    """Returns the named user, or else the one who ran sudo. None if no change is needed."""
    invoker = sudo.invoking_user()
    if name is None:
        return _sudo_user(invoker) if invoker else None
    entry = _passwd_entry(name) or (_passwd_entry(int(name)) if name.isdecimal() else None)
    if entry is None:
        raise UsageError(f"there is no user {name!r}: give a name or a uid that `id` knows")
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid():
        raise ProfilerError(f"only root can run a command as {name}: run with sudo")
    ran_sudo = invoker is not None and invoker.uid == entry.pw_uid
    return _user_from(entry, entry.pw_gid, ran_sudo)


def _sudo_user(user: sudo.User) -> CommandUser:
    name = os.environ.get("SUDO_USER", str(user.uid))
    for entry in (_passwd_entry(name), _passwd_entry(user.uid)):  # several names may share a uid
        if entry and entry.pw_uid == user.uid:
            return _user_from(entry, user.gid, ran_sudo=True)
    home = os.environ.get("SUDO_HOME", "/")
    return CommandUser(name, user.uid, user.gid, [user.gid], home, _SHELL, ran_sudo=True)


def _user_from(entry: pwd.struct_passwd, gid: int, ran_sudo: bool) -> CommandUser:
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    shell = entry.pw_shell or _SHELL
    return CommandUser(entry.pw_name, entry.pw_uid, gid, groups, entry.pw_dir, shell, ran_sudo)


def _passwd_entry(key: str | int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(key) if isinstance(key, str) else pwd.getpwuid(key)
    except (KeyError, ValueError, OverflowError):
        return None
