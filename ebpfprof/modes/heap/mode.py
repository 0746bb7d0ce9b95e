"""The mode `heap`. Each sampled block is counted once: when it is freed, or at the end."""

# Compiled with mypyc.

from bisect import bisect_right
from collections import deque
from typing import TYPE_CHECKING, Final

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Diagnostics, Exited, ProbeEvent, ProcessEvent, Sample
from ebpfprof.modes.stacks import LatestStacks
from ebpfprof.pipeline.counts import Count, StackTrace
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.process.table import ProcessLifetimes
from ebpfprof.profile import model
from ebpfprof.profile.conventions import (
    EARLIER_SIZE_UNKNOWN,
    FREE_MAY_BE_MISSED,
    NOT_FOLLOWED,
    SET_APART,
)
from ebpfprof.uprobes import specs

if TYPE_CHECKING:
    from ebpfprof.capture.trigger import Trigger, TriggerContext

_HELD: Final = "held"
_FREED: Final = ""
_OBJECT_SCALE: Final = 1 << 16  # fixed point, since a sample can represent part of an object
_PAGE_BYTES: Final = 4096
_MAX_BYTES: Final = 1 << 44  # no larger allocation succeeds
_MAX_SUM: Final = 1 << 62  # a loop around a huge mmap can reach this
_MAX_ENDED_BLOCKS: Final = 1 << 16  # blocks of processes that have ended

SAMPLE_TYPES: Final = (
    model.ValueType("alloc_objects", "count"),
    model.ValueType("alloc_space", "bytes"),
    model.ValueType("inuse_objects", "count"),
    model.ValueType("inuse_space", "bytes"),
)


class _Block:
    def __init__(self, stack: StackTrace, size: int, weight: int, event: ProbeEvent) -> None:
        self.stack = stack
        self.time = int(event.time)
        self.size = size
        self.objects = weight * _OBJECT_SCALE // max(size, 1)
        self.bytes = weight if size else 0
        self.is_mapping = event.detail & specs.ALLOC_IS_MAPPING != 0
        self.resizes_older = event.detail & specs.ALLOC_RESIZES_OLDER != 0
        self.earlier = 0  # bytes at its start that may predate the recording
        self.start = 0  # of a mapping
        self.remaining = size  # a mapping can be unmapped in parts
        self.earlier_unmapped = 0

    def weight_of(self, size: int) -> int:
        """The estimated bytes that `size` bytes of this block represent."""
        return self.bytes * size // max(self.size, 1)


class _ProcessHeap:
    """The sampled blocks of one process."""

    def __init__(self) -> None:
        self.blocks: dict[int, _Block] = {}
        self.starts: list[int] = []  # of the pieces of mappings, in order
        self.pieces: list[tuple[int, _Block]] = []  # their ends
        # By thread: the block that its running call allocates, and the block that it resizes.
        self.pending: dict[int, _Block] = {}
        self.resizing: dict[int, tuple[int, _Block | None]] = {}
        self.frees_missed_until = -1

    def block_count(self) -> int:
        return 1 + len(self.blocks) + len(self.pieces)


