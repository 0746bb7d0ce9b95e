"""Reads processes, threads, mappings and kernel settings from /proc."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from ebpfprof.events import UPROBES_PAGE, Executed, Exited, Forked, Mapped, ProcessEvent

_DELETED = b" (deleted)"
_MAX_SEGMENT_GAP = 2 << 20
_KERNEL_HALF = 1 << 63  # holds [vsyscall], whose calls the kernel emulates
_EXECUTABLE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) (\w+):(\w+) (\d+) *(.*)", re.MULTILINE)

_MAPPING = re.compile(_EXECUTABLE_MAPPING.pattern.replace(b"..x.", b"...."), re.MULTILINE)
_Row = tuple[bytes, ...]  # the groups of those patterns

_PF_EXITING, _PF_SIGNALED = 4, 0x400
_SIGKILL_BIT = 1 << 8

# Fields of /proc/PID/stat, counted from the one after the name.
STATE, PARENT, FLAGS, START_CODE, END_CODE, START_STACK, ARG_START = 0, 1, 6, 23, 24, 25, 45
START_TIME, PENDING_SIGNALS, EXIT_CODE = 19, 28, 49

GONE = (FileNotFoundError, ProcessLookupError)
# Anonymous memory that is shared or in huge pages has a file that the kernel made up.
_ANONYMOUS_WITH_INODE = re.compile(
    rb"/dev/zero( \(deleted\))?|/(anon_hugepage|SYSV[0-9a-f]{8}) \(deleted\)|\[anon_shmem:.*\]"
)


def make_mapped(
    time: int,
    pid: int,
    span: tuple[int, int, int],
    file: tuple[int, int, int | None],
    path: bytes,
) -> Mapped:
    """Makes the same event of a mapping, whether it comes from /proc or from perf.

    `span` is its start, end and file offset; `file` the device, inode and generation.
    """
    (start, end, offset), (device, inode, generation) = span, file
    if (inode and not _ANONYMOUS_WITH_INODE.fullmatch(path)) or path == b"[vdso]":
        name = _shared_path(path)
        return Mapped(time, pid, start, end, offset, inode, name, device, generation)
    name = UPROBES_PAGE if path == UPROBES_PAGE.encode() else "[anonymous]"
    return Mapped(time, pid, start, end, start, 0, name)


@lru_cache(maxsize=1024)
def _shared_path(path: bytes) -> str:
    """Shares equal strings. With sys.intern, Python 3.12 would never free them."""
    return os.fsdecode(path.removesuffix(_DELETED))


def snapshot(pid: int, time: int) -> list[ProcessEvent]:
    """Returns events that recreate the process as it is now, or none if it is gone."""
    tids = thread_ids(pid)
    # A main thread that has exited shows no mappings.
    for tid in tids:
        try:
            found = _read_maps(pid, tid, time)
        except GONE:
            continue
        if found:
            threads = [Forked(time, pid, other, pid) for other in tids if other != pid]
            gone = [Exited(time, pid, pid)] if tid != pid else []
            return [Executed(time, pid), *threads, *found, *gone]
    return []


def mappings(pid: int) -> list[Mapped]:
    """Returns the executable mappings of a process, or none if it is gone."""
    return [event for event in snapshot(pid, time=0) if isinstance(event, Mapped)]


def read_or_empty(path: str) -> bytes:
    """For files in /proc and /sys, which may be missing or vanish at any time."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def thread_ids(pid: int) -> list[int]:
    with suppress(*GONE):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def _read_maps(pid: int, tid: int, time: int) -> list[Mapped]:
    """The executable comes first, as it does after an exec."""
    with open(f"/proc/{tid}/maps", "rb") as file:
        text = file.read()
    rows = _EXECUTABLE_MAPPING.findall(text)
    if any(_may_be_moved_text(row) for row in rows):
        rows = _replaced_text(_MAPPING.findall(text), set(rows)) + rows
    # In a chroot, /proc gives paths from our root, and perf from the process's root.
    root = _link(f"/proc/{tid}/root")
    found = [
        make_mapped(
            time,
            pid,
            (int(start, 16), int(end, 16), int(offset, 16)),
            (os.makedev(int(major, 16), int(minor, 16)), int(inode), None),
            _relative_to(root, path.replace(rb"\012", b"\n")),
        )
        for start, end, offset, major, minor, inode, path in rows
        if int(start, 16) < _KERNEL_HALF
    ]
    program = os.fsdecode(_relative_to(root, _link(f"/proc/{tid}/exe")).removesuffix(_DELETED))
    return sorted(found, key=lambda mapped: mapped.path != program)


