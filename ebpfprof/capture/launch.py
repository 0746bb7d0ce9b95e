"""A command as the target, recorded from its first instruction."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from ebpfprof.capture import marks
from ebpfprof.capture.jit.environment import Jit, jits_in, not_asked_by_user, with_maps
from ebpfprof.capture.targets import Selection, Target
from ebpfprof.errors import CommandNotFoundError, CommandNotRunnableError, ProfilerError


class Command(Target):
    """Forks at once, so the command inherits none of the limits that we lift later.

    The child then waits on a pipe. If we die first, it exits without running anything.
    """

    def __init__(self, arguments: Sequence[str], environment: Mapping[bytes, bytes]) -> None:
        self._name = arguments[0]
        self.arguments = [path := find_program(self._name), *arguments[1:]]
        self.environment = environment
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
            _become(path, arguments, environment, wait_for_go, report_error)
        os.close(wait_for_go)
        os.close(report_error)
        self.scope = marks.SCOPE_MARKED
        self.pidfds = []
        self._is_running = False
        self._jits = Jit(0)

    def select(self, selection: Selection) -> None:
        self.pidfds.append(os.pidfd_open(self.pid))
        children = marks.CHILDREN if selection.follow_children else 0
        selection.marks.set(self.pid, marks.AFTER_EXEC | children)
        self._jits = jits_in(self.arguments, selection.jit_maps)
        ours = not_asked_by_user(self._jits, self.arguments, self.environment)
        selection.jit_files.clear_away_after(ours)

    def start(self) -> None:
        with suppress(BrokenPipeError):  # killed while it waited
            os.write(self._go, bytes([self._jits]))
        if reason := os.read(self._errors, 256).decode():
            raise CommandNotRunnableError(
                f"cannot run {self._name} ({reason}): check its #! line, or that it suits this host"
            )
        self._is_running = True

    def wait(self) -> int:
        """Its exit status, as a shell gives it."""
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return status if status >= 0 else 128 - status

    def close(self) -> None:
        """A command that has started runs on."""
        for fd in (self._go, self._errors, *self.pidfds):
            os.close(fd)
        if not self._is_running:
            self.wait()


def original_environment() -> dict[bytes, bytes]:
    """Python adds LC_CTYPE to its own in the C locale; the command must not see that."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in entries if name and equals}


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


def _become(
    path: str, arguments: Sequence[str], environment: Mapping[bytes, bytes], go: int, errors: int
) -> NoReturn:
    try:
        if jits := os.read(go, 1):
            # Undo what Python and the command line did to our signals.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execve(path, list(arguments), with_maps(Jit(jits[0]), environment))
    except OSError as error:
        os.write(errors, str(error.strerror).encode())
    finally:
        os._exit(CommandNotRunnableError.exit_status)
