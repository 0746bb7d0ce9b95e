"""What processes see of the file system, kept for a little while in case they are gone."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ebpfprof.fs import Handle, Root
from ebpfprof.fs.stalls import StalledError

_KEPT_S = 3  # all that we hold keeps a file system busy
_RENEWED_AFTER_S = 2
_MAX_ROOTS = 256
_MAX_PROGRAMS = 256
_SURVEY_SHARE = 0.01  # of a CPU

_Identity = tuple[int, int, int | str]


class _Program(NamedTuple):
    met_at: float
    file: Handle
    root: Root | None


class _SeenRoot(NamedTuple):
    seen_at: float
    root: Root
    witness: int  # a process that has it


class MountNamespaces:
    def __init__(self) -> None:
        self.ours = Root("/")
        self.targets: Callable[[], Iterable[int]] = list
        self._our_identity = self.ours.identity()
        self._survey_due = 0.0
        self._lock = threading.Lock()  # `meet` is the sentry's
        # Both are in the order in which they were last seen.
        self._roots: dict[_Identity, _SeenRoot] = {}
        self._programs: dict[_Identity, _Program] = {}

    def meet(self, pid: int) -> None:
        """Holds on to the program that a process has just started, and to its root."""
        try:
            file = Handle(f"/proc/{pid}/exe", pid)
            key = file.identity()
        except OSError:
            return
        root = self.root_of(pid)
        with self._lock:
            self._programs.pop(key, None)
            if len(self._programs) >= _within_limit(_MAX_PROGRAMS):
                del self._programs[next(iter(self._programs))]
            self._programs[key] = _Program(time.monotonic(), file, root)

    def root_of(self, pid: int) -> Root | None:
        """None if the process is gone."""
        try:
            root = Root(f"/proc/{pid}/root", pid)
            identity = root.identity()
        except OSError:
            return None
        if identity == self._our_identity:
            return self.ours
        with self._lock:
            known = self._roots.pop(identity, None)
            if len(self._roots) >= _within_limit(_MAX_ROOTS):
                del self._roots[next(iter(self._roots))]
            if known:
                root = known.root
                pid = known.witness if os.path.exists(f"/proc/{known.witness}") else pid
                root.pid = pid
            self._roots[identity] = _SeenRoot(time.monotonic(), root, pid)
        return root

    def candidates(self, path: str, inode: int) -> Iterator[tuple[int, Root | None]]:
        """New descriptors of what a process that is gone may have mapped, each with its root."""
        with self._lock:
            roots = [self.ours, *(seen.root for seen in reversed(self._roots.values()))]
            programs = [held for key, held in self._programs.items() if key[2] in (inode, path)]
        stall = None
        for root in roots:
            try:
                if (fd := root.open(path, inode)) is not None:
                    yield fd, root
            except StalledError as error:  # it may be in any of the others
                stall = error
        for held in programs:
            if (fd := held.file.open_file(inode)) is not None:
                yield fd, held.root
        if stall:
            raise stall

    def survey(self) -> bool:
        """Looks at the roots of all targets, unless that was done too lately."""
        if time.monotonic() < self._survey_due:
            return False
        started = time.thread_time()
        for pid in self.targets():
            self.root_of(pid)
        self._survey_due = time.monotonic() + (time.thread_time() - started) / _SURVEY_SHARE
        return True

    def expire(self) -> None:
        """A root is kept for as long as its witness has it."""
        now = time.monotonic()
        with self._lock:
            due = [seen for seen in self._roots.values() if seen.seen_at < now - _RENEWED_AFTER_S]
        for seen in due:
            self.root_of(seen.witness)
        self._let_go_of_all_before(now - _KEPT_S)

    def close(self) -> None:
        self._let_go_of_all_before(math.inf)

    def _let_go_of_all_before(self, moment: float) -> None:
        with self._lock:
            self._roots = {key: seen for key, seen in self._roots.items() if seen.seen_at > moment}
            self._programs = {k: held for k, held in self._programs.items() if held.met_at > moment}


def _within_limit(descriptors: int) -> int:
    return min(descriptors, os.sysconf("SC_OPEN_MAX") // 8)
