"""Finds the method at an address in a precompiled (ReadyToRun) image.

The image lists its functions. Before the runtime lets a method run, it enters the entry point in a
hash map that gives the MethodDesc. That covers generic instantiations too, whichever assembly
defines them.
"""

# Compiled with mypyc.

from functools import partial
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.runtimes.dotnet.code_map import FUNCTION_BYTES, Code, Section, read_part
from ebpfprof.runtimes.dotnet.layout import Layout
from ebpfprof.runtimes.dotnet.memory import Memory, check, u16_in, u32_in, word_in

_MAGIC: Final = b"RTR\0"
_HEADER_BYTES: Final = 16
_MAX_TABLES: Final = 64
_FUNCTIONS: Final = 102
_EXCEPTION_INFO: Final = 104
_DEBUG_INFO: Final = 105
_MAX_FUNCLETS: Final = 256

_BUCKET_BYTES: Final = 64  # four keys, then four values
_COLLISION_BYTE: Final = 39  # the top bit of the first value says that keys went on from here
_MAX_BUCKETS: Final = 1 << 22
_MAX_PROBES: Final = 64
_SEARCHED_MODULE_BYTES: Final = 1536
_SEARCHED_INFO_BYTES: Final = 640
_CHECKED_BUCKETS: Final = 64


class ReadyToRunImage:
    """`image` caches the image's own tables."""

    def __init__(self, memory: Memory, image: Memory, layout: Layout, section: Section) -> None:
        self._memory = memory
        self._image = image
        self._section = section
        if layout.module_ready_to_run < 0:
            layout.module_ready_to_run = _derive_info_offset(memory, layout, section.module)
        info = memory.word(section.module + layout.module_ready_to_run)
        info = memory.word(info + layout.ready_to_run_composite)
        if layout.ready_to_run_buckets < 0:
            layout.ready_to_run_buckets = _derive_buckets_offset(memory, info, section)
        self._buckets_slot = info + layout.ready_to_run_buckets
        address = memory.word(info + layout.ready_to_run_header)
        header = image.take(address, _HEADER_BYTES)
        count = u32_in(header, 12)
        is_inside = section.begin <= address < section.end
        check(is_inside and header[:4] == _MAGIC and count <= _MAX_TABLES, "a precompiled image")
        self._version = u16_in(header, 4)
        rows = image.take(address + _HEADER_BYTES, 12 * count)
        self._tables = {  # the address and size of each
            u32_in(rows, at): (section.begin + u32_in(rows, at + 4), u32_in(rows, at + 8))
            for at in range(0, len(rows), 12)
        }
        check(_FUNCTIONS in self._tables, "a precompiled image")

    def code_at(self, address: int) -> Code | None:
        """None for a stub."""
        image, base = self._image, self._section.begin
        functions = self._tables[_FUNCTIONS][0]
        index = self._last_row_up_to(_FUNCTIONS, FUNCTION_BYTES, address)
        if index < 0 or address >= base + image.u32(functions + index * FUNCTION_BYTES + 4):
            return None
        row = image.take(functions + index * FUNCTION_BYTES, FUNCTION_BYTES)
        part = read_part(image, base, row, 0)
        for body in range(index, max(index - _MAX_FUNCLETS, -1), -1):  # funclets follow the body
            start = base + image.u32(functions + body * FUNCTION_BYTES)
            if method_desc := self._method_desc_at(start):
                check(body == index or self._has_funclets(start), "the map of entry points")
                code = Code(start, method_desc, [part], partial(self._debug_info_of, body))
                code.precompiled_version = self._version
                return code
        raise BadFileError("the map of entry points lacks a method")

    def _last_row_up_to(self, table: int, row_bytes: int, address: int) -> int:
        """Searches a table whose rows begin with a code offset. -1 if there is no such row."""
        rows, size = self._tables.get(table, (0, 0))
        low, high, offset = 0, size // row_bytes, address - self._section.begin
        while low < high:
            middle = (low + high) >> 1
            if self._image.u32(rows + middle * row_bytes) <= offset:
                low = middle + 1
            else:
                high = middle
        return low - 1

    def _has_funclets(self, start: int) -> bool:
        row = self._last_row_up_to(_EXCEPTION_INFO, 8, start)
        if row < 0:
            return False
        offset = self._image.u32(self._tables[_EXCEPTION_INFO][0] + 8 * row)
        return self._section.begin + offset == start

    def _method_desc_at(self, entry_point: int) -> int:
        """The buckets are freed when the map grows, so a result counts only if they have stayed."""
        memory = self._memory
        buckets = memory.word(self._buckets_slot)
        for _ in range(2):
            found, previous = _look_up(memory, buckets, entry_point), buckets
            buckets = memory.word(self._buckets_slot)
            if buckets == previous:
                return found
        raise BadFileError("the map of entry points is changing")

    def _debug_info_of(self, function: int) -> int:
        if _DEBUG_INFO not in self._tables:
            return 0
        entry = _sparse_array_entry(self._image, self._tables[_DEBUG_INFO][0], function)
        if not entry:
            return 0
        distance, end = _unsigned(self._image, entry)  # back to equal data, if there is any
        return entry - distance if distance else end


