"""What processes see of the file system, kept for a little while in case they are gone."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ebpfprof.fs import Root, open_regular

_KEPT_S = 3  # all that we hold keeps a file system busy
_MAX_ROOTS = 128
_MAX_PROGRAMS = 256
_SURVEY_SHARE = 0.01  # of a CPU


class _Program(NamedTuple):
    met_at: float
    fd: int
    root: Root | None


class Views:
    def __init__(self) -> None:
        self.ours = Root("/")
        self.targets: Callable[[], Iterable[int]] = list
        self._our_identity = self.ours.identity()
        self._survey_due = 0.0
        self._lock = threading.Lock()  # `meet` is the sentry's
        # Both are in the order in which they were last seen.
        self._roots: dict[tuple[int, int], tuple[float, Root]] = {}
        self._programs: dict[tuple[int, int], _Program] = {}

    def meet(self, pid: int) -> None:
        """Holds on to the program that a process has just started, and to its root."""
        fd = open_regular(f"/proc/{pid}/exe")
        root = self.root_of(pid)
        if fd is None:
            return
        status = os.fstat(fd)
        key = (status.st_dev, status.st_ino)
        with self._lock:
            if key in self._programs or len(self._programs) >= _within_limit(_MAX_PROGRAMS):
                self._let_go(key if key in self._programs else next(iter(self._programs)))
            self._programs[key] = _Program(time.monotonic(), fd, root)

    def root_of(self, pid: int) -> Root | None:
        """None if the process is gone."""
        try:
            root = Root(f"/proc/{pid}/root")
            identity = root.identity()
        except OSError:
            return None
        if identity == self._our_identity:
            return self.ours
        with self._lock:
            _, root = self._roots.pop(identity, (0.0, root))
            if len(self._roots) >= _within_limit(_MAX_ROOTS):
                del self._roots[next(iter(self._roots))]
            self._roots[identity] = (time.monotonic(), root)
        return root

    def candidates(self, path: str, inode: int) -> Iterator[tuple[int, Root | None]]:
        """New descriptors of what a process that is gone may have mapped, each with its root."""
        with self._lock:
            roots = [self.ours, *(root for _, root in reversed(self._roots.values()))]
            keys = [key for key in self._programs if key[1] == inode]
        for root in roots:
            if (fd := root.open(path)) is not None:
                yield fd, root
        for key in keys:
            with self._lock:
                held = self._programs.get(key)
                copy = (os.dup(held.fd), held.root) if held else None
            if copy:
                yield copy

    def survey(self) -> bool:
        """Looks at the roots of all targets, unless that was done too lately."""
        if time.monotonic() < self._survey_due:
            return False
        started = time.thread_time()
        for pid in self.targets():
            self.root_of(pid)
        self._survey_due = time.monotonic() + (time.thread_time() - started) / _SURVEY_SHARE
        return True

    def expire(self, kept_s: float = _KEPT_S) -> None:
        with self._lock:
            oldest = time.monotonic() - kept_s
            self._roots = {key: kept for key, kept in self._roots.items() if kept[0] > oldest}
            for key in [key for key, held in self._programs.items() if held.met_at <= oldest]:
                self._let_go(key)

    def _let_go(self, key: tuple[int, int]) -> None:
        os.close(self._programs.pop(key).fd)


def _within_limit(descriptors: int) -> int:
    return min(descriptors, os.sysconf("SC_OPEN_MAX") // 8)
