"""Runs calls to file systems that can stall in worker processes, and waits with a timeout.

Threads would not do. A thread that waits for FUSE cannot be killed, and until it ends, its process
keeps every lock and cannot be reaped.
"""

import atexit
import errno
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from ebpfprof.fs import worker
from ebpfprof.fs.stalls import StalledError, Timeouts
from ebpfprof.syscalls import readable

_MAX_STUCK = 2  # on one mount, after which all its files count as stalled
_MAX_STUCK_IN_ALL = 16
_MAX_IDLE = 8
_MAX_BURST_S = 1.0  # of waiting for a slow mount
_WAITING_SHARE = 0.5  # the share of time that a slow mount may take while sampling
_MAX_RUNNABLE_S = 30


class _Worker:
    def __init__(self, mount: Hashable) -> None:
        self.mount = mount
        self.file: Hashable = None  # of its last request
        self.asked_at = 0.0
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # so that Ctrl-C does not kill it
            )
        # Its start-up time must not count against the mount.
        if readable([self.channel.fileno()], 1000 * _MAX_RUNNABLE_S):
            self.channel.recv(1)

    def answers_within(self, seconds: float) -> bool:
        """Waits longer while the worker is runnable, since then it only lacks a CPU."""
        deadline = time.monotonic() + _MAX_RUNNABLE_S
        while not readable([self.channel.fileno()], 1000 * seconds):
            if self._is_blocked() or time.monotonic() > deadline:
                return bool(readable([self.channel.fileno()]))
        return True

    def _is_blocked(self) -> bool:
        with suppress(OSError), open(f"/proc/{self.process.pid}/stat", "rb") as file:
            return not file.read().rpartition(b")")[2].startswith(b" R")
        return True


class _WorkerPool:
    """Each worker serves one mount, because it keeps files open and even closing one can stall."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._stuck: list[_Worker] = []
        self._killed: list[subprocess.Popen[bytes]] = []
        self._throttled_until: dict[Hashable, float] = {}

    def call(self, mount: Hashable, file: Hashable, fd: int, *request: object) -> Any:
        """Sends `request`, the name of a call in worker.py and its arguments, along with `fd`.

        If it stalls, later calls for the same `file` raise StalledError at once.
        """
        for _ in range(2):  # an idle worker may have exited
            taken = self._take(mount, file)
            try:
                result = self._ask(taken, fd, request)
            except (ConnectionError, EOFError):
                with self._lock:
                    self._kill(taken)
                continue
            if isinstance(result, OSError):
                raise result
            return result
        raise OSError(errno.EIO, "the process that reads it has failed")

    def close(self) -> None:
        with self._lock:
            for each in (*self._idle, *self._stuck):
                self._kill(each)
            self._idle, self._stuck = [], []

    def _take(self, mount: Hashable, file: Hashable) -> _Worker:
        for each in [] if Timeouts.are_short() else self._stuck.copy():
            left_s = each.asked_at + Timeouts.seconds() - time.monotonic()
            if each.mount == mount and left_s > 0:  # so that a brief stall fails no further calls
                readable([each.channel.fileno()], 1000 * left_s)
        with self._lock:
            for each in [each for each in self._stuck if readable([each.channel.fileno()])]:
                self._stuck.remove(each)
                self._kill(each)
            stuck = [each.file for each in self._stuck if each.mount == mount]
            excess_s = self._throttled_until.get(mount, 0) - time.monotonic()
            if (
                file in stuck
                or len(stuck) >= _MAX_STUCK
                or len(self._stuck) >= _MAX_STUCK_IN_ALL
                or (Timeouts.is_sampling() and excess_s * _WAITING_SHARE > _MAX_BURST_S)
            ):
                raise StalledError
            taken = next((each for each in self._idle if each.mount == mount), None)
            if taken:
                self._idle.remove(taken)
        taken = taken or _Worker(mount)
        taken.file, taken.asked_at = file, time.monotonic()
        return taken

    def _ask(self, taken: _Worker, fd: int, request: tuple[object, ...]) -> object:
        socket.send_fds(taken.channel, [pickle.dumps(request)], [fd], socket.MSG_NOSIGNAL)
        has_stalled = any(each.mount == taken.mount for each in self._stuck)
        if not taken.answers_within(Timeouts.seconds(has_stalled)):
            with self._lock:
                self._stuck.append(taken)
            raise StalledError
        answer, found, _, _ = socket.recv_fds(taken.channel, worker.MAX_MESSAGE_BYTES, 1)
        for each in found:
            os.set_inheritable(each, False)
        result, waited_s = pickle.loads(answer)
        with self._lock:
            now = time.monotonic()
            self._throttled_until = {k: at for k, at in self._throttled_until.items() if at > now}
            until = self._throttled_until.get(taken.mount, now - waited_s)
            self._throttled_until[taken.mount] = until + waited_s / _WAITING_SHARE
            self._idle.append(taken)
            if len(self._idle) > _MAX_IDLE:
                self._kill(self._idle.pop(0))
        return found[0] if found else result

    def _kill(self, ended: _Worker) -> None:
        ended.channel.close()
        ended.process.kill()
        self._killed = [each for each in (*self._killed, ended.process) if each.poll() is None]


_pool = _WorkerPool()
atexit.register(_pool.close)

call = _pool.call
