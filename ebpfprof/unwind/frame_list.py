"""The frames of a walk, as site numbers and stack pointers."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.int_map import with_room
from ebpfprof.native import BytesWriter, i32, i64, vec, write_i32_le
from ebpfprof.profile.stack_tree import EMPTY, StackTree
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site, SiteTable

MAX_FRAMES: Final = 16384

_COMPLETE: Final = Outcome.COMPLETE


class FrameList:
    """The frames of one stack. Index 0 is the leaf.

    The next walk of that stack updates the list in place. So frames are stored by depth, from the
    root, and what is known about the outer frames that have not changed stays valid.
    """

    def __init__(self, builder: "FrameListBuilder") -> None:
        self.count: i64 = 0
        self.outcome = _COMPLETE
        self.edited: FrameList | None = None  # a runtime's last version of this list
        self.notes: object = None  # what that runtime has kept, to edit only the inner part again
        self.depth_edited: i64 = 0  # no frame above this depth has changed since
        self._builder = builder
        self._numbers = vec[i64]()
        self._sps = vec[i64]()
        self._nodes = vec[i64]()
        self._tree: StackTree | None = None
        self._depth_in_tree: i64 = 0
        self._test: Callable[[Site], bool] | None = None  # the last one that `has` was given
        self._depth_tested: i64 = 0  # no frame above this depth passes it
        self._has_passed = False  # but the frame at that depth does

    def number(self, index: i64) -> i64:
        return self._numbers[self.count - 1 - index]

    def site(self, index: i64) -> Site:
        return self._builder.table.sites[self.number(index)]

    def sp(self, index: i64) -> i64:
        return self._sps[self.count - 1 - index]

    def numbers(self) -> bytes:
        """Four bytes for each frame."""
        packed = BytesWriter()
        for index in range(self.count):
            write_i32_le(packed, i32(self.number(index)))
        return packed.getvalue()

    def has(self, test: Callable[[Site], bool]) -> bool:
        """Whether any frame passes. Given the same object again, it tests only the new frames."""
        if test is not self._test:
            self._test, self._depth_tested, self._has_passed = test, 0, False
        while not self._has_passed and self._depth_tested < self.count:
            self._has_passed = test(self.site(self.count - 1 - self._depth_tested))
            self._depth_tested += 0 if self._has_passed else 1
        return self._has_passed

    def node_in(self, tree: StackTree) -> i64:
        """Adds the stack to a tree. Only the new frames are looked up."""
        if tree is not self._tree:
            self._tree, self._depth_in_tree = tree, 0
        numbers, nodes, known = self._numbers, self._nodes, self._depth_in_tree
        node = nodes[known - 1] if known else i64(EMPTY)
        for depth in range(known, self.count):
            node = nodes[depth] = tree.child(node, numbers[depth])
        self._depth_in_tree = self.count
        return node

    def new_builder(self, notes: object = None) -> "FrameListBuilder":
        """Returns an empty builder for an edited version. This list stays valid."""
        self.notes, self.depth_edited = notes, self.count
        if self.edited is None:
            self.edited = FrameList(self._builder)
        self._builder.start(self.edited)
        return self._builder

    def copy_to(self, builder: "FrameListBuilder", start: i64, end: i64) -> None:
        numbers, sps, to_numbers, to_sps = self._numbers, self._sps, builder.numbers, builder.sps
        first_depth, at = self.count - 1 - start, builder.count
        for offset in range(end - start):
            to_numbers[at + offset] = numbers[first_depth - offset]
            to_sps[at + offset] = sps[first_depth - offset]
        builder.count += end - start

    def replace_inner(self, kept: i64, numbers: vec[i64], sps: vec[i64], count: i64) -> None:
        """Keeps that many outer frames, and puts `count` others, leaf first, inside them."""
        same, old_count = kept, self.count
        total = self.count = kept + count
        if total > len(self._numbers):
            self._numbers = with_room(self._numbers, total)
            self._sps = with_room(self._sps, total)
            self._nodes = with_room(self._nodes, total)
        own_numbers, own_sps = self._numbers, self._sps
        for depth in range(kept, total):
            number = numbers[total - 1 - depth]
            if depth == same and depth < old_count and own_numbers[depth] == number:
                same += 1
            own_numbers[depth] = number
            own_sps[depth] = sps[total - 1 - depth]
        self.depth_edited = min(self.depth_edited, kept)
        self._depth_in_tree = min(self._depth_in_tree, same)
        if same <= self._depth_tested:
            self._depth_tested, self._has_passed = same, False

    def add_steps(self, index: i64, count: i64) -> None:
        """For a runtime's kept frames. Only the sum for a method is shown, so one site has all."""
        self._builder.table.steps[self.number(index)] += count

    def count_steps(self) -> None:
        """Every frame but the last has led to a caller. One that a runtime has named counts too."""
        numbers, steps = self._numbers, self._builder.table.steps
        for depth in range(1, self.count):
            steps[numbers[depth]] += 1
        if self.count and self.site(self.count - 1).location is not None:
            steps[numbers[0]] += 1


class FrameListBuilder:
    """Collects frames, leaf first, for a `FrameList`. Its buffers are reused."""

    def __init__(self, table: SiteTable) -> None:
        self.table = table
        self.count: i64 = 0
        self.numbers = vec[i64]()
        self.sps = vec[i64]()
        self._target: FrameList | None = None

    def start(self, target: FrameList) -> None:
        self.count, self._target = 0, target

    def add(self, number: i64, sp: i64) -> None:
        count = self.count
        self._reserve(count + 1)
        self.numbers[count] = number
        self.sps[count] = sp
        self.count = count + 1

    def add_runtime_site(self, site: Site, sp: i64) -> None:
        """Adds a site that a runtime has made."""
        table = self.table
        table.intern(site)
        table.steps[i64(site.number)] += 1
        self.add(i64(site.number), sp)

    def copy_from(self, frame_list: FrameList, start: i64, end: i64) -> None:
        if start < end:
            self._reserve(self.count + end - start)
            frame_list.copy_to(self, start, end)

    def frame_list(self, outcome: Outcome, kept: i64 = 0) -> FrameList:
        """Ends the list. The `kept` outer frames of its last version follow those collected."""
        target, self._target = self._target, None
        assert target is not None
        target.replace_inner(kept, self.numbers, self.sps, self.count)
        target.outcome = outcome
        return target

    def _reserve(self, count: i64) -> None:
        if count > len(self.numbers):
            self.numbers = with_room(self.numbers, count)
            self.sps = with_room(self.sps, count)
