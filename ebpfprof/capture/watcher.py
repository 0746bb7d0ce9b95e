"""A thread for work that cannot wait while the main thread unwinds or symbolizes."""

import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_MAX_WAIT_FOR_GIL_S = 0.0005  # the thread has to take the GIL again after each system call
_STOP_TIMEOUT_S = 2  # a callback may be blocked on a stalled file system


class WatcherThread:
    """Calls a function whenever its file descriptor becomes readable."""

    def __init__(self, name: str, is_batch: bool = False) -> None:
        """With `is_batch`, the thread does not preempt the task that wakes it."""
        self._is_batch = is_batch
        self._epoll = select.epoll()
        self._stop_fd = os.eventfd(0)
        self._epoll.register(self._stop_fd, select.EPOLLIN)
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._failure: Exception | None = None

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        """It is edge-triggered, and lasts until `fd` is closed."""
        self._callbacks[fd] = callback
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)

    def start(self) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), _MAX_WAIT_FOR_GIL_S))
        self._thread.start()

    def fail(self, error: Exception) -> None:
        """Stores an exception for `check` to raise."""
        self._failure = error

    def check(self) -> None:
        """Raises the exception of a callback that has failed."""
        if self._failure:
            raise self._failure

    def stop(self, timeout_s: float | None = _STOP_TIMEOUT_S) -> None:
        if self._thread.is_alive():
            os.eventfd_write(self._stop_fd, 1)
            self._thread.join(timeout_s)

    def close(self) -> None:
        self.stop()
        self._epoll.close()
        os.close(self._stop_fd)

    def _run(self) -> None:
        if self._is_batch:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        try:
            while self._stop_fd not in (ready := dict(self._epoll.poll())):
                # Descriptors may share a callback, and one call then serves them all.
                for callback in dict.fromkeys(self._callbacks[fd] for fd in ready):
                    callback()
        except Exception as error:
            self.fail(error)
