"""Stores stacks as a tree, in which all stacks with the same callers share them."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.int_map import PairNumbers
from ebpfprof.native import BytesWriter, append, i32, i64, vec, write_i32_le

EMPTY: Final = 0  # the node of the stack without frames


class StackTree:
    """A node is a stack: a frame's number, and a parent with the callers. Parents are lower nodes.

    The new frames of a stack are appended in one run, so most nodes directly follow their parents
    and take four bytes. Only the first node of a run is hashed, and it follows a negative entry
    that gives its parent. With the stacks main > a > b and main > c > d:

        node    0   1     2  3  4   5  6
        entry       main  a  b  ~1  c  d
    """

    def __init__(self) -> None:
        self._entries = vec[i32]([0])
        self._branches = PairNumbers()  # of a parent and a frame
        self._branch_nodes = vec[i32]()

    def child(self, parent: i64, frame: i64) -> i64:
        """The stack in which `parent` calls `frame`."""
        end = i64(len(self._entries))
        if parent + 1 == end:
            self._entries = append(self._entries, i32(frame))
            return end
        if i64(self._entries[parent + 1]) == frame:
            return parent + 1
        branch = self._branches.number(parent, frame)
        if branch == len(self._branch_nodes):
            self._entries = append(append(self._entries, i32(~parent)), i32(frame))
            self._branch_nodes = append(self._branch_nodes, i32(end + 1))
        return i64(self._branch_nodes[branch])

    def node_of(self, frames: list[int]) -> i64:
        """`frames` start with the leaf."""
        node: i64 = EMPTY
        for frame in reversed(frames):
            node = self.child(node, frame)
        return node

    def leaf(self, node: i64) -> i64:
        return i64(self._entries[node])

    def parent(self, node: i64) -> i64:
        before = i64(self._entries[node - 1])
        return ~before if before < 0 else node - 1

    def frames(self, node: i64) -> list[int]:
        """Leaf first."""
        return memoryview(self.packed(node)).cast("i").tolist()

    def packed(self, node: i64) -> bytes:
        """Four bytes for each frame, leaf first."""
        packed = BytesWriter()
        while node != EMPTY:
            write_i32_le(packed, self._entries[node])
            node = self.parent(node)
        return packed.getvalue()

    def distance(self, node: i64, ancestor: i64) -> i64:
        """The number of frames that `node` adds to `ancestor`, or -1 if that is none of its."""
        count: i64 = 0
        while node > ancestor:
            node = self.parent(node)
            count += 1
        return count if node == ancestor else i64(-1)

    def frames_in(self, nodes: list[int]) -> set[int]:
        """All frames of these stacks. Each node is visited once."""
        frames: set[int] = set()
        is_visited = bytearray(len(self._entries))
        for first in nodes:
            node: i64 = first
            while node != EMPTY and not is_visited[node]:
                is_visited[node] = 1
                frames.add(self.leaf(node))
                node = self.parent(node)
        return frames
