"""Reads the code cache: its heaps, compiled methods (nmethods) and stubs."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.native import BytesWriter, i64, read_i32_le, write_i32_le
from ebpfprof.runtimes.hotspot.cpu import Prologue
from ebpfprof.runtimes.hotspot.layout import ABSENT, VmLayout
from ebpfprof.runtimes.hotspot.loops import PolledLoops, Scopes
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
    Range,
    signed,
    unsigned,
)
from ebpfprof.runtimes.hotspot.methods import (
    NO_INDEX,
    CompressedStream,
    ScopeFrame,
    calling_methods,
    scope_chain,
)
from ebpfprof.unwind.sites import Site

_MAX_HEAPS: Final = 8
_MAX_SHIFT: Final = 16
_FREE_SEGMENT: Final = 0xFF
_MAP_READ_BYTES: Final = 256
_MAX_MAP_READS: Final = 256
_MAX_NAMES: Final = 1024
_NMETHOD_NAMES: Final = ("nmethod", "native nmethod")

NO_SCOPE: Final = 0
_MAX_FRAME_BYTES: Final = 1 << 23
_MAX_WITHOUT_SCOPE: Final = 4  # descriptors in a row
_ROW_BYTES: Final = 8


class CodeBlob(CachedObject):
    def __init__(self, start: int, header: bytes, name: str, layout: VmLayout) -> None:
        super().__init__(Fingerprint())
        self.identity = layout.blob_name  # the offset of four bytes that identify it
        self.start = start
        self.end = start + signed(header, layout.blob_size, 4)
        self.name = name
        # Including the return address. 0 if there is no frame, or its size varies.
        self.frame_bytes = min(max(signed(header, layout.frame_words, 4), 0) * 8, _MAX_FRAME_BYTES)
        self.sites: dict[int, Site] = {}  # by scope, or by the start of a stub
        self.kept_bytes = 0
        self.read_at = 0

    def contains(self, address: int) -> bool:
        return self.start <= address < self.end

    def is_plausible(self) -> bool:
        return bool(self.name)

    def has_call_before(self, pc: int) -> bool:
        """Whether its records show that this is a return address."""
        return False


class Nmethod(CodeBlob):
    """A compiled method. Descriptors (PcDesc) map PCs to scopes, and scopes name Methods.

    These records are copied at once, because they may be freed, and are decoded on use.
    """

    def __init__(
        self, start: int, header: bytes, name: str, layout: VmLayout, validator: CacheValidator
    ) -> None:
        super().__init__(start, header, name, layout)
        self.identity = layout.compile_id  # which the JVM never reuses
        self.is_wrapper = name != "nmethod"  # of a native method, or a method handle's intrinsic
        self.method: i64 = signed(header, layout.method, 8)
        self.osr_entry = unsigned(header, layout.osr_entry, 8)
        self.original_pc = signed(header, layout.original_pc, 4)  # from SP, once deoptimised
        self.call_stubs = start + signed(header, layout.stubs, 4)
        self.deopt_handler = layout.deopt_handler.read(start, header)
        self.handle_deopt_handler = layout.handle_deopt_handler.read(start, header)
        for_exceptions = signed(header, layout.exception_handler, 4)  # C2 has none from JDK 26
        self.handlers = start + for_exceptions if for_exceptions > 0 else self.deopt_handler
        self.site: Site | None = None  # for NO_SCOPE
        self.prologue: Prologue | None = None  # read on first use
        self._layout = layout
        self.code = layout.code.read(start, header)
        if layout.has_entry_offset:
            self.entry = self.code + unsigned(header, layout.entry, 2)
        else:
            self.entry = unsigned(header, layout.entry, 8)
        if layout.records == ABSENT:
            ranges = _records_within(start, header, layout)
        else:
            ranges = _records_elsewhere(start, header, layout)
        # Each safepoint has an oop map. Any other descriptor is there for profilers.
        maps = unsigned(header, layout.oop_maps, 8)
        ranges.append((maps + layout.oop_map_count, 4 if maps else 0))
        self._metadata, self._scopes, descriptors, count = validator.read_last(ranges)
        self._rows = _compact(descriptors, layout)  # pairs of i32: a PC's offset and its scope
        is_counted = bool(count) or not maps
        self.records_all_pcs = is_counted and self._count_scopes() > signed(count, 0, 4)
        self.shared_sites: dict[tuple[int, int, Scopes], Site] = {}  # by the scopes around a PC
        self.loops: PolledLoops | None = None  # only if an inlined method has one
        self.are_loops_read = False
        self.samples_between = 0  # samples between two records, until the loops are read
        self._inliners: set[int] | None = None
        self.kept_bytes = len(self._metadata) + len(self._scopes) + len(self._rows)

    def is_plausible(self) -> bool:
        has_records = self.is_wrapper or len(self._rows) > 0
        return has_records and self.start < self.code <= self.entry < self.end

    def has_call_before(self, pc: int) -> bool:
        return self.scope_from(pc)[1]

    def scope_from(self, pc: int) -> tuple[int, bool]:
        """The scope of the first descriptor at or after `pc`, and whether it is at `pc`."""
        first = self._row_from(pc - self.code)
        for row in range(first, min(first + _MAX_WITHOUT_SCOPE, self._row_count())):
            if self._scope_in(row) > 0:
                return self._scope_in(row), self._offset_in(row) == pc - self.code
        return NO_SCOPE, False

    def scope_before(self, pc: int) -> int:
        """The scope of the last descriptor before `pc`."""
        last = self._row_from(pc - self.code) - 1
        for row in range(last, max(last - _MAX_WITHOUT_SCOPE, -1), -1):
            if self._scope_in(row) > 0:
                return self._scope_in(row)
        return NO_SCOPE

    def calls_in(self, scope: int) -> list[ScopeFrame]:
        """Innermost first. NO_SCOPE means the compiled method as a whole."""
        if scope == NO_SCOPE:
            return [ScopeFrame(self.method, NO_INDEX)]
        stream = CompressedStream(self._scopes, scope, self._layout.lowest_byte)
        calls = scope_chain(stream, self._metadata)
        # JDK 17 and older clear the method in discarded code, and then only the scopes name it.
        return calls if calls and self.method in (calls[-1].method, 0) else []

    def inlines_into(self, method: int) -> bool:
        """Whether any record shows a call that is inlined into that method."""
        if self._inliners is None:
            stream = CompressedStream(self._scopes, 0, self._layout.lowest_byte)
            self._inliners = calling_methods(stream, self._all_scopes(), self._metadata)
        return method in self._inliners

    def is_inlined(self, scope: int) -> bool:
        """A scope's first number is the scope of its caller, or 0."""
        return scope < len(self._scopes) and self._scopes[scope] != self._layout.lowest_byte

    def records(self) -> dict[int, int]:
        """Scopes by their offset from the entry."""
        skipped = self.entry - self.code
        return {
            self._offset_in(row) - skipped: self._scope_in(row)
            for row in range(self._row_count())
            if self._scope_in(row) > 0 and self._offset_in(row) > skipped
        }

    def _all_scopes(self) -> list[int]:
        return [self._scope_in(row) for row in range(self._row_count()) if self._scope_in(row) > 0]

    def _count_scopes(self) -> int:
        return sum(self._scope_in(row) > 0 for row in range(self._row_count()))

    def _row_count(self) -> int:
        return len(self._rows) // _ROW_BYTES

    def _offset_in(self, row: int) -> int:
        return int(read_i32_le(self._rows, _ROW_BYTES * row))

    def _scope_in(self, row: int) -> int:
        return int(read_i32_le(self._rows, _ROW_BYTES * row + 4))

    def _row_from(self, offset: int) -> int:
        low, high = 0, self._row_count()
        while low < high:
            middle = (low + high) >> 1
            if self._offset_in(middle) < offset:
                low = middle + 1
            else:
                high = middle
        return low


