"""Finds the code that runs on this host: mapped files, the vDSO and the kernel."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.capture.kernel_symbols import KallsymsCache, KernelCode
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs import Handle, Origin, Root
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs, vdso


class _Opened(NamedTuple):
    fd: int
    status: os.stat_result


class HostFiles:
    """A path means something else in each root, and at each moment. What counts is the inode."""

    def __init__(self) -> None:
        self.mount_namespaces = MountNamespaces()
        self.kernel = KernelCode()
        self.kernel_index = KallsymsCache(self.kernel)  # empty until it is asked
        self._made_at = time.time_ns()
        self._vdsos: dict[bool, int] = {}  # by whether it is a 32-bit one

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        """Raises StalledError."""
        if not mapped.inode:
            return self._open_vdso(mapped) if mapped.path == "[vdso]" else None
        return (
            self._through_process(mapped, pid)
            or self._through_relatives(mapped, pid)
            or self._without_process(mapped)
            or (self._without_process(mapped) if self.mount_namespaces.survey() else None)
        )

    def is_mapped(self, mapped: Mapped, pid: int) -> bool:
        """True also where we may not look."""
        try:
            os.lstat(f"/proc/{pid}/{_link_to(mapped)}")
        except procfs.GONE:  # or mprotect has split it, or the main thread has exited
            with suppress(PermissionError):
                now = [event for event in procfs.snapshot(pid, 0) if isinstance(event, Mapped)]
                return any((m.device, m.inode) == (mapped.device, mapped.inode) for m in now)
        except PermissionError:
            pass
        return True

    def kernel_symbols(self, addresses: list[int]) -> Iterable[list[bytes]]:
        return self.kernel.symbols_for(addresses)

    def kernel_build_id(self) -> str:
        return self.kernel.build_id()

    def close(self) -> None:
        self.mount_namespaces.close()
        self.kernel.close()
        while self._vdsos:
            os.close(self._vdsos.popitem()[1])

    def _through_relatives(self, mapped: Mapped, pid: int) -> OpenFile | None:
        # Once a main thread has exited, only the other threads have a view. And the mapping
        # may be inherited, from a process that lives on.
        for other in {*procfs.thread_ids(pid)[1:2], mapped.pid} - {pid}:
            if file := self._through_process(mapped, other):
                return file
        return None

    def _through_process(self, mapped: Mapped, pid: int) -> OpenFile | None:
        root = self.mount_namespaces.root_of(pid)
        if root is None:
            return None
        # The first two reach deleted files as well, but take more capabilities.
        opened = (
            self._checked(
                fs.open_link(pid, _link_to(mapped), mapped.inode), mapped, is_in_place=True
            )
            or self._checked(fs.open_link(pid, "exe", mapped.inode), mapped)
            or self._checked(root.open(mapped.path, mapped.inode), mapped)
        )
        if opened is None:
            return None
        return OpenFile(opened.fd, Origin(root, mapped.path), self._changed_at(opened.status))

    def _changed_at(self, status: os.stat_result) -> int:
        now, changed_at = (
            time.time_ns(),
            status.st_ctime_ns if status.st_nlink else status.st_mtime_ns,
        )
        return changed_at - now + time.monotonic_ns() if self._made_at < changed_at <= now else 0

    def _without_process(self, mapped: Mapped) -> OpenFile | None:
        """Where the device does not tell, only a file that no other contests is taken."""
        likely: dict[tuple[int, int], OpenFile] = {}
        with ExitStack() as others:
            try:
                for candidate, root in self.mount_namespaces.candidates(mapped.path, mapped.inode):
                    if opened := self._checked(candidate, mapped):
                        file = OpenFile(opened.fd, Origin(root, mapped.path) if root else None)
                        if opened.status.st_dev == mapped.device:
                            return file
                        others.callback(fs.close, file.fd)
                        likely.setdefault((opened.status.st_size, opened.status.st_ctime_ns), file)
            except StalledError:
                if not likely:
                    raise
            if len(likely) == 1:
                [file] = likely.values()
                return file._replace(fd=os.dup(file.fd))
        return None

    def _checked(self, fd: int | None, mapped: Mapped, is_in_place: bool = False) -> _Opened | None:
        """Takes a file with the right inode number, and closes it if it is another all the same."""
        if fd is None:
            return None
        with ExitStack() as cleanup:
            cleanup.callback(fs.close, fd)
            status = fs.status_of(fd)
            if status and self._is_the_file(fd, status, mapped, is_in_place):
                cleanup.pop_all()
                return _Opened(fd, status)
        return None

    def _is_the_file(
        self, fd: int, status: os.stat_result, mapped: Mapped, is_in_place: bool
    ) -> bool:
        """A program that is built anew often gets the inode number of the one before."""
        if status.st_dev != mapped.device and not is_in_place and not fs.has_several_devices(fd):
            return False
        if mapped.generation and (generation := fs.generation_of(fd)):
            if generation != mapped.generation:
                return False
            if is_in_place:
                return True
        if is_in_place and not status.st_nlink:  # such as a JIT's memfd, which is for ever changing
            return True
        now = time.time_ns()
        mapped_at = max(now - time.monotonic_ns() + mapped.time, self._made_at)
        # Copies can keep an old mtime, but ctime moves with chmod and unlink too.
        is_known = is_in_place or not status.st_nlink
        changed_at = status.st_mtime_ns if is_known else status.st_ctime_ns
        return not mapped_at < changed_at <= now  # a later time is some other clock's

    def _open_vdso(self, mapped: Mapped) -> OpenFile | None:
        """All processes of one word size share it."""
        is_32_bit = mapped.end <= 1 << 32
        if is_32_bit not in self._vdsos:
            is_like_ours = is_32_bit == (sys.maxsize < 1 << 32)
            fd = self._vdsos[is_32_bit] = os.memfd_create("vdso")
            os.write(fd, vdso.own_vdso() if is_like_ours else vdso.vdso_of_32_bit_processes())
        fd = self._vdsos[is_32_bit]
        return OpenFile(os.dup(fd)) if os.fstat(fd).st_size else None


def _link_to(mapped: Mapped) -> str:
    return f"map_files/{mapped.start:x}-{mapped.end:x}"


# MERGED: What processes see of the file system, kept for a little while in case they are gone.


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
