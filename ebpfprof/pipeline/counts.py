"""Weight by thread and stack. Memory grows with the number of distinct stacks, not of samples."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import Thread
from ebpfprof.int_map import PairNumbers
from ebpfprof.native import append, i64, vec
from ebpfprof.profile.stack_tree import EMPTY, StackTree
from ebpfprof.unwind.outcome import Outcome

RuntimeLabels = tuple[tuple[str, str], ...]
# The names of process and thread, executable, cgroup, and what runtimes have added.
ThreadLabels = tuple[str, str, str, str, RuntimeLabels]
# All of a stack but its user frames: kernel addresses, how unwinding ended, and the mode's state.
StackDetails = tuple[bytes, Outcome, str]

_COMPLETE: Final = Outcome.COMPLETE
_USUAL_DETAILS: Final = 0
_NO_STACKS: Final = StackTree()
_SAMPLES: Final = 0
_WEIGHT: Final = 1
_ITEMS: Final = 2
_ROW_VALUES: Final = 3


@mypyc_attr(acyclic=True)
class StackOwner:
    """A thread, with the labels that its process had when it was sampled."""

    def __init__(
        self, thread: Thread, executable: str = "", cgroup: str = "", added: RuntimeLabels = ()
    ) -> None:
        self.thread = thread
        self.executable = executable
        self.cgroup = cgroup
        self.added = added
        self.number: i64 = -1  # in the `CountTable` with this serial number
        self.table_serial: i64 = -1


@mypyc_attr(acyclic=True)
class StackTrace:
    """An unwound sample. It is small, so a mode can keep it until its weight is known."""

    def __init__(
        self,
        owner: StackOwner,
        outcome: Outcome,
        kernel: bytes = b"",
        tree: StackTree = _NO_STACKS,
        node: i64 = EMPTY,
    ) -> None:
        self.owner = owner
        self.outcome = outcome
        self.kernel = kernel
        self.tree = tree
        self.node = node  # the user frames, as site numbers
        self.last_sp: i64 = 0
        # Also true for an incomplete stack that lacks only a runtime's frames.
        self.has_root: bool = outcome is _COMPLETE

    def key(self) -> tuple[object, ...]:
        """Equal for equal stacks of one thread."""
        owner = self.owner
        labels = (owner.thread, owner.executable, owner.cgroup, owner.added)
        return labels, self.outcome, self.kernel, self.tree, self.node

    def move_to(self, tree: StackTree) -> None:
        if self.tree is not tree:
            self.tree, self.node = tree, tree.node_of(self.tree.frames(self.node))


class Count:
    """Shows one row of a table of counts. A row is three integers, and no object."""

    def __init__(self) -> None:
        self._values = vec[i64]([0] * _ROW_VALUES)
        self._start: i64 = 0

    def select(self, row: i64) -> "Count":
        """The row after the last is added."""
        self._start = _ROW_VALUES * row
        if self._start == len(self._values):
            self._values = append(append(append(self._values, 0), 0), 0)
        return self

    @property
    def samples(self) -> i64:
        return self._values[self._start + _SAMPLES]

    @samples.setter
    def samples(self, value: i64) -> None:
        self._values[self._start + _SAMPLES] = value

    @property
    def weight(self) -> i64:
        return self._values[self._start + _WEIGHT]

    @weight.setter
    def weight(self, value: i64) -> None:
        self._values[self._start + _WEIGHT] = value

    @property
    def items(self) -> i64:
        """Such as calls, objects or lost samples."""
        return self._values[self._start + _ITEMS]

    @items.setter
    def items(self, value: i64) -> None:
        self._values[self._start + _ITEMS] = value


class CountTable:
    """A row for each thread and stack. A busy host has millions, so they are only numbers:

    row = (group, node)    group = (thread, details)    thread = ((labels, pid), tid)
    """

    def __init__(self, serial: i64 = 0) -> None:
        self.serial = serial
        self.tree = StackTree()
        self.labels: dict[ThreadLabels, int] = {}
        self.details: dict[StackDetails, int] = {(b"", _COMPLETE, ""): _USUAL_DETAILS}
        self.processes = PairNumbers()
        self.threads = PairNumbers()
        self.groups = PairNumbers()
        self.rows = PairNumbers()
        self.count = Count()

    def count_of(self, stack: StackTrace, state: str) -> Count:
        details: i64 = _USUAL_DETAILS
        if stack.outcome is not _COMPLETE or len(stack.kernel) or state:
            key = (stack.kernel, stack.outcome, state)
            details = self.details.setdefault(key, len(self.details))
        stack.move_to(self.tree)
        group = self.groups.number(self._thread_number(stack.owner), details)
        return self.count.select(self.rows.number(group, stack.node))

    def site_numbers(self) -> set[int]:
        return self.tree.frames_in([self.rows.second(row) for row in range(self.rows.count)])

    def _thread_number(self, owner: StackOwner) -> i64:
        if owner.table_serial != self.serial:
            thread = owner.thread
            key = (thread.process_name, thread.name, owner.executable, owner.cgroup, owner.added)
            labels = self.labels.setdefault(key, len(self.labels))
            process = self.processes.number(labels, thread.pid)
            owner.number = self.threads.number(process, thread.tid)
            owner.table_serial = self.serial
        return owner.number


class StackCounts:
    """The counts since the last flush."""

    def __init__(self) -> None:
        self.table = CountTable()

    def count_of(self, stack: StackTrace, state: str = "") -> Count:
        """The result is valid until the next call."""
        return self.table.count_of(stack, state)

    def take(self, open_stacks: list[StackTrace]) -> CountTable:
        """Returns all counts, and starts again from none. `open_stacks` move to the new tree."""
        taken, self.table = self.table, CountTable(self.table.serial + 1)
        for stack in open_stacks:
            stack.move_to(self.table.tree)
        return taken
