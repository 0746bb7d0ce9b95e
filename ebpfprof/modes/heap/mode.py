"""Allocated and still-held memory. Each block is credited once, when its fate is known."""

# Compiled with mypyc.

from bisect import bisect_right
from collections import deque
from typing import Final

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Diagnostics, Exited, ProbeEvent, ProcessEvent, Sample
from ebpfprof.modes.stacks import LatestStacks
from ebpfprof.pipeline.counts import Count, StackCounts, StackTrace
from ebpfprof.pipeline.mode import Mode, Units
from ebpfprof.process.table import ProcessLifetimes
from ebpfprof.profile import model
from ebpfprof.profile.set_apart import (
    EARLIER_SIZE_UNKNOWN,
    FREE_MAY_BE_MISSED,
    NOT_FOLLOWED,
    SET_APART,
)
from ebpfprof.uprobes import specs

_HELD: Final = "held"
_FREED: Final = ""
_OBJECT: Final = 1 << 16  # a sample stands for a fraction of one, too
_PAGE_BYTES: Final = 4096
_MAX_BYTES: Final = 1 << 44  # no allocation of more succeeds
_MAX_SUM: Final = 1 << 62  # which a loop around a vast mmap can reach
_MAX_UNSETTLED: Final = 1 << 16  # blocks of processes that have ended

SAMPLE_TYPES: Final = (
    model.ValueType("alloc_objects", "count"),
    model.ValueType("alloc_space", "bytes"),
    model.ValueType("inuse_objects", "count"),
    model.ValueType("inuse_space", "bytes"),
)


class _Block:
    def __init__(self, stack: StackTrace, size: int, weight: int, note: ProbeEvent) -> None:
        self.stack = stack
        self.time = int(note.time)
        self.size = size
        self.objects = weight * _OBJECT // max(size, 1)
        self.bytes = weight if size else 0
        self.is_mapping = note.detail & specs.ALLOC_IS_MAPPING != 0
        self.resizes_older = note.detail & specs.ALLOC_RESIZES_OLDER != 0
        self.earlier = 0  # so much of its start may be from before the recording
        self.start = 0  # of a mapping
        self.left = size  # a mapping can be given back in parts
        self.earlier_unmapped = 0

    def share(self, size: int) -> int:
        """The bytes that so much of it stands for."""
        return self.bytes * size // max(self.size, 1)


class _Heap:
    """The sampled blocks of one process."""

    def __init__(self) -> None:
        self.blocks: dict[int, _Block] = {}
        self.starts: list[int] = []  # of the pieces of mappings, in order
        self.pieces: list[tuple[int, _Block]] = []  # their ends
        # By thread: what its running call has asked for, and has offered in exchange.
        self.asked: dict[int, _Block] = {}
        self.resizing: dict[int, tuple[int, _Block | None]] = {}
        self.frees_missed_until = -1

    def block_count(self) -> int:
        return 1 + len(self.blocks) + len(self.pieces)


