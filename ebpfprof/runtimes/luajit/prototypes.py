"""A Lua function's prototype: its file, its lines, and the names by which it calls others.

A Lua function has no name of its own. Like LuaJIT's tracebacks, ebpfprof takes the name from the
caller's bytecode. That is the first function's name after a tail call, so a frame's name also says
where its function is defined.
"""

import os
import re
from contextlib import suppress
from struct import Struct, unpack_from

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.reader import Code, Memory

HEAD_BYTES = 104  # the bytecode follows

# type, instructions, constants, objects among them, size, file, first line, lines, and 3 tables
_HEAD = Struct("<9xB2xI16xQ8xI4xI4xQiiQQQ")
_FIXED_FIELDS = slice(64, HEAD_BYTES)  # of the head; the GC and the compiler change others
_TYPE_STRING, _TYPE_PROTOTYPE = 4, 7
_STRING = Struct("<9xB10xI")  # type, length
# As in bpf/luajit.h.
_MAX_STRING_BYTES = 256
_COPIED_OBJECTS, _COPIED_OBJECT_BYTES = 32, 64

_MAX_BYTES = 4 << 20
_PAGE_BYTES = 4096
_MAX_SEARCHED_PAGES = 64
_MAX_SEARCHED_INSTRUCTIONS = 1024
_PLAIN_CHUNK_NAME = re.compile(r"[\w./-]{1,60}")
_FIRST_VARIABLE_LETTER = 7  # a lower byte stands for a loop's hidden variable

# Opcodes.
_MOV, _UGET, _GGET, _TGETS, _CALLM, _CALL, _ITERC = 18, 45, 54, 57, 65, 66, 69
_ARITHMETIC = ("__add", "__sub", "__mul", "__div", "__mod")
_METAMETHODS = {
    **dict.fromkeys((0, 1), "__lt"),
    **dict.fromkeys((2, 3), "__le"),
    **dict.fromkeys(range(4, 12), "__eq"),
    **dict(enumerate(("__unm", "__len", *_ARITHMETIC * 3, "__pow", "__concat"), 20)),
    **dict.fromkeys((_GGET, 56, _TGETS, 58), "__index"),
    **dict.fromkeys((55, 60, 61, 62), "__newindex"),
    _ITERC: "iterator",
}


class Prototype(Code):
    """A position is the number of the instruction after the current one, or 0 if it is unknown."""

    def __init__(self, address: int, data: bytes, file: str) -> None:
        fields = _HEAD.unpack_from(data)
        self.address, self._data = address, data
        self.instructions, constants, self._objects = fields[1:4]
        self._constants = constants - address
        self._first_line, self._line_count = fields[6:8]
        self._lines, self._upvalues, self._variables = (at and at - address for at in fields[8:])
        self._copied_strings: dict[int, bytes] = {}  # by the constant's index
        super().__init__(Function("", "", file, max(self._first_line, 0)), len(data))

    def keep_strings(self, copies: Memory) -> None:
        """Keeps the short strings among the constants that BPF has copied."""
        for index in range(min(self._objects, _COPIED_OBJECTS)):
            data = copies.read(self._object(index, copies), _COPIED_OBJECT_BYTES)
            kind, length = _STRING.unpack_from(data) if data else (0, 0)
            if kind == _TYPE_STRING and _STRING.size + length <= len(data):
                self._copied_strings[index] = data[_STRING.size : _STRING.size + length]
        self.footprint += len(self._copied_strings) * 2 * _COPIED_OBJECT_BYTES

    def position_of(self, pc: int) -> int:
        """0 if the PC is not in this function."""
        position = (pc - self.address - HEAD_BYTES) // 4
        return position if 0 < position <= self.instructions else 0

    def line(self, position: int, called_as: str) -> Line:
        file, first = self.function.file, self._first_line
        if first < 0:  # a built-in function that is written in Lua
            return Line(Function(file, file), 0)
        if first:
            name = f"{called_as or 'function'} ({os.path.basename(file)}:{first})"
        else:  # stripped bytecode has no lines
            name = "main chunk" if self._lines else called_as or "function"
            name += f" ({os.path.basename(file)})"
        return Line(Function(name, name, file, first), self._line_number(position))

    def callee_name(self, position: int, live: Memory) -> str:
        """The name by which the current instruction calls a function, or "" if it has none."""
        if not 1 < position <= self.instructions or len(self._data) == HEAD_BYTES:
            return ""
        opcode, slot, _ = self._instruction(position - 1)
        if opcode not in (_CALL, _CALLM):
            return _METAMETHODS.get(opcode, "")
        # The arguments use higher slots, so the last instruction with this slot has loaded it.
        for index in range(position - 2, max(position - _MAX_SEARCHED_INSTRUCTIONS, 0), -1):
            opcode, target, operand = self._instruction(index)
            if target != slot:
                continue
            with suppress(IndexError, BadFileError):
                if opcode == _MOV:
                    return self._variable_name(operand, index)
                if opcode == _UGET and self._upvalues:
                    return _text(self._data[self._upvalues :].split(b"\0", operand + 1)[operand])
                if opcode in (_GGET, _TGETS):
                    return self._constant(operand if opcode == _GGET else operand & 0xFF, live)
            break
        return ""

    def _instruction(self, index: int) -> tuple[int, int, int]:
        opcode, slot, operand = unpack_from("<BBH", self._data, HEAD_BYTES + 4 * index)
        return opcode, slot, operand

    def _line_number(self, position: int) -> int:
        if not (self._lines and 1 < position <= self.instructions):
            return self.function.start_line if position == 1 else 0
        size = 1 if self._line_count < 1 << 8 else 2 if self._line_count < 1 << 16 else 4
        at = self._lines + size * (position - 2)
        entry = self._data[at : at + size]
        return int(self._first_line + int.from_bytes(entry, "little")) & 0x7FFFFFFF if entry else 0

    def _variable_name(self, slot: int, index: int) -> str:
        """The variables that are live at an instruction have the slots, in order."""
        reader, start = ByteReader(self._data, self._variables), 0
        while self._variables and (first := reader.byte()):
            name = bytes([first]) + reader.string() if first >= _FIRST_VARIABLE_LETTER else b""
            start += int(reader.uleb())
            length = int(reader.uleb())
            if start <= index < start + length:
                if slot == 0:
                    return _text(name)
                slot -= 1
        return ""

    def _object(self, index: int, memory: Memory) -> int:
        """The address of a constant, or 0."""
        at = self._constants - 8 * (index + 1)
        return memory.word_in(self._data, at) if index < self._objects and at >= HEAD_BYTES else 0

    def _constant(self, index: int, live: Memory) -> str:
        """A string that BPF has not copied is unchanged as long as the prototype exists."""
        if index in self._copied_strings:
            return _text(self._copied_strings[index])
        name = _string(live, self._object(index, live))
        head = live.read(self.address, HEAD_BYTES)
        return name if name and head[_FIXED_FIELDS] == self._data[_FIXED_FIELDS] else ""