def _may_be_moved_text(row: _Row) -> bool:
    return row[6].endswith(_DELETED) or (row[5] == b"0" and not row[6].startswith(b"[v"))


def _replaced_text(rows: list[_Row], executable: set[_Row]) -> list[_Row]:
    """Other code between the segments of a file has replaced its text, and may be a copy of it.

    Returns the mappings that perf would have reported before that. Their offsets are estimates.
    """
    replaced = []
    for before, row, after in zip([None, *rows], rows, rows[1:], strict=False):
        file, is_next_to_file = after[3:], after[5] != b"0" and int(after[2], 16) > 0
        if row in executable and _may_be_moved_text(row) and is_next_to_file and row[3:] != file:
            offset = 0  # the text may be the file's first segment
            if before and before[3:] == file:
                offset = int(before[2], 16) + int(row[0], 16) - int(before[0], 16)
            elif row[5] != b"0" or int(row[1], 16) + _MAX_SEGMENT_GAP < int(after[0], 16):
                continue
            replaced.append((row[0], row[1], b"%x" % offset, *file))
    return replaced


def _link(path: str) -> bytes:
    try:
        return os.readlink(path.encode())
    except OSError:
        return b""


def _relative_to(root: bytes, path: bytes) -> bytes:
    return path[len(root) :] if path.startswith(root + b"/") else path


def descendants(roots: Iterable[int]) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid in process_ids():
        if fields := stat_fields(pid):
            children.setdefault(int(fields[PARENT]), []).append(pid)
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        born = children.pop(waiting.pop(), [])
        found.update(born)
        waiting += born
    return found


def stat_fields(pid: int | str) -> list[bytes]:
    """Returns the fields after the name, which may contain anything. Empty if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read(4096).rpartition(b")")[2].split()
    return []


def is_reaped(pid: int) -> bool:
    """Cheaper than a look at /proc."""
    try:
        os.getpgid(pid)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def is_runnable(tid: int) -> bool:
    # The process's own file would add up all its threads' times.
    fields = stat_fields(f"{tid}/task/{tid}")
    return bool(fields) and fields[STATE] == b"R"


def thread_count() -> int:
    """Counts the threads of the whole host."""
    with open("/proc/loadavg") as file:
        return int(file.read().split()[3].partition("/")[2])


def is_leaderless(pid: int) -> bool:
    """Whether the main thread has exited while other threads remain."""
    return stat_fields(pid)[:1] == [b"Z"] and len(thread_ids(pid)) > 1


def outlives_leader(pid: int) -> bool:
    """Like `is_leaderless`, but threads that are exiting do not count."""
    return is_leaderless(pid) and not all(_is_dying(pid, tid) for tid in thread_ids(pid))


def _is_dying(pid: int, tid: int) -> bool:
    fields = stat_fields(f"{pid}/task/{tid}")
    return not fields or bool(
        int(fields[FLAGS]) & (_PF_EXITING | _PF_SIGNALED)
        or int(fields[PENDING_SIGNALS]) & _SIGKILL_BIT
    )


def initial_sp(tid: int) -> int:
    """Returns the SP at exec, which differs between runs of a program. 0 if it is gone."""
    fields = stat_fields(tid)
    return int(fields[START_STACK]) if fields else 0


def cgroups(pid: int | str) -> dict[str, str]:
    """Returns the path in each hierarchy, by controllers ("" for v2). Empty if it is gone."""
    lines = read_or_empty(f"/proc/{pid}/cgroup").split(b"\n")[:-1]
    rows = [os.fsdecode(line).split(":", 2) for line in lines]
    paths = {row[1]: row[2].removesuffix(_DELETED.decode()) for row in rows if len(row) == 3}
    # In v1, every task that has begun to exit shows in the root.
    if {path for controllers, path in paths.items() if controllers} == {"/"}:
        fields = stat_fields(pid)
        if not fields or int(fields[FLAGS]) & _PF_EXITING:
            return {}
    return paths


def status_field(pid: int | str, name: str) -> str:
    return status_fields(pid, name)[0]


def status_fields(pid: int | str, *names: str) -> list[str]:
    """A field that is missing is empty. The kernel escapes the newlines in a process's name."""
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        text = "\n" + file.readall().decode(errors="backslashreplace")
    return [text.partition(f"\n{name}:")[2].partition("\n")[0].strip() for name in names]


def kernel_setting(name: str) -> int:
    with open(f"/proc/sys/kernel/{name}") as file:
        return int(file.read())
