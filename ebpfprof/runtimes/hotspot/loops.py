"""The loops of a compiled method that poll for a safepoint on their back edge.

That poll's record names the method that the loop is written in, wherever its blocks are.
"""

# Compiled with mypyc.

from bisect import bisect_right
from collections.abc import Callable
from typing import Final

from ebpfprof.runtimes.hotspot.cpu import JvmCpu

_MAX_LOOP_BLOCKS: Final = 100_000  # over all loops of one method

Scopes = frozenset[int]
NO_SCOPES: Final[Scopes] = frozenset()


class FlowGraph:
    """Basic blocks, by their offsets. Jump tables and exceptions are not followed."""

    def __init__(self, branches: dict[int, list[int]], entry: int) -> None:
        targets = {target for each in branches.values() for target in each}
        self.starts = sorted({0, entry, *branches, *targets})
        self._successors = {
            start: branches.get(end, [end])
            for start, end in zip(self.starts, self.starts[1:], strict=False)
        }
        self.predecessors: dict[int, list[int]] = {entry: []}
        self._entry = entry
        self._back_edges: list[tuple[int, int]] = []
        self._search()

    def block_at(self, offset: int) -> int:
        return self.starts[bisect_right(self.starts, offset) - 1]

    def loops(self) -> list[tuple[int, set[int]]]:
        """For each back edge, the block that it leaves and its loop's blocks. Innermost first."""
        loops, size = [], 0
        for latch, header in self._back_edges:
            blocks, pending = {header}, [latch]
            while pending:
                block = pending.pop()
                if block not in blocks:
                    blocks.add(block)
                    pending.extend(self.predecessors[block])
            size += len(blocks)
            if size > _MAX_LOOP_BLOCKS:
                return []
            # A cycle with a second entry is not a natural loop. The search then reaches the entry.
            if header == self._entry or self._entry not in blocks:
                loops.append((latch, blocks))
        return sorted(loops, key=lambda loop: len(loop[1]))

    def _search(self) -> None:
        """Depth first, for predecessors and back edges."""
        path, on_path = [(self._entry, 0)], {self._entry}
        while path:
            block, done = path.pop()
            successors = self._successors.get(block, [])
            if done == len(successors):
                on_path.remove(block)
                continue
            path.append((block, done + 1))
            successor = successors[done]
            if successor in on_path:
                self._back_edges.append((block, successor))
            elif successor not in self.predecessors:
                self.predecessors[successor] = []
                on_path.add(successor)
                path.append((successor, 0))
            self.predecessors[successor].append(block)


class PolledLoops:
    """`records` are scopes by offset in `code`. `is_trap` is asked about the targets of calls."""

    def __init__(
        self,
        cpu: JvmCpu,
        code: bytes,
        entry: int,
        records: dict[int, int],
        is_trap: Callable[[int], bool],
    ) -> None:
        flow = FlowGraph(cpu.branches(code, is_trap), entry)
        polls = {flow.block_at(at) for at in records if cpu.is_poll(code, at)}
        scopes: dict[int, list[int]] = {}
        for at, scope in records.items():
            # A call's record is at its return address, which may start another block.
            scopes.setdefault(flow.block_at(at if cpu.is_poll(code, at) else at - 1), []).append(
                scope
            )
        self._starts = flow.starts
        self._scopes: dict[int, Scopes] = {}
        inner: set[int] = set()
        for latch, blocks in flow.loops():
            if _ends_in_poll(flow, latch, blocks - inner, polls):
                within = frozenset([s for block in blocks for s in scopes.get(block, [])])
                for block in blocks:
                    self._scopes.setdefault(block, within)
            inner |= blocks

    def scopes_around(self, offset: int) -> Scopes:
        """The scopes of all records in the innermost polled loop. Empty if there is none."""
        return self._scopes.get(self._starts[bisect_right(self._starts, offset) - 1], NO_SCOPES)


def _ends_in_poll(flow: FlowGraph, block: int, own: set[int], polls: set[int]) -> bool:
    """A poll elsewhere in a loop may be that of an inner loop, or of its peeled iteration."""
    for _ in range(len(own)):
        if block not in own:
            break
        if block in polls:
            return True
        if len(flow.predecessors[block]) != 1:
            break
        block = flow.predecessors[block][0]
    return False
