"""A command that top starts. While the screen is ours, it gets a terminal of its own."""

import os
import re
import select
import shutil
import signal
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ebpfprof.capture.users import CommandUser
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import procfs
from ebpfprof.session.launch import Launch
from ebpfprof.session.signals import StopSignals
from ebpfprof.syscalls import readable

MAX_KEPT_BYTES = 1 << 20

_BYTES_ON_PAGE = 64 << 10
_PATIENCE_MS = 500
_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[ -/]*[0-~])")


class Launched:
    """Of its standard streams, only those that lead to the terminal are replaced."""

    def __init__(
        self,
        arguments: Sequence[str],
        user: CommandUser | None,
        stops: StopSignals,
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
                nothing = os.open(os.devnull, os.O_RDONLY)
                for fd, stand_in in enumerate((nothing, sink, sink)):
                    if os.isatty(fd):
                        streams.enter_context(_replaced(fd, stand_in))
                os.close(nothing)
                os.close(sink)
            kept = (signal.SIGWINCH, signal.SIGQUIT) if has_screen else ()
            self.launch = Launch(arguments, user, stops, kept_signals=kept)
        self.command = self.launch.command

    def fds(self) -> list[int]:
        """`read` is due when one is ready."""
        return [] if self._source is None else [self._source]

    def read(self) -> bool:
        """Whether there was anything."""
        if self._source is None:
            return False
        try:
            data = os.read(self._source, _BYTES_ON_PAGE)
        except BlockingIOError:
            return False
        except OSError:  # a terminal's way to say that all writers have gone
            data = b""
        if not data:
            os.close(self._source)
            self._source = None
        self._kept += data
        if (excess := len(self._kept) - MAX_KEPT_BYTES) > 0:
            del self._kept[:excess]
            self._dropped += excess
        return bool(data)

    def latest_lines(self) -> list[str]:
        return _as_lines(self._kept[-_BYTES_ON_PAGE:])

    def status(self) -> int:
        return self.command.shell_status()

    def finish(self, ends_it: bool) -> int:
        """Once the screen is gone: shows its output, and waits for its end."""
        ends_it = ends_it and not self._has_exited()
        for pid in {self.command.pid, *procfs.descendants([self.command.pid])} if ends_it else ():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)
        patience: int | None = _PATIENCE_MS
        while not self._has_exited():
            self._show(self._kept.rfind(b"\n") + 1)
            if not readable([*self.command.pidfds, *self.fds()], patience):
                log(f"Waiting for {self._name}, which runs on unprofiled.")
                patience = None
            self.read()
        for _ in range(MAX_KEPT_BYTES // select.PIPE_BUF):  # its children may write on for ever
            if not self.read():
                break
        self._show(len(self._kept))
        return 0 if ends_it and self.command.wait() == -signal.SIGTERM else self.command.wait()

    def _has_exited(self) -> bool:
        return bool(readable(self.command.pidfds))

    def _show(self, size: int) -> None:
        if lines := _as_lines(self._kept[:size]):
            with suppress(ProfilerError):  # the terminal may be gone
                show(*lines)
        if self._dropped:
            log(f"Warning: {self._dropped:,} earlier bytes were not kept: redirect the output.")
        del self._kept[:size]
        self._dropped = 0


def _new_terminal() -> tuple[int, int]:
    """On a pipe, most programs would hold their output back."""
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
def _replaced(fd: int, stand_in: int) -> Iterator[None]:
    original = os.dup(fd)
    os.dup2(stand_in, fd)
    try:
        yield
    finally:
        os.dup2(original, fd)
        os.close(original)


def _as_lines(data: bytearray) -> list[str]:
    """Without colours and the like; of a line that was redrawn, its last state."""
    text = _ESCAPE_SEQUENCE.sub("", os.fsdecode(bytes(data))).removesuffix("\n")
    lines = text.split("\n") if data else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]
