"""Reads the code cache: its heaps, compiled methods (nmethods) and stubs."""

# Compiled with mypyc.

from array import array
from bisect import bisect_left, bisect_right
from typing import Final

from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.loops import PolledLoops, Scopes
from ebpfprof.runtimes.hotspot.machine_code import Prologue
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
    signed,
    unsigned,
)
from ebpfprof.runtimes.hotspot.methods import (
    NO_INDEX,
    CompressedStream,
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

ScopeFrame = tuple[int, int]  # the address of a Method, and a bytecode index in it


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

    def contains(self, address: int) -> bool:
        return self.start <= address < self.end

    def is_plausible(self) -> bool:
        return bool(self.name)


class Nmethod(CodeBlob):
    """A compiled method. Descriptors (PcDesc) map PCs to scopes, and scopes name Methods.

    These records are copied at once, because they may be freed, and are decoded on use.
    """

    def __init__(
        self, start: int, header: bytes, name: str, layout: VmLayout, memory: JvmMemory
    ) -> None:
        super().__init__(start, header, name, layout)
        self.identity = layout.compile_id  # which the JVM never reuses
        self.is_wrapper = name != "nmethod"  # of a native method, or a method handle's intrinsic
        self.method = unsigned(header, layout.method, 8)
        self.osr_entry = unsigned(header, layout.osr_entry, 8)
        self.original_pc = signed(header, layout.original_pc, 4)  # from SP, once deoptimised
        self.call_stubs = start + signed(header, layout.stubs, 4)
        self.handlers = start + signed(header, layout.exception_handler, 4)
        self.site: Site | None = None  # for NO_SCOPE
        self.prologues: dict[int, Prologue] = {}  # by entry, read on first use
        self._layout = layout
        self._scopes = self._metadata = b""
        if layout.is_compact:
            self.code = start + signed(header, layout.code, 4)
            self.entry = self.code + unsigned(header, layout.entry, 2)
            self.deopt_handler = start + signed(header, layout.deopt_handler, 4)
            self.handle_deopt_handler = start + signed(header, layout.handle_deopt_handler, 4)
            descriptors = self._read_records_elsewhere(header, memory)
        else:
            self.code = unsigned(header, layout.code, 8)
            self.entry = unsigned(header, layout.entry, 8)
            self.deopt_handler = unsigned(header, layout.deopt_handler, 8)
            self.handle_deopt_handler = unsigned(header, layout.handle_deopt_handler, 8)
            descriptors = self._read_records_within(header, memory)
        self._pc_offsets = _column(descriptors, layout.descriptor_bytes, layout.descriptor_pc)
        self._pc_scopes = _column(descriptors, layout.descriptor_bytes, layout.descriptor_scope)
        # Each safepoint has an oop map. Any other descriptor is there for profilers.
        maps = unsigned(header, layout.oop_maps, 8)
        count = memory.read(maps + layout.oop_map_count, 4) if maps else bytes(4)
        self.records_all_pcs = bool(count) and len(self._all_scopes()) > signed(count, 0, 4)
        self.shared_sites: dict[tuple[int, int, Scopes], Site] = {}  # by the scopes around a PC
        self.loops: PolledLoops | None = None  # only if an inlined method has one
        self.are_loops_read = False
        self.samples_between = 0  # samples between two records, until the loops are read
        self._inliners: set[int] | None = None
        self.kept_bytes = len(self._metadata) + len(self._scopes) + 8 * len(self._pc_scopes)

    def is_plausible(self) -> bool:
        has_records = self.is_wrapper or len(self._pc_scopes) > 0
        return has_records and self.start < self.code <= self.entry < self.end

    def scope_from(self, pc: int) -> tuple[int, bool]:
        """The scope of the first descriptor at or after `pc`, and whether it is at `pc`."""
        first = bisect_left(self._pc_offsets, pc - self.code)
        for index, scope in enumerate(self._pc_scopes[first : first + _MAX_WITHOUT_SCOPE], first):
            if scope > 0:
                return scope, self._pc_offsets[index] == pc - self.code
        return NO_SCOPE, False

    def scope_before(self, pc: int) -> int:
        """The scope of the last descriptor before `pc`."""
        end = bisect_left(self._pc_offsets, pc - self.code)
        for scope in reversed(self._pc_scopes[max(end - _MAX_WITHOUT_SCOPE, 0) : end]):
            if scope > 0:
                return scope
        return NO_SCOPE

    def calls_in(self, scope: int) -> list[ScopeFrame]:
        """Innermost first. NO_SCOPE means the compiled method as a whole."""
        if scope == NO_SCOPE:
            return [(self.method, NO_INDEX)]
        chain = scope_chain(CompressedStream(self._scopes, scope, self._layout.lowest_byte))
        calls = [(unsigned(self._metadata, 8 * n, 8) if n >= 0 else 0, at) for n, at in chain]
        # JDK 17 clears the method in discarded code, and then only the scopes name it.
        return calls if calls and self.method in (calls[-1][0], 0) else []

    def inlines_into(self, method: int) -> bool:
        """Whether any record shows a call that is inlined into that method."""
        if self._inliners is None:
            stream = CompressedStream(self._scopes, 0, self._layout.lowest_byte)
            numbers = calling_methods(stream, self._all_scopes())
            self._inliners = {unsigned(self._metadata, 8 * n, 8) for n in numbers if n >= 0}
        return method in self._inliners

    def is_inlined(self, scope: int) -> bool:
        """A scope's first number is the scope of its caller, or 0."""
        return scope < len(self._scopes) and self._scopes[scope] != self._layout.lowest_byte

    def records(self) -> dict[int, int]:
        """Scopes by their offset from the entry."""
        skipped, pairs = self.entry - self.code, zip(self._pc_offsets, self._pc_scopes, strict=True)
        return {
            offset - skipped: scope for offset, scope in pairs if scope > 0 and offset > skipped
        }

    def _all_scopes(self) -> list[int]:
        return [scope for scope in self._pc_scopes if scope > 0]

    def _read_records_elsewhere(self, header: bytes, memory: JvmMemory) -> bytes:
        """Returns the descriptors, which precede the scopes. The metadata are separate."""
        layout = self._layout
        first, scopes = signed(header, layout.descriptors, 4), signed(header, layout.scopes, 4)
        end = signed(header, layout.records_size, 4)
        records = memory.read(unsigned(header, layout.records, 8) + first, end - first)
        self._scopes = records[scopes - first :]
        skipped = signed(header, layout.relocation_size, 4)
        size = signed(header, layout.metadata_size, 4) - skipped
        self._metadata = memory.read(unsigned(header, layout.metadata, 8) + skipped, size)
        return records[: scopes - first]

    def _read_records_within(self, header: bytes, memory: JvmMemory) -> bytes:
        """Returns the descriptors, which follow the metadata and the scopes."""
        layout = self._layout
        descriptors = signed(header, layout.descriptors, 4)
        first = signed(header, layout.metadata, 4)
        records = memory.read(self.start + first, signed(header, layout.descriptors_end, 4) - first)
        scopes = unsigned(header, layout.scopes, 8) - self.start
        self._metadata = records[: scopes - first]
        self._scopes = records[scopes - first : descriptors - first]
        return records[descriptors - first :]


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

    def blob_at(self, pc: int) -> CodeBlob | None:
        """The blob may be newer than the sample: the caller must check `valid_since`."""
        index = bisect_right(self._starts, pc) - 1
        blob = self._blobs[index] if index >= 0 else None
        if blob is not None and pc < blob.end and self._validator.is_valid(blob):
            return blob
        blob = self._read(pc)
        if blob is not None:
            self._insert(blob)
            self._validator.track(blob)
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
            blob: CodeBlob = Nmethod(start, header, name, layout, memory)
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
    for (method, index), (others_method, others_index) in zip(one[::-1], other[::-1], strict=False):
        if shared and method != others_method:
            break
        shared.append((method or others_method, index if index == others_index else NO_INDEX))
        if index != others_index:
            break
    return shared[::-1]


def _column(rows: bytes, row_bytes: int, offset: int) -> "array[int]":
    """One 32-bit field of each complete row."""
    words = max(row_bytes // 4, 1)
    return array("i", rows[: len(rows) - len(rows) % (4 * words)])[offset // 4 % words :: words]
