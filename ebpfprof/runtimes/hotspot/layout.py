"""The offsets of the JVM's structures, from the tables that libjvm.so exports for debuggers."""

# Compiled with mypyc.

from collections.abc import Iterator
from typing import Final

from ebpfprof.runtimes.hotspot.memory import PAGE_BYTES, JvmMemory, signed, unsigned

_STRUCTS: Final = "gHotSpotVMStructs"
_TYPES: Final = "gHotSpotVMTypes"
_STRUCT: Final = "gHotSpotVMStructEntry"
_TYPE: Final = "gHotSpotVMTypeEntry"
_STRUCT_COLUMNS: Final = ("TypeName", "FieldName", "IsStatic", "Offset", "Address")
_TYPE_COLUMNS: Final = ("TypeName", "Size")
VM_STRUCTS_SYMBOLS: Final[tuple[str, ...]] = (
    _STRUCTS,
    _TYPES,
    f"{_STRUCT}ArrayStride",
    f"{_TYPE}ArrayStride",
    *(f"{_STRUCT}{column}Offset" for column in _STRUCT_COLUMNS),
    *(f"{_TYPE}{column}Offset" for column in _TYPE_COLUMNS),
)

_MAX_ROWS: Final = 8192
_MAX_ROW_BYTES: Final = 256
_ROWS_PER_READ: Final = 64
_MAX_OFFSET: Final = 1 << 16
_COUNTED_HEAP_BYTES: Final = 88  # from a CodeHeap's shift to its end, from JDK 11 to at least 28
_OBJECT_CLASS: Final = (
    "vmClasses::_klasses[static_cast<int>(vmClassID::Object_klass_knum)]",
    "SystemDictionary::_well_known_klasses[SystemDictionary::Object_klass_knum]",
)

ABSENT: Final = -1


class VmStructs:
    """The exported tables. Names have the form `Type::field`."""

    def __init__(self, memory: JvmMemory, symbols: dict[str, int], load_bias: int) -> None:
        self.offsets: dict[str, int] = {}
        self.statics: dict[str, int] = {}  # link addresses, so that other processes can use them
        self.sizes: dict[str, int] = {}
        self._memory = memory
        self._values = {name: memory.word(address + load_bias) for name, address in symbols.items()}
        self._pages: dict[int, bytes] = {}
        self.is_complete = True

        kind, field, is_static, offset, address = self._columns(_STRUCT, _STRUCT_COLUMNS)
        for row in self._rows(_STRUCTS, _STRUCT, kind):
            name = f"{self._text(unsigned(row, kind, 8))}::{self._text(unsigned(row, field, 8))}"
            if signed(row, is_static, 4):
                self.statics[name] = unsigned(row, address, 8) - load_bias
            elif unsigned(row, offset, 8) < _MAX_OFFSET:
                self.offsets[name] = unsigned(row, offset, 8)
        kind, size = self._columns(_TYPE, _TYPE_COLUMNS)
        for row in self._rows(_TYPES, _TYPE, kind):
            if unsigned(row, size, 8) < _MAX_OFFSET:
                self.sizes[self._text(unsigned(row, kind, 8))] = unsigned(row, size, 8)

    def _columns(self, entry: str, names: tuple[str, ...]) -> list[int]:
        return [self._values[f"{entry}{name}Offset"] for name in names]

    def _rows(self, table: str, entry: str, name_column: int) -> Iterator[bytes]:
        """A row without a name ends the table."""
        start, stride = self._values[table], self._values[f"{entry}ArrayStride"]
        rows = b""
        for index in range(_MAX_ROWS if 0 < stride <= _MAX_ROW_BYTES else 0):
            if len(rows) < stride:
                rows = self._memory.read_some(start + index * stride, _ROWS_PER_READ * stride)
            row, rows = rows[:stride], rows[stride:]
            if len(row) < stride:
                break
            if not unsigned(row, name_column, 8):
                self.is_complete &= index > 0
                return
            yield row
        self.is_complete = False

    def _text(self, address: int) -> str:
        """The names are close together, so whole pages are read and cached."""
        number, start = divmod(address, PAGE_BYTES)
        if number not in self._pages:
            self._pages[number] = self._memory.read(number * PAGE_BYTES, PAGE_BYTES)
        page = self._pages[number]
        end = page.find(0, start)
        text = page[start:end].decode("latin-1") if end >= 0 else self._memory.text(address)
        self.is_complete &= bool(text)
        return text


