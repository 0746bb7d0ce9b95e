"""The loops of a compiled method that poll for a safepoint on their back edge.

That poll's record names the method that the loop is written in, wherever its blocks are.
"""

# Compiled with mypyc.

from bisect import bisect_right
from collections.abc import Callable
from typing import Final

from ebpfprof.native import i64
from ebpfprof.runtimes.hotspot.machine_code import instruction_end
from ebpfprof.runtimes.hotspot.memory import signed

_MAX_LOOP_BLOCKS: Final = 100_000  # over all loops of one method

Scopes = frozenset[int]
NO_SCOPES: Final[Scopes] = frozenset()


def is_poll(code: bytes, at: int) -> bool:
    """test %eax, (REG)"""
    if not 0 <= at < len(code) - 2:
        return False
    if code[at] == 0x41:
        at += 1
    return code[at] == 0x85 and code[at + 1] & 0xB8 == 0


class FlowGraph:
    """Basic blocks, by their offsets. Jump tables and exceptions are not followed."""

    def __init__(self, code: bytes, entry: int, is_trap: Callable[[int], bool]) -> None:
        branches = _branches(code, is_trap)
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
        self, code: bytes, entry: int, records: dict[int, int], is_trap: Callable[[int], bool]
    ) -> None:
        flow = FlowGraph(code, entry, is_trap)
        polls = {flow.block_at(at) for at in records if is_poll(code, at)}
        scopes: dict[int, list[int]] = {}
        for at, scope in records.items():
            # A call's record is at its return address, which may start another block.
            scopes.setdefault(flow.block_at(at if is_poll(code, at) else at - 1), []).append(scope)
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


def _branches(code: bytes, is_trap: Callable[[int], bool]) -> dict[int, list[int]]:
    """Where control goes from each instruction that ends a block, by the offset past it."""
    branches: dict[int, list[int]] = {}
    has_trap_request = False
    at: i64 = 0
    while end := instruction_end(code, at):
        opcode, past = code[at], int(end)
        targets: list[int] | None = None
        if opcode & 0xF0 == 0x70:
            targets = [past, past + signed(code, past - 1, 1)]
        elif opcode == 0x0F and code[at + 1] & 0xF0 == 0x80:
            targets = [past, past + signed(code, past - 4, 4)]
        elif opcode in (0xE9, 0xEB):
            targets = [past + signed(code, at + 1, end - at - 1)]
        elif opcode in (0xC3, 0xCC, 0xF4) or _is_indirect_jump(code, at):  # ret, int3, hlt
            targets = []
        elif opcode == 0xBE:  # mov $N, %esi
            has_trap_request = True
        elif opcode == 0xE8 and has_trap_request:
            # An uncommon trap never returns, and unrelated code follows it.
            has_trap_request = False
            if is_trap(past + signed(code, past - 4, 4)):
                targets = []
        if targets is not None:
            branches[past] = [target for target in targets if 0 <= target < len(code)]
            has_trap_request = False
        at = end
    branches.setdefault(int(at), [])
    return branches


def _is_indirect_jump(code: bytes, at: i64) -> bool:
    if code[at] & 0xF0 == 0x40:
        at += 1
    return code[at] == 0xFF and code[at + 1] & 0x38 == 0x20