def _records_elsewhere(start: int, header: bytes, layout: VmLayout) -> list[Range]:
    """The metadata, scopes and descriptors. The last two are together, in the other order."""
    if layout.metadata_size == ABSENT:
        at = signed(header, layout.blob_data, 4) + unsigned(header, layout.metadata, 2)
        metadata = (start + at, signed(header, layout.blob_size, 4) - at)
    else:
        at = signed(header, layout.relocation_size, 4)
        metadata = (
            unsigned(header, layout.metadata, 8) + at,
            signed(header, layout.metadata_size, 4) - at,
        )
    records = unsigned(header, layout.records, 8)
    first, scopes = signed(header, layout.descriptors, 4), layout.scopes.read(0, header)
    return [
        metadata,
        (records + scopes, signed(header, layout.records_end, 4) - scopes),
        (records + first, scopes - first),
    ]


def _records_within(start: int, header: bytes, layout: VmLayout) -> list[Range]:
    """The metadata, scopes and descriptors, which follow each other."""
    metadata = start + signed(header, layout.metadata, 4)
    scopes = layout.scopes.read(start, header)
    descriptors = start + signed(header, layout.descriptors, 4)
    end = start + signed(header, layout.records_end, 4)
    return [
        (metadata, scopes - metadata),
        (scopes, descriptors - scopes),
        (descriptors, end - descriptors),
    ]


