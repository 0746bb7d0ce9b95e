"""Makes a folder one agent's alone."""

import fcntl
import os

_held: set[int] = set()


class FolderLock:
    """Held until it is closed, or this process dies. BlockingIOError if another holds it."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        _held.add(self._fd)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._fd in _held:
            _held.remove(self._fd)
            os.close(self._fd)
            self._fd = -1


def _close_copies() -> None:
    """A fork shares the lock, and may outlive us if a file system that it reads has stalled.

    A record lock would not be inherited, but it would not exclude the first release's agents.
    """
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_copies)
