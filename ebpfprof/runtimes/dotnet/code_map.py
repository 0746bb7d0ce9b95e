"""Finds what an address belongs to, in CoreCLR's range map and in the heaps of its JIT compiler."""

# Compiled with mypyc.

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from ebpfprof.runtimes.dotnet.layout import Layout
from ebpfprof.runtimes.dotnet.memory import Memory, check, u32_in, word_in

FUNCTION_BYTES: Final = 12  # a RUNTIME_FUNCTION: its start, its end and its unwind info

_LEVEL_SHIFTS: Final = (49, 41, 33, 25, 17)  # the range map is a tree with 256 children a node
_MAX_FRAGMENTS: Final = 64
_COLLECTIBLE: Final = 1
_CODE_HEAP: Final = 2
_STUB_LIST: Final = 4

_BYTES_PER_NIBBLE: Final = 32
_BYTES_PER_ENTRY: Final = 8 * _BYTES_PER_NIBBLE
_SEARCHED_ENTRIES: Final = (16, 1 << 14)  # the second try reaches back 4 MiB
_LAST_STUB_KIND: Final = 0xFF  # a block of stubs has its kind where a method has its header
_MAX_FUNCTIONS: Final = 4096
_UNWIND_INFO_BYTES: Final = 32  # nearly always enough


class Section:
    """A range of code: a heap of the JIT compiler, a precompiled image, or stubs."""

    def __init__(self, begin: int, end: int, flags: int) -> None:
        self.begin = begin  # the addresses in a RUNTIME_FUNCTION are relative to this
        self.end = end
        self.is_collectible = flags & _COLLECTIBLE != 0
        self.valid_from = 0  # a time; before it, collectible code may have been here
        self.module = 0  # of a precompiled image
        self.map_base = 0  # of a heap
        self.nibble_map = 0


class Part:
    """The body of a method, or one of its funclets: a `catch`, `finally` or filter block."""

    def __init__(self, start: int, end: int, unwind_info: bytes) -> None:
        self.start = start
        self.end = end
        self.unwind_info = unwind_info


class Code:
    """One compilation of a method."""

    def __init__(
        self, start: int, method_desc: int, parts: list[Part], find_debug_info: Callable[[], int]
    ) -> None:
        self.start = start
        self.method_desc = method_desc
        self.parts = parts  # of precompiled code, only the one that was looked for
        self.find_debug_info = find_debug_info  # an address, or 0; few methods have a PDB
        self.precompiled_version = 0  # of the ReadyToRun format


def read_part(memory: Memory, base: int, functions: bytes, at: int) -> Part:
    start, end = u32_in(functions, at), u32_in(functions, at + 4)
    address = base + u32_in(functions, at + 8)
    info = memory.up_to(address, _UNWIND_INFO_BYTES)
    check(start < end and len(info) >= 4 and info[0] & 7 in (1, 2), "a method's unwind info")
    size = 4 + 2 * info[2]
    info = info[:size] if size <= len(info) else memory.take(address, size)
    return Part(base + start, base + end, info)


class CodeMap:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self._memory = memory
        self._layout = layout

    def section_at(self, address: int) -> Section | None:
        memory, layout = self._memory, self._layout
        node = layout.range_map
        for shift in _LEVEL_SHIFTS:  # the low bit of each link marks collectible code
            node = memory.word(node + 8 * (address >> shift & 0xFF)) & ~1
            if not node:
                return None
        for _ in range(_MAX_FRAGMENTS):
            begin = memory.word(node + layout.fragment_begin)
            if begin <= address < memory.word(node + layout.fragment_end):
                return self._section(memory.word(node + layout.fragment_section), address)
            node = memory.word(node + layout.fragment_next) & ~1
            if not node:
                break
        return None

    def compiled_at(self, section: Section, address: int) -> Code | None:
        """The method at an address in a heap, or None for a stub."""
        start = self._start_before(section, address)
        code = self.compiled_from(section, start) if start else None
        return code if code and address < code.parts[-1].end else None

    def compiled_from(self, section: Section, start: int) -> Code | None:
        memory, layout = self._memory, self._layout
        address = memory.word(start - 8)
        if address <= _LAST_STUB_KIND:
            return None
        header = memory.take(address, layout.header_functions + FUNCTION_BYTES)
        count = u32_in(header, layout.header_function_count)
        is_own = section.begin + u32_in(header, layout.header_functions) == start
        check(is_own and 0 < count <= _MAX_FUNCTIONS, "a method's code header")
        functions = header[layout.header_functions :]
        if count > 1:
            functions = memory.take(address + layout.header_functions, count * FUNCTION_BYTES)
        parts = [
            read_part(memory, section.begin, functions, n * FUNCTION_BYTES) for n in range(count)
        ]
        method_desc = word_in(header, layout.header_method)
        return Code(start, method_desc, parts, partial(word_in, header, layout.header_debug_info))

    def starts_in(self, section: Section) -> Iterator[int]:
        """Where the methods and stubs in the first part of a heap start."""
        count = min((section.end - section.map_base) // _BYTES_PER_ENTRY, _SEARCHED_ENTRIES[-1])
        entries = self._memory.take(section.nibble_map, 4 * count)
        for index in range(count):
            entry = u32_in(entries, 4 * index)
            for nibble in range(8 if entry and entry & 0xF <= 8 else 0):
                if start := _start_in(section, index, entry, nibble):
                    yield start

    def _section(self, address: int, inside: int) -> Section:
        memory, layout = self._memory, self._layout
        begin = memory.word(address + layout.section_begin)
        flags = memory.u32(address + layout.section_flags)
        section = Section(begin, memory.word(address + layout.section_end), flags)
        check(begin <= inside < section.end, "the range map")
        if flags & _CODE_HEAP:
            heap = memory.word(address + layout.section_heap)
            section.map_base = memory.word(heap + layout.heap_map_base)
            section.nibble_map = memory.word(heap + layout.heap_nibble_map)
            check(section.nibble_map and 0 < section.map_base < section.end, "a code heap")
        elif not flags & _STUB_LIST:
            section.module = memory.word(address + layout.section_module)
            check(section.module, "the range map")
        return section

    def _start_before(self, section: Section, address: int) -> int:
        """The nibble map marks each start. From .NET 10, an entry inside a method points to it."""
        last = (address - section.map_base) // _BYTES_PER_ENTRY
        for count in _SEARCHED_ENTRIES if last >= 0 else ():
            first = max(0, last + 1 - count)
            entries = self._memory.take(section.nibble_map + 4 * first, 4 * (last + 1 - first))
            for index in range(last, first - 1, -1):
                entry = u32_in(entries, 4 * (index - first))
                if entry & 0xF > 8:
                    return section.map_base + (entry & ~0xF) + 4 * ((entry & 0xF) - 9)
                for nibble in range(7 if entry else -1, -1, -1):
                    start = _start_in(section, index, entry, nibble)
                    if 0 < start <= address:
                        return start
        return 0


def _start_in(section: Section, index: int, entry: int, nibble: int) -> int:
    value = entry >> 28 - 4 * nibble & 0xF
    bucket = section.map_base + index * _BYTES_PER_ENTRY + nibble * _BYTES_PER_NIBBLE
    return bucket + 4 * (value - 1) if value else 0
