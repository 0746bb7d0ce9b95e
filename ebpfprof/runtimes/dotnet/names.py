"""Spells the names of an assembly's types and methods, as the runtime's own tools do."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.profile.model import Function
from ebpfprof.runtimes.dotnet.memory import check
from ebpfprof.runtimes.dotnet.metadata import (
    METHOD_DEF,
    METHOD_POINTER,
    NESTED_CLASS,
    TYPE_DEF,
    TYPE_REF,
    Blob,
    Metadata,
)

# The elements of a signature.
_SIMPLE_TYPES: Final = {
    **dict(enumerate(["void", "bool", "char", "int8", "uint8", "int16", "uint16", "int32"], 1)),
    **dict(enumerate(["uint32", "int64", "uint64", "float32", "float64", "string"], 9)),
    0x16: "typedref",
    0x18: "native int",
    0x19: "native uint",
    0x1C: "object",
}
_SUFFIXES: Final = {0x0F: "*", 0x10: "&", 0x1D: "[]"}
_VARIABLES: Final = {0x13: "!", 0x1E: "!!"}  # of the type, and of the method
_NAMED_TYPES: Final = (0x11, 0x12)
_MODIFIERS: Final = (0x1F, 0x20)
_ARRAY: Final = 0x14
_INSTANTIATION: Final = 0x15
_FUNCTION_POINTER: Final = 0x1B
_IS_GENERIC: Final = 0x10

_NESTED_VISIBILITY: Final = 6  # one of these bits is set in the flags of a nested type
_MAX_DEPTH: Final = 32
_MAX_TYPES: Final = 4096
_MAX_NAME_LENGTH: Final = 1024


class Names:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._types: dict[int, str] = {}  # by row and table, coded as in a signature

    def has_method(self, type_row: int, row: int) -> bool:
        metadata = self._metadata
        types = metadata.count(TYPE_DEF)
        if not (0 < type_row <= types and 0 < row <= metadata.count(METHOD_DEF)):
            return False
        if metadata.count(METHOD_POINTER):  # a generated assembly's methods may be in any order
            row = metadata.find_row(METHOD_POINTER, row)
        is_before_next = type_row == types or row < metadata.cell(TYPE_DEF, type_row + 1, 5)
        return is_before_next and metadata.cell(TYPE_DEF, type_row, 5) <= row

    def function(self, type_row: int, row: int) -> Function:
        """The system name adds the parameters, which distinguish overloads."""
        metadata = self._metadata
        name = f"{self._type_name(type_row << 2, 0)}.{metadata.text(METHOD_DEF, row, 3)}"
        signature = Blob(metadata.blob(metadata.cell(METHOD_DEF, row, 4)))
        return Function(name, name + self._parameters(signature, 0))

    def _type_name(self, coded: int, depth: int) -> str:
        name = self._types.get(coded)
        if name is None:
            check(depth < _MAX_DEPTH, "a nested type")
            name = self._read_type_name(coded, depth)[:_MAX_NAME_LENGTH]
            if len(self._types) == _MAX_TYPES:
                self._types.clear()
            self._types[coded] = name
        return name

    def _read_type_name(self, coded: int, depth: int) -> str:
        metadata, row, outer = self._metadata, coded >> 2, 0
        if coded & 3 > 1:
            return "?"
        table = TYPE_REF if coded & 3 else TYPE_DEF
        first = metadata.cell(table, row, 0)
        if table == TYPE_REF and first & 3 == 3:  # its scope is another reference
            outer = first & ~3 | 1
        elif table == TYPE_DEF and first & _NESTED_VISIBILITY:
            outer = metadata.cell(NESTED_CLASS, metadata.find_row(NESTED_CLASS, row), 1) << 2
        name, space = metadata.text(table, row, 1), metadata.text(table, row, 2)
        name = f"{space}.{name}" if space else name
        return f"{self._type_name(outer, depth + 1)}+{name}" if outer else name

    def _parameters(self, signature: Blob, depth: int) -> str:
        if signature.byte() & _IS_GENERIC:
            signature.unsigned()
        count = signature.unsigned()
        self._type(signature, depth)  # the result's
        return f"({self._type_list(signature, count, depth)})"

    def _type_list(self, signature: Blob, count: int, depth: int) -> str:
        check(count <= _MAX_TYPES, "a signature")
        return ",".join([self._type(signature, depth) for _ in range(count)])[:_MAX_NAME_LENGTH]

    def _type(self, signature: Blob, depth: int) -> str:
        element, depth = signature.byte(), depth + 1
        check(depth < _MAX_DEPTH, "a signature")
        if element in _SIMPLE_TYPES:
            return _SIMPLE_TYPES[element]
        if element in _NAMED_TYPES:
            return self._type_name(signature.unsigned(), 0)
        if element in _SUFFIXES:
            return self._type(signature, depth) + _SUFFIXES[element]
        if element in _VARIABLES:
            return f"{_VARIABLES[element]}{signature.unsigned()}"
        if element == _INSTANTIATION:
            generic = self._type(signature, depth)
            return f"{generic}<{self._type_list(signature, signature.unsigned(), depth)}>"
        if element in _MODIFIERS:
            signature.unsigned()
            return self._type(signature, depth)
        if element == _FUNCTION_POINTER:
            return f"method *{self._parameters(signature, depth)}"
        check(element == _ARRAY, "a signature")
        item, rank = self._type(signature, depth), signature.unsigned()
        for _ in range(2):  # the sizes, and the lower bounds
            for _ in range(signature.unsigned()):
                signature.unsigned()
        return f"{item}[{',' * min(rank - 1, _MAX_DEPTH)}]"
