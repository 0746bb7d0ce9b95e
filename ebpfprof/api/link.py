"""The caller's end of a recording, which a helper process makes.

In the caller's own process the profiler would contend for the GIL, show up in its own profile,
and change limits and signal masks. Orders and their echoes cross a socket, a byte each. The
helper leaves its outcome in a file in memory, and then shuts its side of the socket.
"""

import json
import os
import select
import socket
import subprocess
import sys
import weakref
from contextlib import ExitStack, suppress
from struct import Struct
from threading import RLock
from typing import Any

from ebpfprof.errors import ProfilerError

PAUSE, RESUME, STOP = b"p", b"r", b"s"
GREETING = Struct("=I")  # sampling has begun; the launched command's pid, or 0

# Signals to the process group are for the caller to act on, and for a command.
_PROGRAM = """\
import _signal as s, sys
numbers = s.SIGINT, s.SIGQUIT, s.SIGHUP, s.SIGTERM, s.SIGUSR1, s.SIGUSR2
mask = s.pthread_sigmask(s.SIG_BLOCK, numbers)
import json
task = json.loads(sys.argv[1])
sys.path[:] = task.pop("path")
from ebpfprof.capture import signal_mask
signal_mask.blocked_by_us.update(set(numbers) - mask)
from ebpfprof.api.helper import main
sys.exit(main(**task))
"""
_PATIENCE_S = 1.0


class Link:
    """Any thread may use it, and a KeyboardInterrupt in any method loses nothing."""

    def __init__(self, arguments: list[str], shares_streams: bool) -> None:
        self.owner = os.getpid()
        self._lock = RLock()
        with ExitStack() as cleanup:
            try:
                self._socket, theirs = map(cleanup.enter_context, socket.socketpair())
                self._outcome = cleanup.enter_context(open(os.memfd_create("profile"), "rb"))
                self.process = self._spawn(arguments, theirs.fileno(), shares_streams)
            except OSError as error:
                raise ProfilerError(
                    f"cannot start a helper ({error.strerror}): check sys.executable, and ulimit"
                ) from None
            theirs.close()
            cleanup.callback(_dismiss, self.owner, self._socket, self.process)
            self.close = weakref.finalize(self, cleanup.pop_all().close)

    def await_greeting(self) -> int:
        greeting = self._receive(GREETING.size)
        if not greeting:
            self.await_outcome()
        pid: int = GREETING.unpack(greeting)[0]
        return pid

    def send(self, order: bytes) -> None:
        with suppress(OSError):  # the recording has ended
            self._socket.send(order, socket.MSG_NOSIGNAL)

    def order(self, order: bytes) -> None:
        """Returns once it has been carried out, or the recording has ended."""
        with self._lock:
            self.send(order)
            while self._receive(1) not in (order, b""):
                pass

    def await_outcome(self) -> tuple[dict[str, Any], bytes]:
        """A document, and the profile."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        poller.poll()
        fd = self._outcome.fileno()
        head, _, profile = os.pread(fd, os.fstat(fd).st_size, 0).partition(b"\n")
        try:
            outcome = json.loads(head)
        except ValueError:
            outcome = {}
        if "error" in outcome:
            raise ProfilerError(outcome["error"])
        if outcome.get("size") != len(profile):
            raise ProfilerError(
                f"the recording's helper ended early, with status {self.process.wait()}: see "
                "whether it was killed, and that sys.executable is a Python with ebpfprof"
            )
        return outcome, profile

    def _receive(self, size: int) -> bytes:
        with suppress(OSError):
            self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says
            return self._socket.recv(size)
        return b""

    def _spawn(self, arguments: list[str], control: int, shares: bool) -> subprocess.Popen[bytes]:
        task = {
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "caller": self.owner,
            "control_fd": control,
            "outcome_fd": self._outcome.fileno(),
        }
        streams = None if shares else subprocess.DEVNULL
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, json.dumps(task), *arguments],
            stdin=streams,
            stdout=streams,
            pass_fds=(control, self._outcome.fileno()),
        )


def _dismiss(owner: int, control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    """A fork of the caller has copies of these, and must leave the recording alone."""
    if os.getpid() != owner:
        process.returncode = 0  # or it would warn of a child that is not its own
        return
    with suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_PATIENCE_S)
    except subprocess.TimeoutExpired:  # all that it has in the kernel goes with it
        process.kill()
        process.wait()
