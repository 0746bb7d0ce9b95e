"""One thread's time, on its way to stacks."""

from collections.abc import Sequence
from typing import Final

from ebpfprof.modes.waits.records import RUNNABLE, RUNNING, STATE_NAMES
from ebpfprof.pipeline.counts import StackCounts, StackTrace
from ebpfprof.pipeline.packed_counts import Identity, StackParts
from ebpfprof.unwind.outcome import Outcome

# Samples that fall further short of the truth have missed something. They are not to stand for it.
_MAX_STRETCH: Final = 2
_MAX_WEIGHT: Final = 1 << 62  # a damaged capture may add up to anything


class _Share:
    def __init__(self, stack: StackTrace) -> None:
        self.stack = stack
        self.samples = 0
        self.estimate = 0


class ThreadTimes:
    """Samples give the proportions, and BPF's sums give the totals."""

    def __init__(self, stack_counts: StackCounts, owner: Identity) -> None:
        self.owner = owner  # as last seen
        self.waiting_in: StackTrace | None = None
        self.sampled_at = 0
        self._stack_counts = stack_counts
        self._credited = [0] * len(STATE_NAMES)
        self._brief_settled: Sequence[int] = [0] * len(STATE_NAMES)
        self._shares: list[dict[tuple[Identity, StackParts], _Share]] = [{} for _ in STATE_NAMES]

    def credit(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Time that is known to have been spent in this stack."""
        if time or samples:
            count = self._stack_counts.count_of(stack, STATE_NAMES[state])
            count.samples += samples
            count.weight = min(int(count.weight) + time, _MAX_WEIGHT)
            self._credited[state] += time

    def credit_wait(self, stack: StackTrace, state: int, blocked: int, runnable: int) -> None:
        """It is one sample, though it may serve two states."""
        self.credit(stack, state, blocked, int(blocked > 0))
        self.credit(stack, RUNNABLE, runnable, int(blocked == 0))

    def estimate(self, stack: StackTrace, state: int, time: int, samples: int) -> None:
        """Time for which a sample stands."""
        if time:
            key = (stack.owner, (stack.kernel, stack.sites, stack.outcome, ""))
            share = self._shares[state].get(key)
            if share is None:
                share = self._shares[state][key] = _Share(stack)
            share.samples += samples
            share.estimate += time

    def settle(self, spent: Sequence[int], brief: Sequence[int]) -> list[int]:
        """Makes each state add up to `spent`. Returns the time in each that has no stack."""
        nowhere = StackTrace(self.owner, b"", b"", Outcome.NOT_CAPTURED, 0)
        rests = []
        for state, total in enumerate(spent):
            open_time = max(total - self._credited[state], 0)
            brief_time = min(max(brief[state] - self._brief_settled[state], 0), open_time)
            self._share_out(state, open_time if state == RUNNING else brief_time)
            rests.append(max(total - self._credited[state], 0))
            self.credit(nowhere, state, rests[-1], 0)
        self._brief_settled = brief
        return rests

    def settle_by_estimates(self) -> list[int]:
        """The totals never came. Returns what stands in for them."""
        for state in range(len(STATE_NAMES)):
            self._share_out(state, self._estimated(state))
        return self._credited

    def open_stacks(self) -> list[StackTrace]:
        shared = [share.stack for shares in self._shares for share in shares.values()]
        return [*shared, self.waiting_in] if self.waiting_in else shared

    def _estimated(self, state: int) -> int:
        return sum(share.estimate for share in self._shares[state].values())

    def _share_out(self, state: int, time: int) -> None:
        estimated = self._estimated(state)
        time = min(time, _MAX_STRETCH * estimated)
        for share in self._shares[state].values():
            part = time * share.estimate // estimated
            self.credit(share.stack, state, part, share.samples)
            time, estimated = time - part, estimated - share.estimate
        self._shares[state].clear()
