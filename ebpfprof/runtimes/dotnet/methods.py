"""Names a method's code: from its MethodDesc to its type, its module, and their metadata."""

# Compiled with mypyc.

from bisect import bisect_right
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.dotnet.code_map import Code
from ebpfprof.runtimes.dotnet.il_offsets import IlOffsets, read_il_offsets
from ebpfprof.runtimes.dotnet.layout import Layout
from ebpfprof.runtimes.dotnet.memory import Memory, check, u16_in, u32_in, word_in
from ebpfprof.runtimes.dotnet.modules import Modules
from ebpfprof.runtimes.dotnet.pdb import SequencePoints
from ebpfprof.runtimes.generated_names import stable_name

_KIND_MASK: Final = 7
_DYNAMIC: Final = 7  # a DynamicMethod, or a stub that the runtime has written in IL
_ALIGNMENT: Final = 8
_ROW_BITS: Final = 24
_TYPE_BYTES: Final = 64

# .NET 8's MethodTable. That of an instantiation may keep its module in an optional field.
_OLD_TYPE_ROW: Final = 10
_OLD_VIRTUAL_COUNT: Final = 12
_OLD_CANONICAL: Final = 40
_OLD_IS_NOT_CANONICAL: Final = 2
_OLD_OPTIONAL_FIELDS: Final = 48  # two are here, and the others follow the virtual table
_OLD_HAS_OWN_MODULE: Final = 0x10  # each lower flag stands for an optional field before it


class Method:
    """The name and the lines of one compilation."""

    def __init__(self, start: int, function: Function) -> None:
        self.start = start
        self.function = function
        self.is_named = True
        self.is_dynamic = False  # no metadata confirms its name
        self.points: SequencePoints | None = None
        self.il_offsets: IlOffsets | None = None

    def line_at(self, address: int) -> Line:
        function, points = self.function, self.points
        offset = self.il_offsets.at(address - self.start) if self.il_offsets else -1
        if points is None or offset < 0:
            return Line(function, 0)
        index = max(bisect_right(points.offsets, offset) - 1, 0)
        if points.files[index] != function.file:
            function = function._replace(file=points.files[index])
        return Line(function, points.lines[index])


class Methods:
    def __init__(self, memory: Memory, layout: Layout, modules: Modules) -> None:
        self._memory = memory
        self._layout = layout
        self._modules = modules

    def method_of(self, code: Code, is_collectible: bool) -> Method:
        memory, layout, address = self._memory, self._layout, code.method_desc
        fields = memory.take(address, max(layout.method_flags + 2, layout.method_chunk_index + 2))
        if u16_in(fields, layout.method_flags) & _KIND_MASK == _DYNAMIC:
            name = memory.text(memory.word(address + layout.dynamic_method_name))
            check(name.isprintable() and "\\x" not in name, "a dynamic method")
            name = stable_name(name)
            method = Method(code.start, Function(name, name))
            method.is_dynamic = True
            return method
        chunk_address = address - _ALIGNMENT * fields[layout.method_chunk_index] - layout.chunk_size
        chunk, bits = memory.take(chunk_address, layout.chunk_size), layout.token_remainder_bits
        row = u16_in(fields, layout.method_token) & (1 << bits) - 1
        row |= u16_in(chunk, layout.chunk_token) << bits & (1 << _ROW_BITS) - 1
        module_address, type_row = self._type_at(word_in(chunk, layout.chunk_type))
        module = self._modules.module_at(module_address, row, is_collectible)
        check(module.names.has_method(type_row, row), "a method's record")
        method = Method(code.start, module.names.function(type_row, row))
        if module.image is None:
            name, symbol = method.function.name, method.function.system_name
            method.function = Function(stable_name(name), stable_name(symbol))
        elif module.pdb is not None:
            try:
                self._add_lines(method, code, module.pdb.points_of(row))
            except BadFileError:  # the name holds without them
                return method
        return method

    def _add_lines(self, method: Method, code: Code, points: SequencePoints) -> None:
        if points.lines:
            name, symbol = method.function.name, method.function.system_name
            method.function = Function(name, symbol, points.files[0], points.lines[0])
            method.il_offsets = read_il_offsets(self._memory, code, self._layout.version)
            method.points = points

    def _type_at(self, address: int) -> tuple[int, int]:
        """The module that defines a type, and the type's row there."""
        memory, layout = self._memory, self._layout
        fields = memory.up_to(address, _TYPE_BYTES)
        if layout.module_base >= 0:
            return word_in(fields, layout.type_module), u32_in(fields, layout.type_flags) >> 8
        if (canonical := word_in(fields, _OLD_CANONICAL)) & 3 == _OLD_IS_NOT_CANONICAL:
            address = canonical & ~3
            fields = memory.up_to(address, _TYPE_BYTES)
        flags, offset = u16_in(fields, layout.type_flags), layout.type_module
        if flags & _OLD_HAS_OWN_MODULE:
            index = (flags & _OLD_HAS_OWN_MODULE - 1).bit_count()
            if index >= 2:
                index += (u16_in(fields, _OLD_VIRTUAL_COUNT) + 7) // 8
            offset = _OLD_OPTIONAL_FIELDS + 8 * index
        return memory.word(address + offset), u16_in(fields, _OLD_TYPE_ROW)
