"""The code of BEAM's JIT for arm64. Erlang's stack has its own register, and SP stays native."""

# Compiled with mypyc.

import re
from struct import iter_unpack
from typing import Final

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.instructions.effects import signed
from ebpfprof.runtimes.beam.machine import (
    RETURN_ADDRESS_IN_REGISTER,
    FrameSizes,
    Machine,
    ProcessMain,
)

# stp x29, x30, [sp, #-16]!; mov x8, sp; one or two of sub x8, x8, #SIZE; and x8, x8, #-64
_PROCESS_MAIN: Final = rb"(?s)\xfd\x7b\xbf\xa9\xe8\x03\x00\x91((?:\x08..\xd1){1,2})\x08\xe5\x7a\x92"
_BR_X0: Final = b"\x00\x00\x1f\xd6"
_VENEER: Final = (
    rb"(?s)(?:[\x0e\x2e\x4e\x6e\x8e\xae\xce\xee]..[\x58\xd2\xf2])*\xc0\x01\x1f\xd6"  # br x14
)

_PUSH_LINK: Final = 0xF81F8E9E  # str x30, [x20, #-8]!
# Each of these is a mask and a value.
_POP_LINK: Final = (0xFFE00FFF, 0xF840069E)  # ldr x30, [x20], #N
_POP_PAIR_WITH_LINK: Final = (0xFFC07FE0, 0xA8C07A80)  # ldp REGISTER, x30, [x20], #N
_ADD_OR_SUBTRACT: Final = (0xBF8003FF, 0x91000294)  # x20, x20, #N
_JUMP: Final = (0xFC000000, 0x14000000)
_JUMP_TO_REGISTER: Final = (0xFFBFFC1F, 0xD61F0000)  # br, ret
_IF_CONDITION: Final = (0xFF000010, 0x54000000)
_IF_ZERO: Final = (0x7E000000, 0x34000000)
_IF_BIT: Final = (0x7E000000, 0x36000000)


def _find_process_main(code: bytes, address: int) -> ProcessMain | None:
    match = re.search(_PROCESS_MAIN, code)
    end = code.find(_BR_X0, match.end()) if match else -1
    if match is None or end < 0:
        return None
    size = sum(_immediate(word) for (word,) in iter_unpack("<I", match[1]))
    return ProcessMain(address + match.start(), address + end + 4, size)


def _frame_sizes(code: bytes) -> FrameSizes:
    size, size_in_switch = RETURN_ADDRESS_IN_REGISTER, 0
    offsets, sizes = [0], [size]
    at_labels: dict[int, int] = {}
    for index, (word,) in enumerate(iter_unpack("<I", code[: len(code) & -4])):
        size = at_labels.get(index, size)
        if size != sizes[-1]:
            offsets.append(4 * index)
            sizes.append(size)
        if word == _PUSH_LINK:
            size = 0
        elif _is(word, _POP_LINK) or _is(word, _POP_PAIR_WITH_LINK):
            size = RETURN_ADDRESS_IN_REGISTER
        elif _is(word, _ADD_OR_SUBTRACT):
            size = max(0, size + (_immediate(word) if word >> 30 & 1 else -_immediate(word)))
        elif _is(word, _IF_CONDITION) or _is(word, _IF_ZERO):
            at_labels.setdefault(index + signed(word >> 5 & 0x7FFFF, 19), size)
        elif _is(word, _IF_BIT):
            at_labels.setdefault(index + signed(word >> 5 & 0x3FFF, 14), size)
        elif _is(word, _JUMP):
            at_labels.setdefault(index + signed(word & 0x3FFFFFF, 26), size)
            size = size_in_switch
        elif _is(word, _JUMP_TO_REGISTER):  # with a frame, it goes through a table
            size = size_in_switch = size if size >= 0 else size_in_switch
    return offsets, sizes


def _is_veneer(code: bytes) -> bool:
    return re.match(_VENEER, code) is not None


def _is(word: int, pattern: tuple[int, int]) -> bool:
    return word & pattern[0] == pattern[1]


def _immediate(word: int) -> int:
    return (word >> 10 & 0xFFF) << 12 * (word >> 22 & 1)


MACHINE: Final = Machine(
    ARM64,
    scheduler_register=19,
    process_register=21,
    stack_register=20,
    first_key=-0x6A8,  # the size of glibc's thread data varies
    keys=32,
    find_process_main=_find_process_main,
    frame_sizes=_frame_sizes,
    is_veneer=_is_veneer,
)