class HeapMode:
    def __init__(self, options: CaptureOptions) -> None:
        self.stack_counts = StackCounts()
        self.units = Units(SAMPLE_TYPES, 3, model.ValueType("space", "bytes"), options.sample_bytes)
        self._stacks = LatestStacks()
        self._lives = ProcessLifetimes()
        self._heaps: dict[int, _Heap] = {}
        # We learn late of a free that was missed, so the heaps of ended processes wait.
        self._ended: deque[tuple[int, _Heap]] = deque()  # with their pids
        self._ended_blocks = 0
        self._takes_all = options.sample_bytes == 1
        self._untracked_bytes = 0

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._stacks.put(sample.thread.tid, stack)

    def on_probe_event(self, note: ProbeEvent) -> None:
        if note.kind == specs.EVENT_FREES_MISSED:
            self._doubt(note.pid, int(note.value))
            return
        heap = self._heaps.get(note.pid)
        if heap is None:
            heap = self._heaps[note.pid] = _Heap()
        kind, value = note.kind, int(note.value)
        if kind == specs.EVENT_FREE:
            self._free(heap.blocks.pop(value, None))
        elif kind == specs.EVENT_ALLOC:
            self._ask(heap, note)
        elif kind == specs.EVENT_ALLOC_RETURN:
            self._return(heap, note.tid, value, note.detail != 0)
        elif kind == specs.EVENT_REALLOC:
            self._finish_resizing(heap, note.tid)
            heap.resizing[note.tid] = (value, heap.blocks.pop(value, None))
        elif kind == specs.EVENT_ALLOC_ABANDONED:
            self._finish_resizing(heap, note.tid)
            self._lose_track(heap.asked.pop(note.tid, None))
        elif kind == specs.EVENT_UNMAP and value % _PAGE_BYTES == 0:  # or the call fails
            self._unmap_or_remap(heap, note.tid, value, int(note.token))

    def on_process_event(self, event: ProcessEvent) -> None:
        if isinstance(event, Exited):
            self._stacks.forget(event.tid)
        if self._lives.ends_a_run(event) and event.pid in self._heaps:
            heap = self._heaps.pop(event.pid)
            self._ended.append((event.pid, heap))
            self._ended_blocks += heap.block_count()
            while self._ended_blocks - self._ended[0][1].block_count() > _MAX_UNSETTLED:
                self._settle_oldest()

    def finish(self, start: int, end: int) -> Diagnostics:
        while self._ended:
            self._settle_oldest()
        while self._heaps:
            self._settle(self._heaps.popitem()[1])
        figures = {"sample_bytes": self.units.period, "untracked_bytes": self._untracked_bytes}
        return Diagnostics((), figures)

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        objects, size = (count.items + _OBJECT // 2) // _OBJECT, count.weight
        values = (objects, size, objects, size) if state == _HELD else (objects, size, 0, 0)
        is_set_apart = state not in (_HELD, _FREED)
        return model.Sample(
            stack, values, (*labels, (SET_APART, state)) if is_set_apart else labels
        )

    def _doubt(self, pid: int, until: int) -> None:
        """The loss may have been before an exec, or before the exit."""
        heaps = [heap for owner, heap in self._ended if owner == pid]
        for heap in [*heaps, self._heaps[pid]] if pid in self._heaps else heaps:
            heap.frees_missed_until = max(heap.frees_missed_until, until)

    def _ask(self, heap: _Heap, note: ProbeEvent) -> None:
        size, weight = int(note.value), int(note.token)
        heap.asked.pop(note.tid, None)
        if 0 <= size < _MAX_BYTES and 0 < weight < _MAX_BYTES:
            stack = self._stacks.shared(note, note.detail & specs.ALLOC_WITH_STACK != 0)
            heap.asked[note.tid] = block = _Block(stack, size, weight, note)
            if not block.is_mapping:
                block.earlier = self._earlier_size(block, heap.resizing.get(note.tid))

    def _earlier_size(self, block: _Block, offered: tuple[int, _Block | None] | None) -> int:
        """Only the growth of an older block from one resizing to the next is known to be new."""
        old = offered[1] if offered else None
        if old is None:
            return block.size if block.resizes_older or (offered and self._takes_all) else 0
        if old.earlier and (old.bytes != old.size or block.bytes != block.size):
            return block.size  # whether both are sampled is chance, which would bias the growth
        return min(old.earlier, block.size)

    def _unmap_or_remap(self, heap: _Heap, tid: int, start: int, size: int) -> None:
        """mremap tells the old size, so what it adds is known to be new."""
        known, earlier = self._unmap(heap, start, start + size + -size % _PAGE_BYTES)
        block = heap.asked.get(tid)
        if block and block.is_mapping:
            if block.resizes_older or self._takes_all:
                earlier += max(size - known, 0)
            block.earlier = min(earlier, block.size)

    def _return(self, heap: _Heap, tid: int, address: int, is_tracked: bool) -> None:
        block = heap.asked.pop(tid, None)
        if not address:
            if tid in heap.resizing:
                old_address, old = heap.resizing.pop(tid)
                if old:
                    heap.blocks[old_address] = old
            return
        self._finish_resizing(heap, tid)
        if block is None or not is_tracked:
            self._lose_track(block)
        elif block.is_mapping:
            self._unmap(heap, address, address + block.size)
            block.start = address
            index = bisect_right(heap.starts, address)
            heap.starts.insert(index, address)
            heap.pieces.insert(index, (address + block.size, block))
        else:
            self._free(heap.blocks.get(address))  # its own free was lost
            heap.blocks[address] = block

    def _finish_resizing(self, heap: _Heap, tid: int) -> None:
        if tid in heap.resizing:
            self._free(heap.resizing.pop(tid)[1])

    def _unmap(self, heap: _Heap, low: int, high: int) -> tuple[int, int]:
        """Returns how much of it was in sampled mappings, and how much of that was earlier."""
        known = earlier = 0
        index = bisect_right(heap.starts, high - 1) - 1 if low < high else -1
        while index >= 0 and heap.pieces[index][0] > low:
            start, (end, block) = heap.starts[index], heap.pieces[index]
            kept = [(s, e) for s, e in ((start, low), (high, end)) if s < e]
            heap.starts[index : index + 1] = [s for s, _ in kept]
            heap.pieces[index : index + 1] = [(e, block) for _, e in kept]
            start, end = max(start, low), min(end, high)
            earlier_part = max(min(end, block.start + block.earlier) - start, 0)
            known, earlier = known + end - start, earlier + earlier_part
            block.left -= end - start
            block.earlier_unmapped += earlier_part
            if not block.left:
                self._free(block)
            index -= 1
        return known, earlier

    def _lose_track(self, block: _Block | None) -> None:
        if block is not None:
            self._untracked_bytes += block.bytes
            self._credit(block, NOT_FOLLOWED, block.bytes)

    def _free(self, block: _Block | None) -> None:
        if block is not None:
            self._credit(block, _FREED, block.bytes)

    def _settle_oldest(self) -> None:
        _, heap = self._ended.popleft()
        self._ended_blocks -= heap.block_count()
        self._settle(heap)

    def _settle(self, heap: _Heap) -> None:
        mappings = dict.fromkeys(block for _, block in heap.pieces)
        offered = [block for _, block in heap.resizing.values() if block]
        for block in (*heap.blocks.values(), *mappings, *offered):
            left = block.share(block.left)
            earlier = block.share(block.earlier - block.earlier_unmapped)
            if block.time <= heap.frees_missed_until:
                self._credit(block, FREE_MAY_BE_MISSED, left)
            elif earlier:
                self._credit(block, EARLIER_SIZE_UNKNOWN, earlier)
                self._add_bytes(block, _HELD, left - earlier)
            else:
                self._credit(block, _HELD, left)
            self._add_bytes(block, _FREED, block.bytes - left)

    def _add_bytes(self, block: _Block, state: str, size: int) -> None:
        """Of a block that counts as an object under another state."""
        if size > 0:
            count = self.stack_counts.count_of(block.stack, state)
            count.weight = min(int(count.weight) + size, _MAX_SUM)

    def _credit(self, block: _Block, state: str, size: int) -> None:
        count = self.stack_counts.count_of(block.stack, state)
        count.samples += 1
        count.items = min(int(count.items) + block.objects, _MAX_SUM)
        count.weight = min(int(count.weight) + size, _MAX_SUM)


def make(options: CaptureOptions) -> Mode:
    return HeapMode(options)
