"""Allocated and still-held memory. Each block is credited once, when its fate is known."""

from bisect import bisect_right
from typing import Final

from ebpfprof.aggregate.book import Book, Mode, Stack, Units
from ebpfprof.aggregate.ledger import Count
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Account, Exited, Note, ProcessEvent, Sample
from ebpfprof.modes.stacks import LatestStacks
from ebpfprof.probing import recipes
from ebpfprof.process.lives import Lives
from ebpfprof.profile import model

_HELD: Final = "held"
_FREED: Final = ""
_OBJECT: Final = 1 << 16  # a sample stands for a fraction of one, too
_PAGE_BYTES: Final = 4096
_MAX_BYTES: Final = 1 << 44  # no allocation of more succeeds
_MAX_SUM: Final = 1 << 62  # which a loop around a vast mmap can reach

SAMPLE_TYPES: Final = (
    model.ValueType("alloc_objects", "count"),
    model.ValueType("alloc_space", "bytes"),
    model.ValueType("inuse_objects", "count"),
    model.ValueType("inuse_space", "bytes"),
)


class _Block:
    def __init__(self, stack: Stack, size: int, weight: int, is_mapping: bool) -> None:
        self.stack = stack
        self.size = size
        self.left = size  # a mapping can be given back in parts
        self.objects = weight * _OBJECT // max(size, 1)
        self.bytes = weight if size else 0
        self.is_mapping = is_mapping


class _Heap:
    """The sampled blocks of one process."""

    def __init__(self) -> None:
        self.blocks: dict[int, _Block] = {}
        self.starts: list[int] = []  # of the pieces of mappings, in order
        self.pieces: list[tuple[int, _Block]] = []  # their ends
        # By thread: what its running call has asked for, and has offered in exchange.
        self.asked: dict[int, _Block] = {}
        self.resizing: dict[int, tuple[int, _Block]] = {}


class Heap:
    def __init__(self, options: CaptureOptions) -> None:
        self.book = Book()
        self.units = Units(SAMPLE_TYPES, 3, model.ValueType("space", "bytes"), options.sample_bytes)
        self._stacks = LatestStacks()
        self._lives = Lives()
        self._heaps: dict[int, _Heap] = {}
        self._untracked_bytes = 0

    def take(self, sample: Sample, stack: Stack) -> None:
        self._stacks.put(sample.thread.tid, stack)

    def note(self, note: Note) -> None:
        heap = self._heaps.get(note.pid)
        if heap is None:
            heap = self._heaps[note.pid] = _Heap()
        kind, value = note.kind, int(note.value)
        if kind == recipes.NOTE_FREED:
            self._free(heap.blocks.pop(value, None))
        elif kind == recipes.NOTE_ASKED:
            self._ask(heap, note)
        elif kind == recipes.NOTE_RETURNED:
            self._return(heap, note.tid, value, note.detail != 0)
        elif kind == recipes.NOTE_RESIZING:
            self._finish_resizing(heap, note.tid)
            if value in heap.blocks:
                heap.resizing[note.tid] = (value, heap.blocks.pop(value))
        elif kind == recipes.NOTE_LEFT:
            self._finish_resizing(heap, note.tid)
            self._lose_track(heap.asked.pop(note.tid, None))
        elif kind == recipes.NOTE_UNMAPPED:
            end = value + int(note.token)
            self._unmap(heap, value, end + -end % _PAGE_BYTES)

    def follow(self, event: ProcessEvent) -> None:
        if isinstance(event, Exited):
            self._stacks.forget(event.tid)
        if self._lives.ends_a_run(event) and event.pid in self._heaps:
            self._settle(self._heaps.pop(event.pid))

    def finish(self, start: int, end: int) -> Account:
        while self._heaps:
            self._settle(self._heaps.popitem()[1])
        untracked = self._untracked_bytes
        line = (
            f"{untracked:,} bytes could not be followed; they count as allocated, but not as held."
        )
        figures = {"sample_bytes": self.units.period, "untracked_bytes": untracked}
        return Account([line] if untracked else [], figures)

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        objects, size = (count.items + _OBJECT // 2) // _OBJECT, count.weight
        values = (objects, size, objects, size) if state == _HELD else (objects, size, 0, 0)
        return model.Sample(stack, values, labels)

    def _ask(self, heap: _Heap, note: Note) -> None:
        size, weight = int(note.value), int(note.token)
        heap.asked.pop(note.tid, None)
        if 0 <= size < _MAX_BYTES and 0 < weight < _MAX_BYTES:
            stack = self._stacks.shared(note, note.detail & recipes.ASKED_WITH_STACK != 0)
            is_mapping = note.detail & recipes.ASKED_FOR_MAPPING != 0
            heap.asked[note.tid] = _Block(stack, size, weight, is_mapping)

    def _return(self, heap: _Heap, tid: int, address: int, is_tracked: bool) -> None:
        block = heap.asked.pop(tid, None)
        if not address:
            if tid in heap.resizing:
                old_address, old = heap.resizing.pop(tid)
                heap.blocks[old_address] = old
            return
        self._finish_resizing(heap, tid)
        if block is None or not is_tracked:
            self._lose_track(block)
        elif block.is_mapping:
            self._unmap(heap, address, address + block.size)
            index = bisect_right(heap.starts, address)
            heap.starts.insert(index, address)
            heap.pieces.insert(index, (address + block.size, block))
        else:
            self._free(heap.blocks.get(address))  # its own free was lost
            heap.blocks[address] = block

    def _finish_resizing(self, heap: _Heap, tid: int) -> None:
        if tid in heap.resizing:
            self._free(heap.resizing.pop(tid)[1])

    def _unmap(self, heap: _Heap, low: int, high: int) -> None:
        index = bisect_right(heap.starts, high - 1) - 1 if low < high else -1
        while index >= 0 and heap.pieces[index][0] > low:
            start, (end, block) = heap.starts[index], heap.pieces[index]
            kept = [(s, e) for s, e in ((start, low), (high, end)) if s < e]
            heap.starts[index : index + 1] = [s for s, _ in kept]
            heap.pieces[index : index + 1] = [(e, block) for _, e in kept]
            block.left -= min(end, high) - max(start, low)
            if not block.left:
                self._free(block)
            index -= 1

    def _lose_track(self, block: _Block | None) -> None:
        self._untracked_bytes += block.bytes if block else 0
        self._free(block)

    def _free(self, block: _Block | None) -> None:
        if block is not None:
            self._credit(block, _FREED, block.bytes)

    def _settle(self, heap: _Heap) -> None:
        mappings = dict.fromkeys(block for _, block in heap.pieces)
        for block in (*heap.blocks.values(), *mappings, *(b for _, b in heap.resizing.values())):
            held = block.bytes * block.left // max(block.size, 1)
            self._credit(block, _HELD, held)
            if held < block.bytes:
                count = self.book.count_of(block.stack, _FREED)
                count.weight = min(int(count.weight) + block.bytes - held, _MAX_SUM)

    def _credit(self, block: _Block, state: str, size: int) -> None:
        count = self.book.count_of(block.stack, state)
        count.samples += 1
        count.items = min(int(count.items) + block.objects, _MAX_SUM)
        count.weight = min(int(count.weight) + size, _MAX_SUM)


def make(options: CaptureOptions) -> Mode:
    return Heap(options)
