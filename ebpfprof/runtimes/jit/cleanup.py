"""Removes the files that a launched command's processes wrote only because we asked them to."""

import math
import re
import time
from contextlib import suppress

from ebpfprof import fs
from ebpfprof.fs import Root
from ebpfprof.runtimes.jit.environment import Jit
from ebpfprof.runtimes.jit.processes import JitProcess, JitProcesses

_GRACE_S = 2  # after an exec, the next program's files have the same names
_MAX_WAITING = 32
_MAX_FOLDERS = 8
_HEAD_BYTES = 1 << 16
# With a perf map V8 also opens a log, which NODE_OPTIONS cannot send elsewhere.
_IDLE_LOG = re.compile(rb"((v8-version|v8-platform|new|delete|heap-\w+),.*\n)*.*")
# Any other JIT among the command's processes has its own reasons to write a map.
_MAP_MARKS = {Jit.NODE: rb"Builtin:", Jit.DOTNET: rb"stub( \w+)?<|\[System\.Private\.CoreLib\] "}
# V8's options, and not a program's own --log-level, --logger or --profile.
_ASKS_FOR_LOG = re.compile(rb"\0--(prof|log|logfile)(?![a-z]|[-_]level)")
_ASKS_FOR_MAP = re.compile(rb"\0--perf[-_](basic|prof)")


class JitFileCleanup:
    def __init__(self, authors: JitProcesses) -> None:
        self.jits = Jit(0)
        self._authors = authors
        self._waiting: dict[int, tuple[float, JitProcess]] = {}
        self._commands: dict[int, bytes] = {}  # what their own options ask for is theirs to keep
        self._folders: dict[object, Root] = {}  # in which its processes have worked

    def add(self, pid: int, author: JitProcess) -> None:
        if self.jits:
            self._waiting[pid] = time.monotonic() + _GRACE_S, author
            if len(self._waiting) > _MAX_WAITING:
                self._clear(next(iter(self._waiting)))

    def meet(self, pid: int) -> None:
        self._waiting.pop(pid, None)
        if self.jits:
            self._commands[pid] = _command_of(pid) or self._commands.get(pid, b"")

    def clear_what_is_due(self, now: float | None = None) -> None:
        now = now or time.monotonic()
        for pid in [pid for pid, (due, _) in self._waiting.items() if due <= now]:
            self._clear(pid)

    def clear_all(self) -> None:
        self.clear_what_is_due(math.inf)
        self._folders.clear()

    def clear_logs(self, pid: int, author: JitProcess) -> None:
        """At once, before the command's own tools come across them."""
        if Jit.NODE not in self.jits or _ASKS_FOR_LOG.search(self._commands.get(pid, b"")):
            return
        pattern = re.compile(rf"isolate-(0x)?[0-9a-f]+-{author.inner_pid}-v8\.log")
        for folder in self._likely_folders(author):
            for name in filter(pattern.fullmatch, folder.names()):
                _remove(folder, name, author, _IDLE_LOG)

    def _clear(self, pid: int) -> None:
        author = self._waiting.pop(pid)[1]
        now = self._authors.living(pid)
        is_reused = now is not None and now.start_ticks > author.start_ticks
        if not is_reused:
            self.clear_logs(pid, author)
        if _ASKS_FOR_MAP.search(self._commands.pop(pid, b"")) or is_reused:
            return
        pid_filter = b"|".join(mark for jit, mark in _MAP_MARKS.items() if jit in self.jits)
        our_map = re.compile(rb"|.*? (%b).*" % pid_filter, re.DOTALL)
        was_ours = _remove(author.tmp, f"perf-{author.inner_pid}.map", author, our_map)
        if was_ours and Jit.DOTNET in self.jits:
            for name in ("jit-{}.dump", "perfinfo-{}.map"):
                _remove(author.tmp, name.format(author.inner_pid), author)

    def _likely_folders(self, author: JitProcess) -> list[Root]:
        """One that we never saw alive has most likely worked where we or its relatives do."""
        if folder := author.working_folder:
            with suppress(OSError):
                self._folders[folder.identity()] = folder
            if len(self._folders) > _MAX_FOLDERS:
                del self._folders[next(iter(self._folders))]
        with suppress(OSError):
            return [*self._folders.values(), Root(".")]
        return list(self._folders.values())


def _command_of(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def _remove(
    folder: Root | None, name: str, author: JitProcess, content: re.Pattern[bytes] | None = None
) -> bool:
    if folder is None or (fd := folder.open_entry(name)) is None:
        return False
    is_removed = False
    with suppress(OSError):
        status = fs.stat(fd)
        is_theirs = author.may_own(status) and author.is_older_than(status)
        if is_theirs and (content is None or content.fullmatch(fs.read(fd, _HEAD_BYTES, 0))):
            folder.remove(name)
            is_removed = True
    fs.close(fd)
    return is_removed
