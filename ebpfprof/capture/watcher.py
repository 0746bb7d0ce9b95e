"""A thread for what cannot wait while the main one unwinds or names."""

import os
import select
import sys
import threading
from collections.abc import Callable

_MAX_WAIT_FOR_GIL_S = 0.0005  # the sentry waits again after each system call
_PATIENCE_S = 2  # a file system that has stalled may be holding it


class WatcherThread:
    def __init__(self) -> None:
        self._wakeups = select.epoll()
        self._stop = os.eventfd(0)
        self._wakeups.register(self._stop, select.EPOLLIN)
        self._duties: dict[int, Callable[[], None]] = {}
        self._thread = threading.Thread(target=self._run, name="sentry", daemon=True)
        self._failure: Exception | None = None

    def on(self, fd: int, duty: Callable[[], None]) -> None:
        """At each wake-up that the kernel sends through `fd`, until that is closed."""
        self._duties[fd] = duty
        self._wakeups.register(fd, select.EPOLLIN | select.EPOLLET)

    def start(self) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), _MAX_WAIT_FOR_GIL_S))
        self._thread.start()

    def check(self) -> None:
        """Raises what has ended the thread."""
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        if self._thread.is_alive():
            os.eventfd_write(self._stop, 1)
            self._thread.join(_PATIENCE_S)

    def close(self) -> None:
        self.stop()
        self._wakeups.close()
        os.close(self._stop)

    def _run(self) -> None:
        try:
            while self._stop not in (ready := dict(self._wakeups.poll())):
                # Every CPU's ring has the same duty, which empties them all.
                for duty in dict.fromkeys(self._duties[fd] for fd in ready):
                    duty()
        except Exception as error:
            self._failure = error
