"""The offsets and type numbers of one build of V8, from its postmortem constants.

Those leave some fields out. Each of them is derived from a neighbour, and `functions` and `code`
check the type of what they find there.
"""

# Compiled with mypyc.

import re
from struct import pack
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import exported_symbols, find_symbols, own_symbols
from ebpfprof.native import i64

_PREFIX: Final = "v8dbg_"
_SYMBOLS: Final = re.compile(rb"v8dbg_\w{1,200}")
_VERSION: Final = ("_ZN2v88internal7Version6major_E", "_ZN2v88internal7Version6minor_E")
# The sizes of the first bytecodes (the prefixes and DebugBreak0 to 4), for each width of operands.
_SIZE_ROWS: Final = [b"\1" * 5 + bytes([1 + width * n for n in range(1, 5)]) for width in (1, 2, 4)]
_MAX_RODATA_BYTES: Final = 128 << 20
_PIECE_BYTES: Final = 256 << 10
_MAX_OFFSET: Final = 232
# What the readers and bpf/v8.h take for granted. A build that states another value is refused.
_FIXED: Final = {
    "TaggedSize": 8,
    "SmiShiftSize": 31,
    "HeapObjectTag": 1,
    "off_fp_context": -8,
    "off_fp_function": -16,
    "class_Map__instance_type": 12,
    "class_String__length": 12,
    "class_SeqOneByteString__chars": 16,
    "class_FixedArray__data": 16,
}


class LayoutError(Exception):
    """Its text says why the build cannot be read."""


def read_constants(elf: Elf) -> dict[str, int]:
    """Without the types at the ends of their names, which change from release to release."""
    table, constants = exported_symbols(elf) or own_symbols(elf), {}
    for name, (address, _) in (table.find_matching(_SYMBOLS) if table else {}).items():
        parts = name.removeprefix(_PREFIX).split("__")
        key = "__".join(parts[:2]) if parts[0].startswith("class_") else parts[0]
        constants[key] = int.from_bytes(elf.read_at(address, 4), "little", signed=True)
    return constants


def read_version(elf: Elf) -> tuple[int, int]:
    found = find_symbols(elf, _VERSION)
    major, minor = (elf.read_at(found[name][0], 4) if name in found else b"" for name in _VERSION)
    return int.from_bytes(major, "little"), int.from_bytes(minor, "little")


def read_bytecode_sizes(elf: Elf) -> bytes:
    """V8's table, found by its content: Node 24 and later do not export it."""
    section = elf.section(".rodata")
    if section is None:
        return b""
    for at in range(0, min(section.size, _MAX_RODATA_BYTES), _PIECE_BYTES):
        piece = elf.read(section.offset + at, min(_PIECE_BYTES + 1024, section.size - at))
        start = piece.find(_SIZE_ROWS[0])
        count = piece.find(_SIZE_ROWS[1], start, start + 512) - start
        table = piece[start : start + 3 * count]
        if (
            start >= 0
            and 0 < 3 * count == len(table)
            and table.startswith(_SIZE_ROWS[2], 2 * count)
        ):
            return table
    return b""


