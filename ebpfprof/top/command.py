"""A command that top launches. While top has the screen, a pty collects its output."""

import os
import re
import select
import shutil
import signal
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ebpfprof.capture.targets.command import CommandUser
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.session.launch import Launch
from ebpfprof.session.signals import StopSignals
from ebpfprof.syscalls import readable

_MAX_KEPT_BYTES = 1 << 20
_BYTES_ON_PAGE = 64 << 10
_QUIET_WAIT_MS = 500
_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])")


class PtyCommand:
    """Only those of its standard streams that are the terminal are redirected."""

    def __init__(
        self,
        arguments: Sequence[str],
        user: CommandUser | None,
        stop_signals: StopSignals,
        has_screen: bool,
    ) -> None:
        self._name = arguments[0]
        self._kept = bytearray()
        self._dropped = 0
        self._source: int | None = None
        with ExitStack() as streams:
            if has_screen:
                self._source, sink = _new_terminal()
                if user:
                    user.take_over(sink)
                devnull = os.open(os.devnull, os.O_RDONLY)
                for fd, replacement in enumerate((devnull, sink, sink)):
                    if os.isatty(fd):
                        streams.enter_context(_replaced(fd, replacement))
                os.close(devnull)
                os.close(sink)
            kept = (signal.SIGWINCH, signal.SIGQUIT) if has_screen else ()
            self.launch = Launch(arguments, user, stop_signals, kept_signals=kept)
        self.command = self.launch.command

    def fds(self) -> list[int]:
        """Call `read` when one of these is readable."""
        return [] if self._source is None else [self._source]

    def read(self) -> bool:
        """Reads pending output. Returns whether there was any."""
        if self._source is None:
            return False
        try:
            data = os.read(self._source, _BYTES_ON_PAGE)
        except BlockingIOError:
            return False
        except OSError:  # a pty reports EIO once all writers have closed it
            data = b""
        if not data:
            os.close(self._source)
            self._source = None
        self._kept += data
        if (excess := len(self._kept) - _MAX_KEPT_BYTES) > 0:
            del self._kept[:excess]
            self._dropped += excess
        return bool(data)

    def latest_lines(self) -> list[str]:
        return _as_lines(self._kept[-_BYTES_ON_PAGE:])

    def finish(
        self, terminates: bool, show: Callable[[list[str]], None], log: Callable[[str], None]
    ) -> int:
        """Shows the kept output, waits for the command to exit, and returns its status."""
        terminates = terminates and not self._has_exited()
        if terminates:
            for pid in {self.command.pid, *procfs.descendants([self.command.pid])}:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM)

        def flush(size: int) -> None:
            if lines := _as_lines(self._kept[:size]):
                with suppress(ProfilerError):  # the terminal may be gone
                    show(lines)
            if self._dropped:
                log(f"Warning: {self._dropped:,} earlier bytes were not kept: redirect the output.")
            del self._kept[:size]
            self._dropped = 0

        timeout_ms: int | None = _QUIET_WAIT_MS
        while not self._has_exited():
            flush(self._kept.rfind(b"\n") + 1)
            if not readable([*self.command.pidfds, *self.fds()], timeout_ms):
                log(f"Waiting for {self._name}, which runs on unprofiled.")
                timeout_ms = None
            self.read()
        for _ in range(_MAX_KEPT_BYTES // select.PIPE_BUF):  # its children may never stop writing
            if not self.read():
                break
        flush(len(self._kept))
        status = self.command.wait()
        if terminates and status == -signal.SIGTERM:
            return 0
        for line in self.command.deaths():
            log(line)
        return status

    def _has_exited(self) -> bool:
        return bool(readable(self.command.pidfds))


def _new_terminal() -> tuple[int, int]:
    """Prefers a pty, since most programs buffer what they write to a pipe."""
    try:
        source, sink = os.openpty()
    except OSError:
        source, sink = os.pipe()
    else:
        tty.setraw(sink)
        termios.tcsetwinsize(sink, shutil.get_terminal_size()[::-1])
    os.set_blocking(source, False)
    return source, sink


@contextmanager
def _replaced(fd: int, replacement: int) -> Iterator[None]:
    original = os.dup(fd)
    os.dup2(replacement, fd)
    try:
        yield
    finally:
        os.dup2(original, fd)
        os.close(original)


def _as_lines(data: bytearray) -> list[str]:
    """Strips escape sequences, and keeps the last version of a line that was redrawn."""
    text = _ESCAPE_SEQUENCE.sub("", os.fsdecode(bytes(data))).removesuffix("\n")
    lines = text.split("\n") if data else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]
