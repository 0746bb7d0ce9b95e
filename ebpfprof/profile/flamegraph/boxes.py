"""Lays a flame graph out, never visiting what is too narrow to see."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from ebpfprof.profile.flamegraph.frames import (
    NUMBER_BYTES,
    Identity,
    Kind,
    Numbering,
    Speller,
    packed,
)
from ebpfprof.profile.model import Labels, Profile

ROOT = Identity("all", Kind.GROUP, "")


class Box(NamedTuple):
    identity: Identity
    is_inlined: bool
    depth: int
    start: int
    before: int  # the base's weight, in a difference
    after: int

    @property
    def weight(self) -> int:
        return self.before + self.after


class Layout:
    """With the stacks sorted, a box is a range of them, and its weight a difference of sums."""

    def __init__(self, profile: Profile) -> None:
        numbers: Numbering[tuple[Identity, bool]] = Numbering()
        values = [sample.values[profile.default_type] for sample in profile.samples]
        self.is_difference = min(values, default=0) < 0
        # A difference has other uses for colour, and must pair a call with its inlined self.
        speller = Speller(
            lambda frame: packed(
                numbers[frame.identity(), frame.is_inlined and not self.is_difference]
            )
        )
        bases = {
            labels: packed(numbers[program, False])
            for labels, program in _programs(profile).items()
        }
        stacks = [
            bases.get(sample.labels, b"") + speller.stack(sample) for sample in profile.samples
        ]
        rows = sorted(zip(stacks, values, strict=True))
        self._frames = list(numbers)
        self._stacks = [stack for stack, _ in rows]
        self._before = [0, *accumulate(max(-value, 0) for _, value in rows)]
        self._after = [0, *accumulate(max(value, 0) for _, value in rows)]
        self.root = Box(ROOT, False, 0, 0, self._before[-1], self._after[-1])

    def boxes(self, least_share: float) -> Iterator[Box]:
        """Callers come before their callees, of which the heaviest is leftmost."""
        least = self.root.weight * least_share
        pending = [(self.root, 0, len(self._stacks))] if self.root.weight else []
        while pending:
            box, first, end = pending.pop()
            yield box
            start = box.start
            callees = self._callees(box.depth, first, end, least)
            for callee, low, high in sorted(callees, key=lambda c: (-c[0].weight, c[0].identity)):
                pending.append((callee._replace(start=start), low, high))
                start += callee.weight

    def _callees(
        self, depth: int, first: int, end: int, least: float
    ) -> Iterator[tuple[Box, int, int]]:
        callee_of = itemgetter(slice(depth * NUMBER_BYTES, (depth + 1) * NUMBER_BYTES))
        while first < end:
            callee = callee_of(self._stacks[first])
            past = bisect_right(self._stacks, callee, first, end, key=callee_of)
            before = self._before[past] - self._before[first]
            after = self._after[past] - self._after[first]
            if callee and before + after >= least:
                identity, is_inlined = self._frames[int.from_bytes(callee, "little")]
                yield Box(identity, is_inlined, depth + 1, 0, before, after), first, past
            first = past


def _programs(profile: Profile) -> dict[Labels, Identity]:
    """Where several programs ran, each one's stacks start from a frame with its name."""
    programs = {
        labels: Identity(str(dict(labels).get("comm", "[no process]")), Kind.GROUP, "")
        for labels in {sample.labels for sample in profile.samples}
    }
    return programs if len(set(programs.values())) > 1 else {}
