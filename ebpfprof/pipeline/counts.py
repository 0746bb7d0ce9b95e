"""Weight by thread and stack. Memory grows with the number of distinct stacks, not of samples."""

# Compiled with mypyc.

from collections.abc import Iterator
from struct import Struct
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import Thread
from ebpfprof.native import i64
from ebpfprof.process.table import ProcessTable
from ebpfprof.unwind.outcome import Outcome

# Kernel addresses, user sites, how the unwinding ended, and a state that the mode may add.
StackParts = tuple[bytes, bytes, Outcome, str]
# Most stacks have only sites, which by themselves hash and compare twice as fast.
StackKey = StackParts | bytes
ThreadIdentity = tuple[Thread, str, str]  # with its executable and its cgroup
ThreadLabels = tuple[str, str, str, str]  # the names of process and thread, executable, cgroup

_ROW: Final = Struct("=IIIIqqq")
_COMPLETE: Final = Outcome.COMPLETE
_NO_THREAD: Final[ThreadIdentity] = (Thread(-1, -1, "", ""), "", "")


@mypyc_attr(acyclic=True)
class StackTrace:
    """An unwound sample. It is small, so a mode can keep it until its weight is known."""

    def __init__(
        self, owner: ThreadIdentity, kernel: bytes, sites: bytes, outcome: Outcome, last_sp: i64
    ) -> None:
        self.owner = owner
        self.kernel = kernel
        self.sites = sites  # four bytes for each user frame, leaf first
        self.outcome = outcome
        self.last_sp = last_sp
        # Also true for an incomplete stack that lacks only a runtime's frames.
        self.has_root: bool = outcome is _COMPLETE


@mypyc_attr(acyclic=True)
class Count:
    def __init__(self) -> None:
        self.samples: i64 = 0
        self.weight: i64 = 0
        self.items: i64 = 0  # such as calls, objects or lost samples


class StackCounts:
    """Running threads have a dict each. Those that exit are packed: a busy host has millions."""

    def __init__(self) -> None:
        self._packed = PackedCounts()
        self._running: dict[ThreadIdentity, dict[StackKey, Count]] = {}
        self._latest_owner = _NO_THREAD
        self._latest_counts: dict[StackKey, Count] = {}

    def count_of(self, stack: StackTrace, state: str = "") -> Count:
        """Add to the result at once: it may be packed after the next event."""
        counts = self._counts_of(stack.owner)
        is_plain = stack.outcome is _COMPLETE and len(stack.kernel) == 0 and not state
        key = stack.sites if is_plain else (stack.kernel, stack.sites, stack.outcome, state)
        count = counts.get(key)
        if count is None:
            count = counts[key] = Count()
        return count

    def pack_exited(self, tids: set[int], processes: ProcessTable) -> None:
        self._pack([o for o in self._running if o[0].tid in tids or not processes.has(o[0].pid)])

    def take(self) -> "PackedCounts":
        """Returns all counts, and starts again from none."""
        self._pack(list(self._running))
        packed, self._packed = self._packed, PackedCounts()
        return packed

    def _counts_of(self, owner: ThreadIdentity) -> dict[StackKey, Count]:
        """Most samples are of the same thread as the last, and an identity is slow to hash."""
        latest = self._latest_owner
        if not (owner[0] is latest[0] and owner[1] is latest[1] and owner[2] is latest[2]):
            self._latest_owner = owner
            self._latest_counts = self._running.setdefault(owner, {})
        return self._latest_counts

    def _pack(self, owners: list[ThreadIdentity]) -> None:
        self._latest_owner, self._latest_counts = _NO_THREAD, {}
        for owner in owners:
            self._packed.add(owner, self._running.pop(owner))


class PackedCounts:
    """A row of 40 bytes for each count. Stacks and labels are stored once, and numbered."""

    def __init__(self) -> None:
        self.stacks: dict[StackKey, int] = {}
        self.labels: dict[ThreadLabels, int] = {}
        self._rows = bytearray()

    def add(self, owner: ThreadIdentity, stacks: dict[StackKey, Count]) -> None:
        thread, executable, cgroup = owner
        labels = (thread.process_name, thread.name, executable, cgroup)
        labels_number = self.labels.setdefault(labels, len(self.labels))
        while stacks:
            key, count = stacks.popitem()
            number = self.stacks.setdefault(key, len(self.stacks))
            counted = (count.samples, count.weight, count.items)
            self._rows.extend(_ROW.pack(thread.pid, thread.tid, labels_number, number, *counted))

    def rows(self) -> Iterator[tuple[int, int, int, int, int, int, int]]:
        """pid, tid, the numbers of labels and stack, and a count. A thread's rows are adjacent."""
        return _ROW.iter_unpack(self._rows)


def parts_of(key: StackKey) -> StackParts:
    return (b"", key, _COMPLETE, "") if isinstance(key, bytes) else key
