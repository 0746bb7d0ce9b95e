"""Reuses the outer frames of a stack's last walk, exactly.

The callers of a frame follow from its PC, its SP, perhaps the frame pointer, and the words that
their rules read. A walk that comes to a frame of the last walk compares only those, and then ends:

    last walk    root ── a ── b ── c ── leaf
    this walk    root ── a ── b ── d ── e ── leaf
                 └─ compared ─┘    └─ unwound ─┘

A frame is *repeatable* if nothing else has decided its site and its caller. It can be reused if it
and all its callers are repeatable.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import MAX_TIME_NS, Sample
from ebpfprof.int_map import IntMap, with_room
from ebpfprof.native import i64, vec
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.frame_list import MAX_FRAMES, FrameList, FrameListBuilder
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

ROOT: Final = ending_rule(Outcome.COMPLETE)

_MAX_KEPT_FRAMES: Final = 100_000  # of all stacks, at about 100 bytes each
_LEAST_FRAMES: Final = 32  # what a stack costs, however few it has
# A reused frame does not mark its image as used, so all stacks are walked again at this interval.
_KEEP_NS: Final = 10_000_000_000
_NO_STACK: Final = StackMemory(0)

# What is kept of each reusable frame.
_SP: Final = 0
_PC: Final = 1
_NEEDED_FRAME_POINTER: Final = 2  # or 0, if the frame's callers do not depend on it
_WORDS_END: Final = 3  # of the words that it and its callers have read
_FIELDS: Final = 4


class NewFrames:
    """The frames that the current walk has unwound, leaf first, and how."""

    def __init__(self, builder: FrameListBuilder) -> None:
        self.builder = builder
        self.pcs = vec[i64]()  # 0 for a frame that is not repeatable
        self.frame_pointers = vec[i64]()
        self.rules: list[Rule] = []
        self.valid_until: i64 = 0  # the time until which a runtime's frames are repeatable

    def start(self, target: FrameList) -> None:
        self.builder.start(target)
        self.valid_until = MAX_TIME_NS

    def add(self, site: Site, sp: i64) -> None:
        index = self.builder.count
        if index == len(self.rules):
            self.pcs = with_room(self.pcs, index + 1)
            self.frame_pointers = with_room(self.frame_pointers, index + 1)
            self.rules.append(ROOT)
        self.builder.add(i64(site.number), sp)
        self.pcs[index] = 0

    def set_repeatable(self, pc: i64, frame_pointer: i64, rule: Rule) -> None:
        """For the last frame. `rule` has its slots, or is ROOT."""
        index = self.builder.count - 1
        self.pcs[index] = pc
        self.frame_pointers[index] = frame_pointer
        self.rules[index] = rule

    def set_unrepeatable(self) -> None:
        self.pcs[self.builder.count - 1] = 0

    def sp(self) -> i64:
        """Of the last frame."""
        return self.builder.sps[self.builder.count - 1]


class LastWalk:
    """One stack's frames, with the words that the reusable ones have read. All go by depth."""

    def __init__(self, builder: FrameListBuilder) -> None:
        self.frames = FrameList(builder)
        self.size: i64 = 0  # in frames, as counted against the limit
        self._reusable: i64 = 0
        self._fields = vec[i64]()
        self._words = vec[i64]()  # pairs of an address and a value
        # What all the frames depend on.
        self._space: AddressSpace | None = None
        self._space_changes: i64 = 0
        self._runtimes: list[Runtime] | None = None
        self._machine: i64 = 0
        self._initial_sp: i64 = 0
        self._valid_until: i64 = 0
        # For the current walk.
        self._stack = _NO_STACK
        self._candidates: i64 = 0  # the frames that it may still come to
        self._kept: i64 = 0  # and those that it has reused

    def start(
        self, sample: Sample, space: AddressSpace, runtimes: list[Runtime], stack: StackMemory
    ) -> None:
        if not (
            space is self._space
            and space.changes == self._space_changes
            and runtimes is self._runtimes
            and sample.machine == self._machine
            and sample.initial_sp == self._initial_sp
            and sample.time <= self._valid_until
        ):
            self._space, self._space_changes, self._runtimes = space, space.changes, runtimes
            self._machine, self._initial_sp = sample.machine, sample.initial_sp
            self._reusable = 0
        self._stack = stack
        self._candidates, self._kept = self._reusable, 0

    def join(self, new: NewFrames) -> bool:
        """Replaces the last new frame by the same one of the last walk, with all its callers."""
        fields, count, index = self._fields, self._candidates, new.builder.count - 1
        sp = new.builder.sps[index]
        if not count or sp > self._stack.top:  # on another stack
            return False
        while count and fields[_FIELDS * (count - 1) + _SP] < sp:
            count -= 1
        self._candidates = count
        at = _FIELDS * (count - 1)
        if count == 0 or fields[at + _SP] != sp or fields[at + _PC] != new.pcs[index]:
            return False
        needed = fields[at + _NEEDED_FRAME_POINTER]
        if (needed and needed != new.frame_pointers[index]) or index + count >= MAX_FRAMES:
            return False
        if self.frames.number(self.frames.count - count) != new.builder.numbers[index]:
            return False
        unchanged = self._stack.first_difference(self._words, fields[at + _WORDS_END])
        while self._candidates and fields[at + _WORDS_END] > unchanged:
            self._candidates -= 1
            at -= _FIELDS
        if self._candidates < count:
            return False
        self._kept, new.builder.count = count, index
        return True

    def finish(self, new: NewFrames, outcome: Outcome, sp_register: i64) -> FrameList:
        """Replaces the frames that were not reused."""
        self._reusable = self._kept
        if self._kept == 0 or new.valid_until < self._valid_until:
            self._valid_until = new.valid_until
        index = new.builder.count - 1
        while index >= 0 and self._add(new, index, sp_register):
            index -= 1
        return new.builder.frame_list(outcome, self._kept)

    def _add(self, new: NewFrames, index: i64, sp_register: i64) -> bool:
        """Makes the next inner frame reusable, if it is repeatable."""
        rule, sp, depth = new.rules[index], new.builder.sps[index], self._reusable
        if not new.pcs[index] or (rule is ROOT) != (depth == 0):
            return False
        at = _FIELDS * depth
        if at == len(self._fields):
            self._fields = with_room(self._fields, at + _FIELDS)
        fields = self._fields
        end: i64 = 0
        is_needed = False
        if depth:
            is_based_on_sp = rule.base == sp_register
            is_needed = fields[at - _FIELDS + _NEEDED_FRAME_POINTER] != 0
            cfa = (sp if is_based_on_sp else new.frame_pointers[index]) + rule.size
            end = self._add_word(fields[at - _FIELDS + _WORDS_END], cfa + rule.return_slot)
            if is_needed and rule.frame_pointer_slot:
                end, is_needed = self._add_word(end, cfa + rule.frame_pointer_slot), False
            for slot in rule.other_slots:
                end = self._add_word(end, cfa + slot)
            is_needed = is_needed or not is_based_on_sp
        if end < 0 or (is_needed and not new.frame_pointers[index]):
            return False
        fields[at + _SP] = sp
        fields[at + _PC] = new.pcs[index]
        fields[at + _NEEDED_FRAME_POINTER] = new.frame_pointers[index] if is_needed else i64(0)
        fields[at + _WORDS_END] = end
        self._reusable = depth + 1
        return True

    def _add_word(self, at: i64, address: i64) -> i64:
        """Returns the next position, or -1 if this word or an earlier one is not in the copy."""
        if at < 0 or not self._stack.has_word(address):
            return -1
        if at == len(self._words):
            self._words = with_room(self._words, at + 2)
        self._words[at] = address
        self._words[at + 1] = self._stack.word(address)
        return at + 2


class LastWalks:
    """The last walk of each stack. A stack is known by its top, which suits goroutines too."""

    def __init__(self, builder: FrameListBuilder) -> None:
        self._builder = builder
        self._by_stack: IntMap[LastWalk] = IntMap()
        self._size: i64 = 0
        self._clear_due: i64 = 0

    def of(self, sample: Sample) -> LastWalk:
        """Stacks may share one by chance. That only costs time, since it checks what it reuses."""
        if sample.time >= self._clear_due or self._size > _MAX_KEPT_FRAMES:
            self._clear_due = min(sample.time, MAX_TIME_NS) + _KEEP_NS
            self.clear()
        is_top_known = sample.top_was_learned or not sample.cut_at
        key = (i64(sample.thread.pid) << 24) + (
            sample.stack_top() if is_top_known else i64(sample.thread.tid)
        )
        last = self._by_stack.get(key)
        if last is None:
            last = LastWalk(self._builder)
            self._by_stack.put(key, last)
        size = max(last.frames.count, _LEAST_FRAMES)
        if size > last.size:
            self._size += size - last.size
            last.size = size
        return last

    def clear(self) -> None:
        if self._size:
            self._by_stack, self._size = IntMap(), 0
