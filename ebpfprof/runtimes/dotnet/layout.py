"""Where CoreCLR keeps what is read of it.

From .NET 9 the runtime exports a contract descriptor: JSON with the offsets of its own fields.
What that leaves out is as in .NET 8. Each use checks what it finds.
"""

import json
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from ebpfprof.binary.elf import BadFileError
from ebpfprof.runtimes.dotnet.memory import Memory

DESCRIPTOR_SYMBOL = "DotNetRuntimeContractDescriptor"
DAC_TABLE_SYMBOL = "g_dacTable"  # the addresses of globals, for debuggers

_DESCRIPTOR = struct.Struct("<8s4xIQI4xQ")  # magic, the JSON's size and address, and the pointers
_MAGIC = b"DNCCDAC\0"
_MAX_JSON_BYTES = 1 << 20
_MAX_OFFSET = 1 << 13


class Build(NamedTuple):
    """The runtime in one process. An address is 0 if the file lacks the symbol."""

    version: int
    descriptor: int
    dac_table: int
    path: str = ""
    code_end: int = 0  # the offset at which the file's own code ends


class Layout:
    """Offsets, named after their types and fields. -1 means that the runtime does not say."""

    def __init__(self, memory: Memory, build: Build) -> None:
        self.version = build.version
        self._types: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}
        self._pointers = 0
        if build.descriptor:
            self._read_descriptor(memory, build.descriptor)
        self.range_map = memory.word(
            self._pointer_slot("ExecutionManagerCodeRangeMapAddress") or build.dac_table
        )
        offset = self._offset
        self.fragment_next = offset("RangeSectionFragment", "Next", 0)
        self.fragment_begin = offset("RangeSectionFragment", "RangeBegin", 8)
        self.fragment_end = offset("RangeSectionFragment", "RangeEndOpen", 16)
        self.fragment_section = offset("RangeSectionFragment", "RangeSection", 24)
        self.section_begin = offset("RangeSection", "RangeBegin", 0)
        self.section_end = offset("RangeSection", "RangeEndOpen", 8)
        self.section_flags = offset("RangeSection", "Flags", 16)
        self.section_module = offset("RangeSection", "R2RModule", 32)
        self.section_heap = offset("RangeSection", "HeapList", 40)
        self.heap_map_base = offset("CodeHeapListNode", "MapBase", 32)
        self.heap_nibble_map = offset("CodeHeapListNode", "HeaderMap", 40)
        self.header_debug_info = offset("RealCodeHeader", "DebugInfo", 0)
        self.header_method = offset("RealCodeHeader", "MethodDesc", 24)
        self.header_function_count = offset("RealCodeHeader", "NumUnwindInfos", 32)
        self.header_functions = offset("RealCodeHeader", "UnwindInfos", 36)

        self.method_token = offset("MethodDesc", "Flags3AndTokenRemainder", 0)
        self.method_chunk_index = offset("MethodDesc", "ChunkIndex", 2)
        self.method_flags = offset("MethodDesc", "Flags", 6)
        self.dynamic_method_name = offset("DynamicMethodDesc", "MethodName", 24)
        self.chunk_size = offset("MethodDescChunk", "!", 24)
        self.chunk_type = offset("MethodDescChunk", "MethodTable", 0)
        self.chunk_token = offset("MethodDescChunk", "FlagsAndTokenRange", 18)
        self.token_remainder_bits = self._number("MethodDescTokenRemainderBitCount", 12)
        self.type_flags = offset("MethodTable", "MTFlags2", 8)
        self.type_module = offset("MethodTable", "Module", 24)

        self.module_base = offset("Module", "Base", -1)
        self.module_path = offset("Module", "Path", -1)
        self.module_dynamic_metadata = offset("Module", "DynamicMetadata", -1)
        self.module_ready_to_run = offset("Module", "ReadyToRunInfo", -1)
        self.ready_to_run_header = offset("ReadyToRunInfo", "ReadyToRunHeader", 16)
        self.ready_to_run_composite = offset("ReadyToRunInfo", "CompositeInfo", 40)
        entry_points = offset("ReadyToRunInfo", "EntryPointToMethodDescMap", -1)
        self.ready_to_run_buckets = (
            -1 if entry_points < 0 else entry_points + offset("HashMap", "Buckets", 16)
        )

    def _read_descriptor(self, memory: Memory, address: int) -> None:
        magic, size, text, _, self._pointers = _DESCRIPTOR.unpack(
            memory.take(address, _DESCRIPTOR.size)
        )
        if magic == _MAGIC and size <= _MAX_JSON_BYTES:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                content = json.loads(memory.take(text, size))
                self._types, self._globals = dict(content["types"]), dict(content["globals"])
                return
        raise BadFileError("its contract descriptor has an unknown layout")

    def _offset(self, kind: str, field: str, usual: int) -> int:
        """A field is given as its offset, or as its offset and type."""
        fields = self._types.get(kind)
        value = _first(fields.get(field)) if isinstance(fields, dict) else None
        return value if type(value) is int and 0 <= value < _MAX_OFFSET else usual

    def _number(self, name: str, usual: int) -> int:
        with suppress(ValueError):
            if 0 < (number := int(str(_first(self._globals.get(name))), 0)) <= 16:
                return number
        return usual

    def _pointer_slot(self, name: str) -> int:
        """A global's address is given as its index in the descriptor's pointers."""
        index = _first(_first(self._globals.get(name)))
        return self._pointers + 8 * index if type(index) is int else 0


def _first(value: object) -> object:
    return value[0] if isinstance(value, list) and value else value
