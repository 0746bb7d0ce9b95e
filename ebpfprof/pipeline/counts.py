"""Where weight is credited to stacks, and the protocol of those who decide how much."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import Thread
from ebpfprof.native import i64
from ebpfprof.pipeline.packed_counts import Count, Identity, PackedCounts, StackKey, key_of
from ebpfprof.process.table import ProcessTable
from ebpfprof.unwind.outcome import Outcome

_COMPLETE: Final = Outcome.COMPLETE
_NOBODY: Final[Identity] = (Thread(-1, -1, "", ""), "", "")


@mypyc_attr(acyclic=True)
class StackTrace:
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


class StackCounts:
    """Its memory follows the number of distinct stacks, not that of samples."""

    def __init__(self) -> None:
        self.packed_counts = PackedCounts()
        self._running: dict[Identity, dict[StackKey, Count]] = {}
        self._latest_owner = _NOBODY
        self._latest_counts: dict[StackKey, Count] = {}

    def count_of(self, stack: StackTrace, state: str = "") -> Count:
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

    def take_packed_counts(self) -> PackedCounts:
        """All that has been credited. The book is empty afterwards."""
        self._pack(list(self._running))
        packed_counts, self.packed_counts = self.packed_counts, PackedCounts()
        return packed_counts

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
            self.packed_counts.enter(owner, self._running.pop(owner))
