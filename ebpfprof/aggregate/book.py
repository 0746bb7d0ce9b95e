"""Where weight is credited to stacks, and the protocol of those who decide how much."""

from typing import Final, NamedTuple, Protocol

from mypy_extensions import mypyc_attr

from ebpfprof.aggregate.ledger import Count, Identity, Ledger, StackKey, key_of
from ebpfprof.events import Account, Note, ProcessEvent, Sample, Thread
from ebpfprof.native import i64
from ebpfprof.process.table import ProcessTable
from ebpfprof.profile import model
from ebpfprof.unwind.outcome import Outcome

_COMPLETE: Final = Outcome.COMPLETE
_NOBODY: Final[Identity] = (Thread(-1, -1, "", ""), "", "")


@mypyc_attr(acyclic=True)
class Stack:
    """A sample, unwound. It is small, and can be kept until its weight is known."""

    def __init__(
        self, owner: Identity, kernel: bytes, sites: bytes, outcome: Outcome, root_sp: i64
    ) -> None:
        self.owner = owner
        self.kernel = kernel
        self.sites = sites  # four bytes for each user frame, leaf first
        self.outcome = outcome
        self.root_sp = root_sp  # of the last frame found
        # Which a walk may have reached though the stack lacks a runtime's frames.
        self.has_root: bool = outcome is _COMPLETE


class Book:
    """Its memory follows the number of distinct stacks, not that of samples."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._running: dict[Identity, dict[StackKey, Count]] = {}
        self._latest_owner = _NOBODY
        self._latest_counts: dict[StackKey, Count] = {}

    def count_of(self, stack: Stack, state: str = "") -> Count:
        """To be added to at once: it may be packed away after the next event."""
        counts = self._counts_of(stack.owner)
        key = key_of(stack.kernel, stack.sites, stack.outcome, state)
        count = counts.get(key)
        if count is None:
            count = counts[key] = Count()
        return count

    def pack_the_ended(self, exited_threads: set[int], processes: ProcessTable) -> None:
        self._pack(
            [w for w in self._running if w[0].tid in exited_threads or not processes.has(w[0].pid)]
        )

    def take_ledger(self) -> Ledger:
        """All that has been credited. The book is empty afterwards."""
        self._pack(list(self._running))
        ledger, self.ledger = self.ledger, Ledger()
        return ledger

    def _counts_of(self, owner: Identity) -> dict[StackKey, Count]:
        """Most samples are of the same thread as the last, and an identity is slow to hash."""
        latest = self._latest_owner
        if not (owner[0] is latest[0] and owner[1] is latest[1] and owner[2] is latest[2]):
            self._latest_owner = owner
            self._latest_counts = self._running.setdefault(owner, {})
        return self._latest_counts

    def _pack(self, owners: list[Identity]) -> None:
        self._latest_owner, self._latest_counts = _NOBODY, {}
        for owner in owners:
            self.ledger.enter(owner, self._running.pop(owner))


class Units(NamedTuple):
    sample_types: tuple[model.ValueType, ...]
    default_type: int
    period_type: model.ValueType
    period: int


class Mode(Protocol):
    """What a sample weighs. It sees every event, and credits stacks in its book."""

    book: Book
    units: Units

    def take(self, sample: Sample, stack: Stack) -> None: ...

    def note(self, note: Note) -> None: ...

    def follow(self, event: ProcessEvent) -> None: ...

    def finish(self, start: int, end: int) -> Account:
        """Credits what is still open. The recording's bounds are on the events' clock."""

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        """What the profile has for one count of the book."""


class WindowedMode(Mode, Protocol):
    """One whose book can be emptied while it goes on."""

    def cut(self, at: int) -> None:
        """Credits what is open, up to a moment that has just passed."""

    def open_stacks(self) -> list[Stack]:
        """Those that it may yet credit. Their sites have to keep their numbers."""
