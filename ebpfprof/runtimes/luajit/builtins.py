"""Names the built-in functions. Their numbers differ between builds.

Each library has a table in the file from which LuaJIT registers it: the number of its first
function, two more bytes, and then instructions.
"""

from collections.abc import Iterator
from contextlib import suppress

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader

_HEAD_BYTES = 3
_FIRST_INSTRUCTIONS = {
    b"\x46assert": "",
    b"\x06status\x07running": "coroutine.",
    b"\x43abs\x85floor": "math.",
    b"\xf9\x03len": "string.",
    b"\x44byte\x44char": "string.",
    b"\xf9\x08foreachi": "table.",
    b"\x05close\x04read\x05write": "file:",
    b"\xfc\x02\xc0\xfa\x04open": "io.",
    b"\x07execute\x06remove": "os.",
    b"\x0bgetregistry": "debug.",
    b"\x02on\x03off": "jit.",
    b"\x45tobit": "bit.",
    b"\x04cdef\x03new": "ffi.",
    b"\x07__index\x0a__newindex\x04__eq": "cdata:",
    b"\x07__index\x0a__newindex\x04__gc": "clib:",
    b"\x04free\x05reset": "buffer:",
}
# The functions that these return have no name, and come just before them.
_RETURNED_BY = ("ipairs", "string.gmatch", "coroutine.wrap")

_LENGTH_MASK, _STRING = 0x3F, 0xC0
_LUA_FUNCTION, _SKIP_NUMBER, _END = 0xF9, 0xFE, 0xFF
_OPERAND_BYTES = {0xFA: 0, 0xFB: 8, 0xFC: 1, 0xFD: 0}
_FIRST_STRING_TYPE = 5
_MAX_INSTRUCTIONS = 256


def builtin_names(data: bytes) -> dict[int, str]:
    """`data` is the file's constant data."""
    names: dict[int, str] = {}
    for start, prefix in _FIRST_INSTRUCTIONS.items():
        at = data.find(start)
        if at < _HEAD_BYTES or (start.startswith(b"\x44") and b"\xf9\x03len" in data):
            continue
        with suppress(IndexError, ValueError, BadFileError):
            listed = list(enumerate(_function_names(data, at), data[at - _HEAD_BYTES]))
            names |= {number: prefix + name for number, name in listed if name}
    for number, name in list(names.items()):
        if name in _RETURNED_BY:
            names.setdefault(number - 1, f"[function of {name}]")
    return names


def _function_names(data: bytes, at: int) -> Iterator[str]:
    for _ in range(_MAX_INSTRUCTIONS):
        instruction, at = data[at], at + 1
        if instruction == _END:
            return
        if instruction == _SKIP_NUMBER:
            yield ""
        elif instruction == _LUA_FUNCTION:
            at = _end_of_bytecode(data, at + 1 + data[at])
        elif instruction in _OPERAND_BYTES:
            at += _OPERAND_BYTES[instruction]
        else:
            end = at + (instruction & _LENGTH_MASK)
            if instruction < _STRING:
                yield data[at:end].decode("ascii")
            at = end
    raise ValueError("the table has no end")


def _end_of_bytecode(data: bytes, at: int) -> int:
    """Skips a dumped prototype, whose constants are strings and numbers."""
    reader = ByteReader(data, at + 3)
    upvalues, strings, numbers = reader.byte(), reader.uleb(), reader.uleb()
    reader.skip(4 * (reader.uleb() & 0xFFFFFFFF) + 2 * upvalues)
    for _ in range(strings):
        reader.skip(max(reader.uleb() - _FIRST_STRING_TYPE, 0))
    for _ in range(numbers):
        if reader.uleb() & 1:  # a double
            reader.uleb()
    return int(reader.position())
