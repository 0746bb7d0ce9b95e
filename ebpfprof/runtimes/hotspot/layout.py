"""The offsets of the JVM's structures, from the tables that libjvm.so exports for debuggers."""

# Compiled with mypyc.

from collections.abc import Iterator
from typing import Final

from ebpfprof.runtimes.hotspot.memory import PAGE_BYTES, JvmMemory, signed, unsigned

VERSIONS: Final = (17, 21, 25)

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


class VmLayout:
    """All that depends on the JDK's version. Raises KeyError if a field is not exported.

    Attributes are offsets, except those that end in `_at`, which are link addresses.
    """

    def __init__(self, structs: VmStructs, version: int) -> None:
        offset, static, size = structs.offsets, structs.statics, structs.sizes
        # From JDK 25, a blob has offsets instead of addresses, and its debug records are separate.
        self.is_compact = version >= 25
        # From JDK 21, compressed numbers avoid the zero byte.
        self.lowest_byte = 1 if version >= 21 else 0

        self.code_low_at = static["CodeCache::_low_bound"]
        self.code_high_at = static["CodeCache::_high_bound"]
        self.code_heaps_at = static["CodeCache::_heaps"]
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

        self.array_length = offset["GrowableArrayBase::_len"]
        self.array_data = offset["GrowableArray<int>::_data"]
        self.heap_low = offset["CodeHeap::_memory"] + offset["VirtualSpace::_low_boundary"]
        self.heap_high = offset["CodeHeap::_memory"] + offset["VirtualSpace::_high_boundary"]
        self.heap_map = offset["CodeHeap::_segmap"] + offset["VirtualSpace::_low_boundary"]
        self.heap_shift = offset["CodeHeap::_log2_segment_size"]
        # These two are not exported. They are only compared with their earlier values.
        self.heap_free_list = self.heap_shift + 16
        self.heap_method_count = self.heap_shift + 72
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
        self.oop_map_count = offset["ImmutableOopMapSet::_count"]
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
        self.metadata_size = self.relocation_size = self.records = self.records_size = 0
        self.descriptors_end = 0
        if self.is_compact:
            self.method = offset["nmethod::_method"]
            self.code = offset["CodeBlob::_code_offset"]
            self.entry = offset["nmethod::_verified_entry_offset"]
            self.deopt_handler = offset["nmethod::_deopt_handler_offset"]
            self.handle_deopt_handler = offset["nmethod::_deopt_mh_handler_offset"]
            self.scopes = offset["nmethod::_scopes_data_offset"]
            self.metadata = offset["CodeBlob::_mutable_data"]
            self.metadata_size = offset["CodeBlob::_mutable_data_size"]
            self.relocation_size = offset["CodeBlob::_relocation_size"]
            self.records = offset["nmethod::_immutable_data"]
            self.records_size = offset["nmethod::_immutable_data_size"]
        else:
            self.method = offset["CompiledMethod::_method"]
            self.code = offset["CodeBlob::_code_begin"]
            self.entry = offset["nmethod::_verified_entry_point"]
            self.deopt_handler = offset["CompiledMethod::_deopt_handler_begin"]
            self.handle_deopt_handler = offset["CompiledMethod::_deopt_mh_handler_begin"]
            self.scopes = offset["CompiledMethod::_scopes_data_begin"]
            self.metadata = offset["nmethod::_metadata_offset"]
            self.descriptors_end = offset["nmethod::_dependencies_offset"]

        self.method_body = offset["Method::_constMethod"]
        self.body_bytes = size["ConstMethod"]
        self.body_words = offset["ConstMethod::_constMethod_size"]
        self.body_pool = offset["ConstMethod::_constants"]
        self.body_flags = offset["ConstMethod::_flags" + ("._flags" if version >= 21 else "")]
        self.body_code_size = offset["ConstMethod::_code_size"]
        self.body_name = offset["ConstMethod::_name_index"]
        self.body_signature = offset["ConstMethod::_signature_index"]
        self.pool_bytes = size["ConstantPool"]
        self.pool_class = offset["ConstantPool::_pool_holder"]
        self.pool_file = offset["ConstantPool::_source_file_name_index"]
        self.class_name = offset["Klass::_name"]
        self.symbol_length = offset["Symbol::_length"]
        self.symbol_text = offset["Symbol::_body"]