class BlobAddress:
    """A field that locates a part of a blob, by its address or by its offset from the blob."""

    def __init__(self, structs: VmStructs, address_name: str, *offset_names: str) -> None:
        self._is_address = address_name in structs.offsets
        self._field = _first_of(structs.offsets, address_name, *offset_names)

    def read(self, start: int, header: bytes) -> int:
        if self._is_address:
            return unsigned(header, self._field, 8)
        return start + signed(header, self._field, 4)


def _first_of(table: dict[str, int], *names: str) -> int:
    """For a field that has had several names."""
    for name in names:
        if name in table:
            return table[name]
    raise KeyError(" or ".join(names))


class VmLayout:
    """All that differs between JDKs. Raises KeyError if a field is not exported.

    Attributes are offsets, except those that end in `_at`, which are link addresses. Which fields
    are exported decides how the JVM is read. `checks` then compares the result with a live JVM.
    """

    def __init__(self, structs: VmStructs, version: int) -> None:
        offset, static, size = structs.offsets, structs.statics, structs.sizes
        # From JDK 20, compressed numbers avoid the zero byte. The tables do not show this.
        self.lowest_byte = 1 if version >= 20 else 0
        # JDK 8 has one code heap. During a full collection, its interpreted frames hold the index
        # of their bytecode, not its address.
        self.has_one_heap = "CodeCache::_heap" in static

        self.code_heaps_at = _first_of(static, "CodeCache::_heaps", "CodeCache::_heap")
        self.object_class_at = _first_of(static, *_OBJECT_CLASS)
        self.thread_count_at = static["Threads::_number_of_threads"]
        self.interpreter_at = static["AbstractInterpreter::_code"]
        self.call_stub_return_at = static["StubRoutines::_call_stub_return_address"]
        self.newest_loader_at = static["ClassLoaderDataGraph::_head"]
        self.object_heap_at = static["Universe::_collectedHeap"]
        self.full_collections = offset["CollectedHeap::_total_collections"] + 4  # not exported

        self.counters_at = static["PerfMemory::_start"]
        self.counters_end_at = static["PerfMemory::_top"]
        self.first_counter = offset["PerfDataPrologue::entry_offset"]
        self.counter_length = offset["PerfDataEntry::entry_length"]
        self.counter_name = offset["PerfDataEntry::name_offset"]
        self.counter_value = offset["PerfDataEntry::data_offset"]

        self.array_length = _first_of(
            offset, "GrowableArrayBase::_len", "GenericGrowableArray::_len"
        )
        self.array_data = offset["GrowableArray<int>::_data"]
        self.heap_low = offset["CodeHeap::_memory"] + offset["VirtualSpace::_low_boundary"]
        self.heap_high = offset["CodeHeap::_memory"] + offset["VirtualSpace::_high_boundary"]
        self.heap_map = offset["CodeHeap::_segmap"] + offset["VirtualSpace::_low_boundary"]
        self.heap_shift = offset["CodeHeap::_log2_segment_size"]
        # The next are not exported. They are only compared with their earlier values.
        self.heap_free_list = self.heap_shift + 16
        self.heap_bytes = size["CodeHeap"]
        is_counted = self.heap_bytes - self.heap_shift == _COUNTED_HEAP_BYTES
        self.heap_method_count = self.heap_shift + 72 if is_counted else ABSENT
        self.block_bytes = size["HeapBlock"]
        self.block_is_used = offset["HeapBlock::Header::_used"]

        self.queue_buffer = offset["StubQueue::_stub_buffer"]
        self.queue_end = offset["StubQueue::_queue_end"]
        self.queue_limit = offset["StubQueue::_buffer_limit"]  # lowered once it is generated
        self.codelet_size = offset["InterpreterCodelet::_size"]
        self.codelet_description = offset["InterpreterCodelet::_description"]
        self.codelet_bytecode = offset["InterpreterCodelet::_bytecode"]

        self.blob_name = offset["CodeBlob::_name"]
        self.blob_size = offset["CodeBlob::_size"]
        self.frame_words = offset["CodeBlob::_frame_size"]
        self.oop_maps = offset["CodeBlob::_oop_maps"]
        self.oop_map_count = _first_of(offset, "ImmutableOopMapSet::_count", "OopMapSet::_om_count")
        self.nmethod_bytes = size["nmethod"]
        self.compile_id = offset["nmethod::_compile_id"]
        self.stubs = offset["nmethod::_stub_offset"]
        self.exception_handler = offset["nmethod::_exception_offset"]
        self.original_pc = offset["nmethod::_orig_pc_offset"]
        self.osr_entry = offset["nmethod::_osr_entry_point"]
        self.descriptors = offset["nmethod::_scopes_pcs_offset"]
        self.descriptor_bytes = size["PcDesc"]
        self.descriptor_pc = offset["PcDesc::_pc_offset"]
        self.descriptor_scope = offset["PcDesc::_scope_decode_offset"]
        self.method = _first_of(offset, "nmethod::_method", "CompiledMethod::_method")
        self.code = BlobAddress(structs, "CodeBlob::_code_begin", "CodeBlob::_code_offset")
        self.has_entry_offset = "nmethod::_verified_entry_offset" in offset  # from the code
        self.entry = _first_of(
            offset, "nmethod::_verified_entry_offset", "nmethod::_verified_entry_point"
        )
        self.deopt_handler = BlobAddress(
            structs,
            "CompiledMethod::_deopt_handler_begin",
            "nmethod::_deopt_handler_entry_offset",
            "nmethod::_deopt_handler_offset",
            "nmethod::_deoptimize_offset",
        )
        # Up to JDK 25, a call of a method handle has its own.
        names = (
            "CompiledMethod::_deopt_mh_handler_begin",
            "nmethod::_deopt_mh_handler_offset",
            "nmethod::_deoptimize_mh_offset",
        )
        has_own = any(name in offset for name in names)
        self.handle_deopt_handler = BlobAddress(structs, *names) if has_own else self.deopt_handler

        # From JDK 23 the descriptors and scopes are outside the blob, and from 25 the metadata.
        self.scopes = BlobAddress(
            structs, "CompiledMethod::_scopes_data_begin", "nmethod::_scopes_data_offset"
        )
        self.records = offset.get("nmethod::_immutable_data", ABSENT)
        self.records_end = offset[
            "nmethod::_dependencies_offset"
            if self.records == ABSENT
            else "nmethod::_immutable_data_size"
        ]
        self.blob_data = offset["CodeBlob::_data_offset"]
        self.metadata = _first_of(offset, "CodeBlob::_mutable_data", "nmethod::_metadata_offset")
        self.metadata_size = self.relocation_size = ABSENT
        if "CodeBlob::_mutable_data" in offset:
            self.metadata_size = offset["CodeBlob::_mutable_data_size"]
            self.relocation_size = offset["CodeBlob::_relocation_size"]

        self.method_body = offset["Method::_constMethod"]
        self.body_bytes = size["ConstMethod"]
        self.body_words = offset["ConstMethod::_constMethod_size"]
        self.body_pool = offset["ConstMethod::_constants"]
        self.body_flags = _first_of(offset, "ConstMethod::_flags._flags", "ConstMethod::_flags")
        self.body_code_size = offset["ConstMethod::_code_size"]
        self.body_name = offset["ConstMethod::_name_index"]
        self.body_signature = offset["ConstMethod::_signature_index"]
        self.pool_bytes = size["ConstantPool"]
        self.pool_class = offset["ConstantPool::_pool_holder"]
        # The index of a class's file name is in its pool from JDK 15, and before that in the class.
        self.is_file_in_pool = "ConstantPool::_source_file_name_index" in offset
        self.file_index = _first_of(
            offset,
            "ConstantPool::_source_file_name_index",
            "InstanceKlass::_source_file_name_index",
        )
        self.class_methods = offset["InstanceKlass::_methods"]
        self.first_method = offset["Array<Method*>::_data"]
        self.class_name = offset["Klass::_name"]
        self.symbol_length = offset["Symbol::_length"]
        self.symbol_text = offset["Symbol::_body"]
