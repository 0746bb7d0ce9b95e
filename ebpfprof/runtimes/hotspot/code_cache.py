"""From an address to its blob."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.runtimes.hotspot.blobs import Blob, Compiled
from ebpfprof.runtimes.hotspot.freshness import FORGOTTEN_AFTER_NS, Watch
from ebpfprof.runtimes.hotspot.layout import Layout
from ebpfprof.runtimes.hotspot.memory import Memory, unsigned

_MAX_HEAPS: Final = 8
_MAX_SHIFT: Final = 16
_FREE_SEGMENT: Final = 0xFF
_MAP_READ_BYTES: Final = 256
_MAX_MAP_READS: Final = 256
_MAX_NAMES: Final = 1024
_COMPILED: Final = ("nmethod", "native nmethod")


class Heap:
    """Its map has a byte for each segment: how far to go back toward the block's first."""

    def __init__(self, address: int, record: bytes, layout: Layout) -> None:
        self.address = address
        self.low = unsigned(record, layout.heap_low, 8)
        self.high = unsigned(record, layout.heap_high, 8)
        self._map = unsigned(record, layout.heap_map, 8)
        self._shift = min(unsigned(record, layout.heap_shift, 4), _MAX_SHIFT)

    def block_around(self, address: int, memory: Memory) -> int:
        """0 if there is none."""
        segment = (address - self.low) >> self._shift
        for _ in range(_MAX_MAP_READS):
            first = max(segment + 1 - _MAP_READ_BYTES, 0)
            hops = memory.read(self._map + first, segment + 1 - first)
            while hops and segment >= first:
                hop = hops[segment - first]
                if hop == 0:
                    return self.low + (segment << self._shift)
                if hop == _FREE_SEGMENT:
                    return 0
                segment -= hop
            if not hops:
                break
        return 0


def read_heaps(memory: Memory, layout: Layout, array: int) -> list[Heap]:
    count = unsigned(memory.read(array + layout.array_length, 4), 0, 4)
    data = memory.word(array + layout.array_data)
    addresses = [memory.word(data + 8 * index) for index in range(min(count, _MAX_HEAPS))]
    return [Heap(each, memory.read(each, layout.heap_shift + 4), layout) for each in addresses]


class CodeCache:
    def __init__(self, memory: Memory, layout: Layout, heaps: list[Heap], watch: Watch) -> None:
        self.kept_bytes = 0
        self._memory = memory
        self._layout = layout
        self._heaps = heaps
        self._watch = watch
        self._blobs: list[Blob] = []  # sorted, and never overlapping
        self._starts = array("q")  # a search through a list would miss the cache at every step
        self._names: dict[int, str] = {}

    def blob_at(self, pc: int) -> Blob | None:
        """It may have come after the sample, if that was taken before its `since`."""
        index = bisect_right(self._starts, pc) - 1
        if index >= 0 and pc < self._blobs[index].end and self._watch.holds(self._blobs[index]):
            return self._blobs[index]
        blob = self._read(pc)
        if blob is not None:
            self._insert(blob)
            self._watch.adopt(blob)
        return blob

    def forget(self, everything: bool) -> None:
        oldest = self._watch.now - FORGOTTEN_AFTER_NS
        for blob in self._blobs:
            blob.is_gone = blob.is_gone or everything or blob.until < oldest
        self._blobs = [blob for blob in self._blobs if not blob.is_gone]
        self._starts = array("q", [blob.start for blob in self._blobs])
        self.kept_bytes = sum([blob.kept_bytes for blob in self._blobs])

    def _insert(self, blob: Blob) -> None:
        first, last = bisect_left(self._starts, blob.start), bisect_left(self._starts, blob.end)
        if first and self._blobs[first - 1].end > blob.start:
            first -= 1
        for _ in range(first, last):
            self._blobs.pop(first).is_gone = True
            self._starts.pop(first)
        self._blobs.insert(first, blob)
        self._starts.insert(first, blob.start)
        self.kept_bytes += blob.kept_bytes

    def _read(self, address: int) -> Blob | None:
        layout, memory, block = self._layout, self._memory, 0
        for heap in self._heaps:
            if heap.low <= address < heap.high:
                block = heap.block_around(address, memory)
        data = memory.read_some(block, layout.block_bytes + layout.nmethod_bytes)
        if not unsigned(data, layout.block_is_used, 1):
            return None
        start, header = block + layout.block_bytes, data[layout.block_bytes :]
        name = self._name_at(unsigned(header, layout.blob_name, 8))
        blob: Blob
        if name in _COMPILED:
            blob = Compiled(start, header, name, layout, memory)
        else:
            blob = Blob(start, header, name, layout)
        # A freed block is given out from its end, so the blob's own header may long stay as it was.
        blob.evidence.add(block, data[: layout.block_is_used + 1])
        blob.evidence.add(start + blob.identity, header[blob.identity : blob.identity + 4])
        return blob if blob.is_sound() and start <= address < blob.end else None

    def _name_at(self, address: int) -> str:
        """Only those of compiled methods are sure to be constants."""
        name = self._names.get(address)
        if name is None:
            name = self._memory.text(address)
            if name in _COMPILED and len(self._names) < _MAX_NAMES:
                self._names[address] = name
        return name