class HeapMode(Mode):
    def __init__(self, options: CaptureOptions) -> None:
        super().__init__(
            SampleTypes(SAMPLE_TYPES, 3, model.ValueType("space", "bytes"), options.sample_bytes)
        )
        self._stacks = LatestStacks()
        self._lifetimes = ProcessLifetimes()
        self._heaps: dict[int, _ProcessHeap] = {}
        # Missed frees are reported late, so the heaps of ended processes are not counted at once.
        self._ended: deque[tuple[int, _ProcessHeap]] = deque()  # with their pids
        self._ended_blocks = 0
        self._samples_all = options.sample_bytes == 1
        self._untracked_bytes = 0

    def make_trigger(self, context: "TriggerContext") -> "Trigger":
        from ebpfprof.modes.heap.trigger import HeapTrigger  # noqa: PLC0415 - replays need none

        return HeapTrigger(context)

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        self._stacks.put(sample.thread.tid, stack)

    def on_probe_event(self, event: ProbeEvent) -> None:
        if event.kind == specs.EVENT_FREES_MISSED:
            self._on_frees_missed(event.pid, int(event.value))
            return
        heap = self._heaps.get(event.pid)
        if heap is None:
            heap = self._heaps[event.pid] = _ProcessHeap()
        kind, value = event.kind, int(event.value)
        if kind == specs.EVENT_FREE:
            self._free(heap.blocks.pop(value, None))
        elif kind == specs.EVENT_ALLOC:
            self._on_alloc(heap, event)
        elif kind == specs.EVENT_ALLOC_RETURN:
            self._on_alloc_return(heap, event.tid, value, event.detail != 0)
        elif kind == specs.EVENT_REALLOC:
            self._finish_resizing(heap, event.tid)
            heap.resizing[event.tid] = (value, heap.blocks.pop(value, None))
        elif kind == specs.EVENT_ALLOC_ABANDONED:
            self._finish_resizing(heap, event.tid)
            self._count_untracked(heap.pending.pop(event.tid, None))
        elif kind == specs.EVENT_UNMAP and value % _PAGE_BYTES == 0:  # or the call fails
            self._unmap_or_remap(heap, event.tid, value, int(event.token))

    def on_process_event(self, event: ProcessEvent) -> None:
        if isinstance(event, Exited):
            self._stacks.forget(event.tid)
        if self._lifetimes.ends_a_run(event) and event.pid in self._heaps:
            heap = self._heaps.pop(event.pid)
            self._ended.append((event.pid, heap))
            self._ended_blocks += heap.block_count()
            while self._ended_blocks - self._ended[0][1].block_count() > _MAX_ENDED_BLOCKS:
                self._count_oldest()

    def flush(self, start: int, end: int) -> Diagnostics:
        while self._ended:
            self._count_oldest()
        while self._heaps:
            self._count_remaining(self._heaps.popitem()[1])
        figures = {"sample_bytes": self.units.period, "untracked_bytes": self._untracked_bytes}
        return Diagnostics((), figures)

    def profile_sample(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        objects, size = (count.items + _OBJECT_SCALE // 2) // _OBJECT_SCALE, count.weight
        values = (objects, size, objects, size) if state == _HELD else (objects, size, 0, 0)
        is_set_apart = state not in (_HELD, _FREED)
        return model.Sample(
            stack, values, (*labels, (SET_APART, state)) if is_set_apart else labels
        )

    def _on_frees_missed(self, pid: int, until: int) -> None:
        """Includes the process's ended heaps: the loss may precede an exec or the exit."""
        heaps = [heap for owner, heap in self._ended if owner == pid]
        for heap in [*heaps, self._heaps[pid]] if pid in self._heaps else heaps:
            heap.frees_missed_until = max(heap.frees_missed_until, until)

    def _on_alloc(self, heap: _ProcessHeap, event: ProbeEvent) -> None:
        size, weight = int(event.value), int(event.token)
        heap.pending.pop(event.tid, None)
        if 0 <= size < _MAX_BYTES and 0 < weight < _MAX_BYTES:
            stack = self._stacks.shared(event, event.detail & specs.ALLOC_WITH_STACK != 0)
            heap.pending[event.tid] = block = _Block(stack, size, weight, event)
            if not block.is_mapping:
                block.earlier = self._earlier_size(block, heap.resizing.get(event.tid))

    def _earlier_size(self, block: _Block, resized: tuple[int, _Block | None] | None) -> int:
        """For a block older than the recording, only growth between two resizes is surely new."""
        old = resized[1] if resized else None
        if old is None:
            return block.size if block.resizes_older or (resized and self._samples_all) else 0
        if old.earlier and (old.bytes != old.size or block.bytes != block.size):
            return block.size  # whether both are sampled is chance, which would bias the growth
        return min(old.earlier, block.size)

    def _unmap_or_remap(self, heap: _ProcessHeap, tid: int, start: int, size: int) -> None:
        """mremap is given the old size, so the bytes that it adds are surely new."""
        known, earlier = self._unmap(heap, start, start + size + -size % _PAGE_BYTES)
        block = heap.pending.get(tid)
        if block and block.is_mapping:
            if block.resizes_older or self._samples_all:
                earlier += max(size - known, 0)
            block.earlier = min(earlier, block.size)

    def _on_alloc_return(
        self, heap: _ProcessHeap, tid: int, address: int, is_tracked: bool
    ) -> None:
        block = heap.pending.pop(tid, None)
        if not address:  # the call has failed, so a block that it was resizing still exists
            old_address, old = heap.resizing.pop(tid, (0, None))
            if old:
                heap.blocks[old_address] = old
            return
        self._finish_resizing(heap, tid)
        if block is None or not is_tracked:
            self._count_untracked(block)
        elif block.is_mapping:
            self._unmap(heap, address, address + block.size)
            block.start = address
            index = bisect_right(heap.starts, address)
            heap.starts.insert(index, address)
            heap.pieces.insert(index, (address + block.size, block))
        else:
            self._free(heap.blocks.get(address))  # its own free was lost
            heap.blocks[address] = block

    def _finish_resizing(self, heap: _ProcessHeap, tid: int) -> None:
        if tid in heap.resizing:
            self._free(heap.resizing.pop(tid)[1])

    def _unmap(self, heap: _ProcessHeap, low: int, high: int) -> tuple[int, int]:
        """Returns how many bytes were in sampled mappings, and how many predate the recording."""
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
            block.remaining -= end - start
            block.earlier_unmapped += earlier_part
            if not block.remaining:
                self._free(block)
            index -= 1
        return known, earlier

    def _count_untracked(self, block: _Block | None) -> None:
        if block is not None:
            self._untracked_bytes += block.bytes
            self._count(block, NOT_FOLLOWED, block.bytes)

    def _free(self, block: _Block | None) -> None:
        if block is not None:
            self._count(block, _FREED, block.bytes)

    def _count_oldest(self) -> None:
        _, heap = self._ended.popleft()
        self._ended_blocks -= heap.block_count()
        self._count_remaining(heap)

    def _count_remaining(self, heap: _ProcessHeap) -> None:
        mappings = dict.fromkeys(block for _, block in heap.pieces)
        resized = [block for _, block in heap.resizing.values() if block]
        for block in (*heap.blocks.values(), *mappings, *resized):
            left = block.weight_of(block.remaining)
            earlier = block.weight_of(block.earlier - block.earlier_unmapped)
            if block.time <= heap.frees_missed_until:
                self._count(block, FREE_MAY_BE_MISSED, left)
            elif earlier:
                self._count(block, EARLIER_SIZE_UNKNOWN, earlier)
                self._count(block, _HELD, left - earlier, is_object=False)
            else:
                self._count(block, _HELD, left)
            self._count(block, _FREED, block.bytes - left, is_object=False)

    def _count(self, block: _Block, state: str, size: int, is_object: bool = True) -> None:
        """A block whose bytes are split between states counts as an object in only one of them."""
        if is_object or size > 0:
            count = self.stack_counts.count_of(block.stack, state)
            count.weight = min(int(count.weight) + size, _MAX_SUM)
            if is_object:
                count.samples += 1
                count.items = min(int(count.items) + block.objects, _MAX_SUM)
