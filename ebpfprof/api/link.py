"""Starts the helper process that records for the API, and talks to it.

In the caller's own process the profiler would contend for the GIL, show up in its own profile,
and change limits and signal masks. Requests and their acknowledgements are single bytes on a
socket. The helper writes its result to a memfd, and then shuts down its side of the socket.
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
STARTED = Struct("=I")  # sent once sampling is on: the launched command's pid, or 0

# Signals to the process group are meant for the caller and a launched command, so block them.
_PROGRAM = """\
import _signal as s, sys
numbers = s.SIGINT, s.SIGQUIT, s.SIGHUP, s.SIGTERM, s.SIGUSR1, s.SIGUSR2
mask = s.pthread_sigmask(s.SIG_BLOCK, numbers)
import json
task = json.loads(sys.argv[1])
sys.path[:] = task.pop("path")
from ebpfprof.api.helper import main
sys.exit(main(**task, command=sys.argv[2:], newly_blocked=set(numbers) - mask))
"""
_EXIT_TIMEOUT_S = 1.0


class HelperProcess:
    """Thread-safe. A KeyboardInterrupt in any method loses nothing."""

    def __init__(self, keywords: dict[str, Any], command: list[str]) -> None:
        """`keywords` are for `helper.parse_request`."""
        self.owner = os.getpid()
        self._lock = RLock()
        with ExitStack() as cleanup:
            try:
                self._socket, theirs = map(cleanup.enter_context, socket.socketpair())
                self._result = cleanup.enter_context(open(os.memfd_create("profile"), "rb"))
                self.process = self._spawn(keywords, command, theirs.fileno())
            except OSError as error:
                raise ProfilerError(
                    f"cannot start a helper ({error.strerror}): check sys.executable, and ulimit"
                ) from None
            theirs.close()
            cleanup.callback(_end_helper, self.owner, self._socket, self.process)
            self.close = weakref.finalize(self, cleanup.pop_all().close)

    def wait_until_started(self) -> int:
        """Returns the pid of the launched command, or 0."""
        message = self._receive(STARTED.size)
        if not message:
            self.wait_for_result()
        pid: int = STARTED.unpack(message)[0]
        return pid

    def send(self, request: bytes) -> None:
        with suppress(OSError):  # the recording has ended
            self._socket.send(request, socket.MSG_NOSIGNAL)

    def send_and_wait(self, request: bytes) -> None:
        """Returns once the helper has acknowledged it, or the recording has ended."""
        with self._lock:
            self.send(request)
            while self._receive(1) not in (request, b""):
                pass

    def wait_for_result(self) -> tuple[dict[str, Any], bytes]:
        """Returns the statistics and warnings, and the profile as uncompressed pprof."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        poller.poll()
        fd = self._result.fileno()
        head, _, profile = os.pread(fd, os.fstat(fd).st_size, 0).partition(b"\n")
        try:
            result = json.loads(head)
        except ValueError:
            result = {}
        if "error" in result:
            raise ProfilerError(result["error"])
        if result.get("size") != len(profile):
            raise ProfilerError(
                f"the recording's helper ended early, with status {self.process.wait()}: see "
                "whether it was killed, and that sys.executable is a Python with ebpfprof"
            )
        return result, profile

    def _receive(self, size: int) -> bytes:
        with suppress(OSError):
            self._socket.setblocking(True)  # overrides socket.setdefaulttimeout
            return self._socket.recv(size)
        return b""

    def _spawn(
        self, keywords: dict[str, Any], command: list[str], control: int
    ) -> subprocess.Popen[bytes]:
        task = {
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "keywords": keywords,
            "caller": self.owner,
            "control_fd": control,
            "result_fd": self._result.fileno(),
        }
        streams = None if command else subprocess.DEVNULL
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, json.dumps(task), *command],
            stdin=streams,
            stdout=streams,
            pass_fds=(control, self._result.fileno()),
        )


def _end_helper(owner: int, control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    """In a fork of the caller this does nothing, since the recording belongs to the parent."""
    if os.getpid() != owner:
        process.returncode = 0  # or Popen would warn that the child still runs
        return
    with suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:  # its BPF programs and probes are released with it
        process.kill()
        process.wait()