def _look_up(memory: Memory, buckets: int, key: int) -> int:
    """CoreCLR's PtrHashMap, with double hashing. A first bucket holds the number of the others."""
    count = memory.word(buckets)
    if not 1 < count <= _MAX_BUCKETS:
        return 0
    seed, step = key >> 2, 1 + ((key >> 5) + 1 & 0xFFFFFFFF) % (count - 1)
    for _ in range(_MAX_PROBES):
        seed &= 0xFFFFFFFF
        bucket = memory.take(buckets + _BUCKET_BYTES * (1 + seed % count), _BUCKET_BYTES)
        for at in range(0, 32, 8):
            if word_in(bucket, at) == key:
                return word_in(bucket, 32 + at) << 1
        if bucket[_COLLISION_BYTE] < 0x80:
            break
        seed += step
    return 0


def _derive_info_offset(memory: Memory, layout: Layout, module: int) -> int:
    """The module's ReadyToRunInfo points back to it, and to the image's header."""
    fields, header = memory.up_to(module, _SEARCHED_MODULE_BYTES), layout.ready_to_run_header
    for at in range(0, len(fields) - 7, 8):
        info = memory.read(word_in(fields, at), header + 8)
        if info and word_in(info, 0) == module and memory.read(word_in(info, header), 4) == _MAGIC:
            return at
    raise BadFileError("a precompiled module has an unknown layout")


def _derive_buckets_offset(memory: Memory, info: int, section: Section) -> int:
    """The right hash map has keys in the image, each in the bucket where a search finds it."""
    fields = memory.up_to(info, _SEARCHED_INFO_BYTES)
    for at in range(0, len(fields) - 7, 8):
        buckets = word_in(fields, at)
        first = memory.read(buckets, 8)
        count = word_in(first, 0) if first else 0
        if 1 < count <= _MAX_BUCKETS:
            size = _BUCKET_BYTES * min(count, _CHECKED_BUCKETS)
            data = memory.read(buckets + _BUCKET_BYTES, size)
            for key in [word_in(data, n) for n in range(0, len(data), _BUCKET_BYTES)]:
                if section.begin <= key < section.end and _look_up(memory, buckets, key):
                    return at
    raise BadFileError("the map of entry points has an unknown layout")


def _unsigned(image: Memory, address: int) -> tuple[int, int]:
    """A number and its end. The count of low 1 bits in its first byte gives its size."""
    first, size = image.u8(address), 1
    while size < 5 and first >> size - 1 & 1:
        size += 1
    if size == 5:
        return image.u32(address + 1), address + 5
    return int.from_bytes(image.take(address, size), "little") >> size, address + size


def _sparse_array_entry(image: Memory, array: int, index: int) -> int:
    """The address of an element, or 0. Each block of 16 elements is a binary tree."""
    header, base = _unsigned(image, array)
    if index >= header >> 2:
        return 0
    size = 1 << min(header & 3, 2)
    node = base + int.from_bytes(image.take(base + size * (index >> 4), size), "little")
    for bit in (8, 4, 2, 1):
        value, end = _unsigned(image, node)
        if index & bit and value & 2:
            node += value >> 2
        elif not index & bit and value & 1:
            node = end
        else:  # only a leaf can be left, which holds its own index
            return end if value == (index & 15) << 2 else 0
    return node