class Layout:
    def __init__(self, constants: dict[str, int], major: int) -> None:
        self._constants = constants
        if not constants:
            raise LayoutError("its V8 has no postmortem constants")
        for name, value in _FIXED.items():
            if constants.get(name, value) != value:
                raise LayoutError(f"its V8 has {_PREFIX}{name} = {constants[name]}")
        need, field = self._need, self._field
        self.bytecode_slot: i64 = need("off_fp_bytecode_array")
        self.offset_slot: i64 = need("off_fp_bytecode_offset")
        self.function_register = constants.get("JSFunctionRegister", -1)
        self.bytecode_register = constants.get("InterpreterBytecodeArrayRegister", -1)
        self.offset_register = constants.get("InterpreterBytecodeOffsetRegister", -1)
        self.wasm_marker: i64 = 2 * constants.get("frametype_WasmFrame", -1)
        self.wasm_import_marker: i64 = 2 * constants.get("frametype_WasmToJsFrame", -1)

        self.shared_type = need("type_SharedFunctionInfo")
        self.scope_type = need("type_ScopeInfo")
        self.script_type = need("type_Script")
        self.bytecode_type = need("type_BytecodeArray")
        self.code_type = need("type_Code")
        self.debug_info_type = need("type_DebugInfo")
        self.interpreter_data_type = need("type_InterpreterData")
        self.wasm_module_type = constants.get("type_WasmModuleObject", -2)
        self.wasm_instance_type = constants.get("type_WasmInstanceObject", -2)
        self.regexp_type = need("type_JSRegExp")
        self.regexp_data_type = constants.get("type_IrRegExpData", -2)
        self.first_nonstring_type = need("FirstNonstringType")
        self.byte_array_types = need("type_ByteArray"), constants.get("type_TrustedByteArray", -2)
        # Before V8 11, instructions follow the fields of their Code.
        self.stream_type = constants.get("type_InstructionStream", self.code_type)

        self.function_shared = field("JSFunction__shared")
        self.shared_scope = field("SharedFunctionInfo__name_or_scope_info")
        self.shared_script = field(
            "SharedFunctionInfo__script", "SharedFunctionInfo__script_or_debug_info"
        )
        self.shared_literal_id = field("SharedFunctionInfo__flags") + 4
        self.script_source = field("Script__source")
        self.script_name = field("Script__name")
        self.script_id = field("Script__line_ends") + 8
        self.script_functions = field("Script__eval_from_position") + 8
        # These count words after the map. The function's position came first from V8 12.6.
        self.scope_local_count = need("scopeinfo_idx_ncontextlocals")
        self.scope_first_local = need("scopeinfo_idx_first_vars")
        self.regexp_source = field("JSRegExp__source")
        self.regexp_data_source = constants.get("class_RegExpData__source", 0)

        self.bytecode_start = field("BytecodeArray__data")
        self.bytecode_positions = constants.get("class_BytecodeArray__wrapper", 24) + 8
        self.position_flag_bits = 2 if major >= 14 else 1  # until a table shows their number
        self.code_positions = self._code_positions()
        self.code_data = self.code_positions - 8  # deoptimization data, or a baseline's bytecode
        if self.stream_type == self.code_type or "class_Code__flags" in constants:
            self.code_start = field("Code__instruction_start")
            self.code_flags = field("Code__flags")
            self.code_size = field("Code__instruction_size")
        else:
            self.code_start = self.code_positions + 16
            self.code_flags = self.code_start + 8
            self.code_size = self.code_flags + 8
        self.kind_mask, self.kind_shift = need("CodeKindFieldMask"), need("CodeKindFieldShift")
        self.baseline_kind = need("CodeKindBaseline")  # higher kinds are optimized
        self.regexp_kind = 4 if major >= 14 else 3
        self.literals_index = constants.get("DeoptimizationDataLiteralArrayIndex", 2)
        self.inlinings_index = constants.get("DeoptimizationDataInliningPositionsIndex", 7)

    def for_bpf(self) -> bytes:
        """A `struct v8_layout`."""
        shared = self.function_shared, self.shared_script, self.shared_literal_id
        return pack("<5H", *shared, self.script_source, self.script_id)

    def _code_positions(self) -> int:
        constants = self._constants
        if "class_Code__source_position_table" in constants:
            return self._field("Code__source_position_table")
        if "class_Code__wrapper" in constants:
            return self._field("Code__wrapper") - 8
        return self._field("Code__instruction_size") - 16

    def _need(self, name: str) -> int:
        if name not in self._constants:
            raise LayoutError(f"its V8 has no constant {_PREFIX}{name}")
        return self._constants[name]

    def _field(self, *names: str) -> int:
        known = [name for name in names if f"class_{name}" in self._constants]
        offset = self._need(f"class_{(known or names)[0]}")
        if not 8 <= offset <= _MAX_OFFSET:
            raise LayoutError(f"its V8 has the field {known[0]} at offset {offset}")
        return offset
