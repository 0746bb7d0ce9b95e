"""A command as the target, recorded from its first instruction."""

import errno
import os
import signal
from binascii import a2b_base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from ebpfprof.capture import pid_filter, signal_mask
from ebpfprof.capture.deaths import death_of
from ebpfprof.capture.targets import Selection, Target
from ebpfprof.capture.users import CommandUser
from ebpfprof.errors import CommandNotFoundError, CommandNotRunnableError, ProfilerError
from ebpfprof.runtimes.jit.environment import Jit, jits_in, not_asked_by_user, with_maps

_NOTED = "_EBPFPROF_"  # how the variables of bin/ebpfprof begin
_SHELL = "/bin/sh"
_HEAD_BYTES = 256  # as much as the kernel reads to tell a program's format
_CANNOT_CHANGE_USER = 255  # in the place of an errno


class Command(Target):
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

    def select(self, selection: Selection) -> None:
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
