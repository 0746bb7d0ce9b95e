"""Links a program that bcc has compiled with the functions that it calls.

bcc compiles each function as a program of its own, and a call as that of a helper with a made-up
number (bpf/loader.h). The verifier checks a function only once if BTF says that it is global.
"""

import os
from struct import Struct, pack

from ebpfprof.linux import bpf

_INSTRUCTION = Struct("=BBhi")  # opcode, registers, offset, immediate
_CALL = 0x85
_TO_A_FUNCTION = 1 << 4  # as the source register

_INT, _FUNCTION, _PROTOTYPE = 1 << 24, 12 << 24, 13 << 24
_IS_GLOBAL = 1
_NAMES = b"\0int\0function\0program\0"
# Each type is the offset of its name, its kind and count, and its size or type. Then its own data.
_TYPES = (
    (1, _INT, 4, 32),
    (0, _PROTOTYPE | 1, 1, 5, 1),
    (5, _FUNCTION | _IS_GLOBAL, 2),
    (0, _PROTOTYPE, 1),
    (14, _FUNCTION, 4),
)
_FUNCTION_TYPE, _PROGRAM_TYPE = 3, 5


def load_linked(
    name: str, kind: int, program: bytes, functions: dict[int, bytes], attach_type: int
) -> int:
    """`functions` are by the numbers of their helpers. Returns the program's descriptor."""
    code, starts = _link(program, functions)
    table = pack("=II", 0, _PROGRAM_TYPE)
    table += b"".join(pack("=II", start, _FUNCTION_TYPE) for start in starts)
    types = bpf.load_types(_btf())
    try:
        return bpf.load_program(name, kind, code, attach_type, types, table)
    finally:
        os.close(types)


def _link(program: bytes, functions: dict[int, bytes]) -> tuple[bytes, list[int]]:
    """Appends only the functions that are called, since the verifier refuses any other."""
    instructions, starts = list(_INSTRUCTION.iter_unpack(program)), dict[int, int]()
    for index, (opcode, _, _, number) in enumerate(instructions):  # it grows meanwhile
        if opcode == _CALL and number in functions:
            if number not in starts:
                starts[number] = len(instructions)
                instructions += _INSTRUCTION.iter_unpack(functions[number])
            instructions[index] = _CALL, _TO_A_FUNCTION, 0, starts[number] - index - 1
    return b"".join(_INSTRUCTION.pack(*each) for each in instructions), list(starts.values())


def _btf() -> bytes:
    types = b"".join(pack(f"={len(words)}I", *words) for words in _TYPES)
    return pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(_NAMES)) + types + _NAMES
