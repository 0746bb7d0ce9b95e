"""What /proc tells of processes that were running before we looked."""

import os
import re
from collections.abc import Iterable

from ebpfprof.events import Executed, Forked, Mapped, ProcessEvent

_DELETED = b" (deleted)"
_KERNEL_HALF = 1 << 63  # holds [vsyscall], whose calls the kernel emulates
_EXECUTABLE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) \S+ (\d+) *(.*)", re.MULTILINE)

GONE = (FileNotFoundError, ProcessLookupError)


def make_mapped(
    time: int, pid: int, start: int, end: int, offset: int, inode: int, path: bytes
) -> Mapped:
    """Gives /proc's and perf's accounts of a mapping one form."""
    if inode or path == b"[vdso]":
        name = os.fsdecode(path.removesuffix(_DELETED))
        return Mapped(time, pid, start, end, offset, inode, name)
    return Mapped(time, pid, start, end, start, 0, "[anonymous]")


def snapshot(pid: int, time: int) -> list[ProcessEvent]:
    """Events that would have led to the process as it is now; none if it is gone."""
    tids = thread_ids(pid)
    # A main thread that has exited shows no mappings.
    for tid in tids:
        try:
            mappings = _mappings(pid, tid, time)
        except GONE:
            continue
        if mappings:
            threads = [Forked(time, pid, other, pid) for other in tids if other != pid]
            return [Executed(time, pid), *threads, *mappings]
    return []


def process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except GONE:
        return []


def _mappings(pid: int, tid: int, time: int) -> list[Mapped]:
    with open(f"/proc/{tid}/maps", "rb") as file:
        rows = _EXECUTABLE_MAPPING.findall(file.read())
    mappings = [
        make_mapped(
            time, pid, int(start, 16), int(end, 16), int(offset, 16), int(inode), _unescape(path)
        )
        for start, end, offset, inode, path in rows
        if int(start, 16) < _KERNEL_HALF
    ]
    try:
        program = os.readlink(f"/proc/{tid}/exe").removesuffix(_DELETED.decode())
    except OSError:
        return mappings
    return sorted(mappings, key=lambda mapped: mapped.path != program)


def _unescape(path: bytes) -> bytes:
    return path.replace(rb"\012", b"\n")


def descendants(roots: Iterable[int]) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid in process_ids():
        if fields := stat_fields(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        born = children.pop(waiting.pop(), [])
        found.update(born)
        waiting += born
    return found


def stat_fields(pid: int) -> list[bytes]:
    """Those after the name, which may hold anything."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return []


def status_field(pid: int | str, name: str) -> str:
    with open(f"/proc/{pid}/status", errors="replace") as file:
        rows = (line.partition(":") for line in file)
        return next((value.strip() for key, _, value in rows if key == name), "")


def kernel_setting(name: str) -> int:
    with open(f"/proc/sys/kernel/{name}") as file:
        return int(file.read())
