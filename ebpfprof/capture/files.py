"""Opens the code that runs on this host: mapped files, the vDSO and the kernel's symbols.

A path means something else in each mount namespace, and its file can be replaced at any time. So a
file is accepted only if its inode is the one that was mapped.
"""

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
from ebpfprof.fs import FileIdentity, Origin, PathHandle, Root
from ebpfprof.fs.mounts import permanent_mounts
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs, vdso
from ebpfprof.process.table import put_bounded

_KEEP_S = 3  # short, because each handle keeps its file system from being unmounted
_RENEW_AFTER_S = 2
KEEP_LONGER_S = 10
_MAX_HANDLES = 256  # of roots, and of executables
_SCAN_SHARE = 0.01  # of a CPU


class _VerifiedFile(NamedTuple):
    fd: int
    status: os.stat_result


class HostFiles:
    """The `FileSource` of a live capture."""

    def __init__(self) -> None:
        self.mount_namespaces = MountNamespaces()
        self.kernel = KernelCode()
        self.kernel_index = KallsymsCache(self.kernel)  # empty until it is used
        self._created_at = time.time_ns()
        self._vdsos: dict[bool, int] = {}  # by whether it is for 32-bit processes

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        """Raises StalledError."""
        if not mapped.inode:
            return self._open_vdso(mapped) if mapped.path == "[vdso]" else None
        return (
            self._through_process(mapped, pid)
            or self._through_relatives(mapped, pid)
            or self._without_process(mapped)
            or (self._without_process(mapped) if self.mount_namespaces.scan_targets() else None)
        )

    def is_mapped(self, mapped: Mapped, pid: int) -> bool:
        """Whether the process still maps the file. Also True if we may not check."""
        if not mapped.inode:  # the vDSO
            return True
        try:
            os.lstat(f"/proc/{pid}/{_map_files_link(mapped)}")
        except procfs.GONE:  # or mprotect has split the mapping, or the main thread has exited
            with suppress(PermissionError):
                now = procfs.mappings(pid)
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

    def _through_process(self, mapped: Mapped, pid: int) -> OpenFile | None:
        root = self.mount_namespaces.root_of(pid)
        if root is None:
            return None
        # The two links also lead to deleted files, but they need more capabilities.
        link, inode = _map_files_link(mapped), mapped.inode
        file = (
            self._verify(fs.open_link(pid, link, inode), mapped, is_from_map_files=True)
            or self._verify(fs.open_link(pid, "exe", inode), mapped)
            or self._verify(root.open(mapped.path, inode), mapped)
        )
        if file is None:
            return None
        return OpenFile(file.fd, Origin(root, mapped.path), self._changed_at(file.status))

    def _through_relatives(self, mapped: Mapped, pid: int) -> OpenFile | None:
        # After the main thread has exited, only the other threads' /proc folders work. And the
        # mapping may be inherited from a process that is still running.
        for other in {*procfs.thread_ids(pid)[1:2], mapped.pid} - {pid}:
            if file := self._through_process(mapped, other):
                return file
        return None

    def _without_process(self, mapped: Mapped) -> OpenFile | None:
        """Tries every known root. Without a matching device, all candidates must be one file."""
        likely: dict[tuple[int, int], OpenFile] = {}
        with ExitStack() as cleanup:
            try:
                for fd, root in self.mount_namespaces.candidates(mapped.path, mapped.inode):
                    if found := self._verify(fd, mapped):
                        file = OpenFile(fd, Origin(root, mapped.path) if root else None)
                        if found.status.st_dev == mapped.device:
                            return file
                        cleanup.callback(fs.close, fd)
                        likely.setdefault((found.status.st_size, found.status.st_ctime_ns), file)
            except StalledError:
                if not likely:
                    raise
            if len(likely) == 1:
                [file] = likely.values()
                return file._replace(fd=os.dup(file.fd))
        return None

    def _verify(
        self, fd: int | None, mapped: Mapped, is_from_map_files: bool = False
    ) -> _VerifiedFile | None:
        """Takes a file with the right inode number, and closes it if it is not the mapped one."""
        if fd is None:
            return None
        with ExitStack() as cleanup:
            cleanup.callback(fs.close, fd)
            status = fs.status_of(fd)
            if status and self._is_mapped_file(fd, status, mapped, is_from_map_files):
                cleanup.pop_all()
                return _VerifiedFile(fd, status)
        return None

    def _is_mapped_file(
        self, fd: int, status: os.stat_result, mapped: Mapped, is_from_map_files: bool
    ) -> bool:
        """A program that is rebuilt often gets the inode number of its previous build."""
        is_same_device = is_from_map_files or status.st_dev == mapped.device
        if not is_same_device and not fs.has_several_devices(fd):
            return False
        if mapped.generation and (generation := fs.generation_of(fd)):
            if generation != mapped.generation:
                return False
            if is_from_map_files:
                return True
        is_deleted = not status.st_nlink
        if is_from_map_files and is_deleted:  # such as a JIT's memfd, which changes all the time
            return True
        now = time.time_ns()
        mapped_at = max(now - time.monotonic_ns() + mapped.time, self._created_at)
        # A copy can keep an old mtime, but ctime also moves with chmod and unlink.
        changed_at = status.st_mtime_ns if is_from_map_files or is_deleted else status.st_ctime_ns
        return not mapped_at < changed_at <= now  # a future time is from another machine's clock

    def _changed_at(self, status: os.stat_result) -> int:
        """Returns the time on the monotonic clock, or 0 if it is not within the recording."""
        now = time.time_ns()
        changed_at = status.st_ctime_ns if status.st_nlink else status.st_mtime_ns
        return changed_at - now + time.monotonic_ns() if self._created_at < changed_at <= now else 0

    def _open_vdso(self, mapped: Mapped) -> OpenFile | None:
        """All processes of one word size have the same vDSO."""
        is_32_bit = mapped.end <= 1 << 32
        if is_32_bit not in self._vdsos:
            is_like_ours = is_32_bit == (sys.maxsize < 1 << 32)
            fd = self._vdsos[is_32_bit] = os.memfd_create("vdso")
            os.write(fd, vdso.own_vdso() if is_like_ours else vdso.vdso_of_32_bit_processes())
        fd = self._vdsos[is_32_bit]
        return OpenFile(os.dup(fd)) if os.fstat(fd).st_size else None