def _compact(descriptors: bytes, layout: VmLayout) -> bytes:
    """The PC's offset and the scope of each complete descriptor."""
    rows, size = BytesWriter(), layout.descriptor_bytes
    if max(layout.descriptor_pc, layout.descriptor_scope) + 4 <= size:
        for row in range(len(descriptors) // size):
            write_i32_le(rows, read_i32_le(descriptors, row * size + layout.descriptor_pc))
            write_i32_le(rows, read_i32_le(descriptors, row * size + layout.descriptor_scope))
    return rows.getvalue()


class CodeHeap:
    """Its map has a byte for each segment: how many to go back toward the start of the block."""

    def __init__(self, address: int, record: bytes, layout: VmLayout) -> None:
        self.address = address
        self.low = unsigned(record, layout.heap_low, 8)
        self.high = unsigned(record, layout.heap_high, 8)
        self._map = unsigned(record, layout.heap_map, 8)
        self._shift = min(unsigned(record, layout.heap_shift, 4), _MAX_SHIFT)

    def block_around(self, address: int, memory: JvmMemory) -> int:
        """The start of the block that contains an address, or 0."""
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


def read_heaps(memory: JvmMemory, layout: VmLayout, array: int) -> list[CodeHeap]:
    addresses = [array]
    if not layout.has_one_heap:
        count = unsigned(memory.read(array + layout.array_length, 4), 0, 4)
        data = memory.word(array + layout.array_data)
        addresses = [memory.word(data + 8 * index) for index in range(min(count, _MAX_HEAPS))]
    return [CodeHeap(each, memory.read(each, layout.heap_shift + 4), layout) for each in addresses]


class CodeCache:
    def __init__(
        self, memory: JvmMemory, layout: VmLayout, heaps: list[CodeHeap], validator: CacheValidator
    ) -> None:
        self.kept_bytes = 0
        self._memory = memory
        self._layout = layout
        self._heaps = heaps
        self._validator = validator
        self._blobs: list[CodeBlob] = []  # sorted, and never overlapping
        self._starts = array("q")  # a search through a list would miss the cache at every step
        self._names: dict[int, str] = {}

    def blob_at(self, pc: int, is_return_address: bool = False) -> CodeBlob | None:
        """The blob may be newer than the sample: the caller must check `valid_since`."""
        index = bisect_right(self._starts, pc) - 1
        blob = self._blobs[index] if index >= 0 else None
        if blob is not None and pc < blob.end:
            is_confirmed = is_return_address and blob.has_call_before(pc)
            if self._validator.is_valid(blob, is_confirmed):
                return blob
        blob = self._read(pc)
        if blob is not None:
            self._insert(blob)
            self._validator.track(blob)
            blob.read_at = blob.checked_at
        return blob

    def expire(self, oldest: int) -> None:
        """Drops the blobs that were last used before that time."""
        for blob in self._blobs:
            blob.is_freed = blob.is_freed or blob.valid_until < oldest
        self._blobs = [blob for blob in self._blobs if not blob.is_freed]
        self._starts = array("q", [blob.start for blob in self._blobs])
        self.kept_bytes = sum([blob.kept_bytes for blob in self._blobs])

    def _insert(self, blob: CodeBlob) -> None:
        first, last = bisect_left(self._starts, blob.start), bisect_left(self._starts, blob.end)
        if first and self._blobs[first - 1].end > blob.start:
            first -= 1
        for _ in range(first, last):
            self._blobs.pop(first).is_freed = True
            self._starts.pop(first)
        self._blobs.insert(first, blob)
        self._starts.insert(first, blob.start)
        self.kept_bytes += blob.kept_bytes

    def _read(self, address: int) -> CodeBlob | None:
        layout, memory, block = self._layout, self._memory, 0
        for heap in self._heaps:
            if heap.low <= address < heap.high:
                block = heap.block_around(address, memory)
        data = memory.read_some(block, layout.block_bytes + layout.nmethod_bytes)
        if not unsigned(data, layout.block_is_used, 1):
            return None
        start, header = block + layout.block_bytes, data[layout.block_bytes :]
        name = self._name_at(unsigned(header, layout.blob_name, 8))
        if name in _NMETHOD_NAMES:
            blob: CodeBlob = Nmethod(start, header, name, layout, self._validator)
        else:
            blob = CodeBlob(start, header, name, layout)
        # A freed block is reused from its end, so the blob's header may stay unchanged for long.
        blob.fingerprint.add(block, data[: layout.block_is_used + 1])
        blob.fingerprint.add(start + blob.identity, header[blob.identity : blob.identity + 4])
        return blob if blob.is_plausible() and blob.contains(address) else None

    def _name_at(self, address: int) -> str:
        """Only the names of nmethods are certain to be constants, so only those are cached."""
        name = self._names.get(address)
        if name is None:
            name = self._memory.text(address)
            if name in _NMETHOD_NAMES and len(self._names) < _MAX_NAMES:
                self._names[address] = name
        return name


def shared_calls(one: list[ScopeFrame], other: list[ScopeFrame]) -> list[ScopeFrame]:
    """The frames that two chains have in common, from the root to their first difference."""
    shared: list[ScopeFrame] = []
    for depth in range(1, min(len(one), len(other)) + 1):
        mine, theirs = one[-depth], other[-depth]
        if shared and mine.method != theirs.method:
            break
        index = mine.index if mine.index == theirs.index else i64(NO_INDEX)
        shared.append(ScopeFrame(mine.method or theirs.method, index))
        if mine.index != theirs.index:
            break
    shared.reverse()
    return shared