def read_prototype(memory: Memory, address: int) -> Prototype | None:
    """None if it cannot be read, or is not a prototype."""
    head = memory.read(address, HEAD_BYTES)
    if not (head and _is_prototype(head, address)):
        return None
    size, file_address = _HEAD.unpack(head)[4:6]
    chunk_name = _string(memory, file_address)
    if chunk_name is None:
        return None
    # BPF copies only the head of a large one.
    data = memory.read(address, size) or memory.live().read(address, size)
    is_same = data[_FIXED_FIELDS] == head[_FIXED_FIELDS]
    found = Prototype(address, head + data[HEAD_BYTES:] if is_same else head, _file_of(chunk_name))
    if not memory.is_live():
        found.keep_strings(memory)
    return found


def find_prototype(live: Memory, pc: int) -> Prototype | None:
    """Searches backward from an address in the bytecode."""
    data, start = b"", pc & -8
    for _ in range(_MAX_SEARCHED_PAGES):
        size = (start - 1) % _PAGE_BYTES + 1
        start -= size
        page = live.read(start, size)
        if not page:
            break
        data = page + data[:HEAD_BYTES]
        for at in range(len(data) - HEAD_BYTES & -8, -1, -8):
            if data[at + 9] == _TYPE_PROTOTYPE and _is_prototype(data[at:], start + at):
                found = read_prototype(live, start + at)
                return found if found and found.position_of(pc) else None
    return None


def _is_prototype(head: bytes, address: int) -> bool:
    kind, instructions, constants, _, size, _, _, _, *tables = _HEAD.unpack_from(head)
    end = HEAD_BYTES + 4 * instructions
    return bool(
        kind == _TYPE_PROTOTYPE
        and end <= constants - address <= size <= _MAX_BYTES
        and all(not at or end <= at - address <= size for at in tables)
    )


def _string(memory: Memory, address: int) -> str | None:
    head = memory.read(address, _STRING.size)
    kind, length = _STRING.unpack(head) if head else (0, 0)
    text = memory.read(address + _STRING.size, min(length, _MAX_STRING_BYTES))
    return _text(text) if kind == _TYPE_STRING and (text or not length) else None


def _file_of(chunk_name: str) -> str:
    """The name of a chunk that was loaded from a string can be its source, which is not shown."""
    if chunk_name.startswith(("@", "=")):
        return chunk_name[1:]
    return chunk_name if _PLAIN_CHUNK_NAME.fullmatch(chunk_name) else "[string]"


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