def _map_files_link(mapped: Mapped) -> str:
    return f"map_files/{mapped.start:x}-{mapped.end:x}"


class _RecentExecutable(NamedTuple):
    seen_at: float
    file: PathHandle
    root: Root | None


class MountNamespaces:
    """Keeps the roots and executables of processes for a few seconds, in case they exit."""

    def __init__(self) -> None:
        self.ours = Root("/")
        self._our_identity = self.ours.identity()
        self._list_targets: Callable[[], Iterable[int]] = list
        self._scan_due = 0.0
        self._lock = threading.Lock()  # the watcher thread writes to the fields below
        # Both are in the order in which they were last seen.
        self._roots: dict[FileIdentity, tuple[float, Root]] = {}
        self._executables: dict[FileIdentity, _RecentExecutable] = {}

    def follow_targets(self, list_pids: Callable[[], Iterable[int]]) -> None:
        """Gives `scan_targets` its processes, once a capture has started to track them."""
        self._list_targets = list_pids

    def on_new_process(self, pid: int, root: Root | None, is_frequent: bool) -> bool:
        """Runs on the watcher thread, and keeps the process's executable and root.

        A frequent program that keeps no mount busy is kept KEEP_LONGER_S more. True if so.
        """
        try:
            file = PathHandle(f"/proc/{pid}/exe", pid)
            identity = file.identity()
        except OSError:
            return False
        is_long = bool(is_frequent and root and {root.mount, file.mount} <= permanent_mounts())
        seen_at = time.monotonic() + KEEP_LONGER_S * is_long
        with self._lock:
            if known := self._executables.get(identity):  # perhaps from another cgroup
                seen_at = max(seen_at, known.seen_at)
            recent = _RecentExecutable(seen_at, file, root)
            put_bounded(self._executables, identity, recent, _max_handles())
        return is_long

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
            if known := self._roots.get(identity):
                root = known[1]
                if not os.path.exists(f"/proc/{root.pid}"):
                    root.pid = pid
            put_bounded(self._roots, identity, (time.monotonic(), root), _max_handles())
        return root

    def candidates(self, path: str, inode: int) -> Iterator[tuple[int, Root | None]]:
        """Yields new descriptors of files that an exited process may have mapped, with roots."""
        with self._lock:
            roots = [self.ours, *(root for _, root in reversed(self._roots.values()))]
            executables = [e for key, e in self._executables.items() if key[2] in (inode, path)]
        stall = None
        for root in roots:
            try:
                if (fd := root.open(path, inode)) is not None:
                    yield fd, root
            except StalledError as error:  # the file may still be under another root
                stall = error
        for executable in executables:
            if (fd := executable.file.open_file(inode)) is not None:
                yield fd, executable.root
        if stall:
            raise stall

    def scan_targets(self) -> bool:
        """Looks up the roots of all targets. Returns False if the last scan is too recent."""
        if time.monotonic() < self._scan_due:
            return False
        started = time.thread_time()
        for pid in self._list_targets():
            self.root_of(pid)
        self._scan_due = time.monotonic() + (time.thread_time() - started) / _SCAN_SHARE
        return True

    def expire(self) -> None:
        """Drops old handles. A root is renewed as long as its process has it."""
        if not (self._roots or self._executables):
            return
        now = time.monotonic()
        with self._lock:
            due = [root.pid for at, root in self._roots.values() if at < now - _RENEW_AFTER_S]
        for pid in filter(None, due):
            self.root_of(pid)
        self._drop_before(now - _KEEP_S)

    def close(self) -> None:
        self._drop_before(math.inf)

    def _drop_before(self, moment: float) -> None:
        with self._lock:
            self._roots = {k: v for k, v in self._roots.items() if v[0] > moment}
            self._executables = {k: v for k, v in self._executables.items() if v.seen_at > moment}


def _max_handles() -> int:
    return min(_MAX_HANDLES, os.sysconf("SC_OPEN_MAX") // 8)
