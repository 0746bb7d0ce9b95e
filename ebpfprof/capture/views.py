"""What processes see of the file system, kept for a little while in case they are gone."""

import os
import time
from collections.abc import Callable, Iterable, Iterator

from ebpfprof.fs import Root, open_regular

_KEPT_S = 3  # all that we hold keeps a file system busy
_MAX_ROOTS = 128
_MAX_PROGRAMS = 256
_SURVEY_SHARE = 0.01  # of a CPU


class Views:
    def __init__(self) -> None:
        self.ours = Root("/")
        self.targets: Callable[[], Iterable[int]] = list
        self._our_identity = self.ours.identity()
        # Both hold when each was last seen, and are in that order.
        self._roots: dict[tuple[int, int], tuple[float, Root]] = {}
        self._programs: dict[tuple[int, int], tuple[float, int, Root | None]] = {}
        self._survey_due = 0.0

    def meet(self, pid: int) -> None:
        """Holds on to the program that a process has just started, and to its root."""
        fd = open_regular(f"/proc/{pid}/exe")
        root = self.root_of(pid)
        if fd is not None:
            status = os.fstat(fd)
            key = (status.st_dev, status.st_ino)
            if key in self._programs or len(self._programs) == _MAX_PROGRAMS:
                self._let_go(key if key in self._programs else next(iter(self._programs)))
            self._programs[key] = (time.monotonic(), fd, root)

    def root_of(self, pid: int) -> Root | None:
        """None if the process is gone."""
        try:
            root = Root(f"/proc/{pid}/root")
            identity = root.identity()
        except OSError:
            return None
        if identity == self._our_identity:
            return self.ours
        _, root = self._roots.pop(identity, (0.0, root))
        if len(self._roots) == _MAX_ROOTS:
            del self._roots[next(iter(self._roots))]
        self._roots[identity] = (time.monotonic(), root)
        return root

    def roots(self) -> list[Root]:
        """Ours, and then those seen lately, the latest first."""
        return [self.ours, *(root for _, root in reversed(self._roots.values()))]

    def survey(self) -> bool:
        """Looks at the roots of all targets, unless that was done too lately."""
        if time.monotonic() < self._survey_due:
            return False
        started = time.thread_time()
        for pid in self.targets():
            self.root_of(pid)
        self._survey_due = time.monotonic() + (time.thread_time() - started) / _SURVEY_SHARE
        return True

    def programs(self, inode: int) -> Iterator[tuple[int, Root | None]]:
        """New descriptors of those with this inode number, and their processes' roots."""
        for (_, its_inode), (_, fd, root) in self._programs.items():
            if its_inode == inode:
                yield os.dup(fd), root

    def expire(self, kept_s: float = _KEPT_S) -> None:
        oldest = time.monotonic() - kept_s
        self._roots = {key: kept for key, kept in self._roots.items() if kept[0] > oldest}
        for key in [key for key, kept in self._programs.items() if kept[0] <= oldest]:
            self._let_go(key)

    def _let_go(self, key: tuple[int, int]) -> None:
        os.close(self._programs.pop(key)[1])
