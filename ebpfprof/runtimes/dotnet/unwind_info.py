"""A frame's layout on x86_64, from the Windows-style unwind info that CoreCLR keeps on Linux too.

The info lists the prologue's steps, last first. That of an on-stack replacement (OSR) method starts
with the frame that it took over. Epilogues are not described, and are known by their instructions.
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.x86_64 import BY_ENCODING, RIP, RSP
from ebpfprof.runtimes.dotnet.memory import check, u16_in, u32_in

_PUSH: Final = 0
_ALLOCATE_LARGE: Final = 1
_ALLOCATE_SMALL: Final = 2
_SET_FRAME_POINTER: Final = 3
_SAVE: Final = 4
_SAVE_FAR: Final = 5
_SET_FRAME_POINTER_FAR: Final = 11
_STEP_BYTES: Final = (2, 4, 2, 2, 4, 6, 4, 0, 4, 6, 0, 6, 0, 0, 0, 0)  # 0 if it is never used


def prologue_size(info: bytes) -> int:
    return info[1]


def layout_from(info: bytes, offset: int) -> FrameLayout:
    """The layout after the steps that end at or before `offset` in the code."""
    base, size, at = RSP, 0, 4
    frame_pointer = 0  # like `size` and the slots, as a distance from SP after the last step
    slots: list[tuple[int, int]] = []
    while at < len(info):
        kind, operand = info[at + 1] & 0xF, info[at + 1] >> 4
        check(_STEP_BYTES[kind], "a method's unwind info")
        if info[at] <= offset:
            if kind == _PUSH:
                slots.append((BY_ENCODING[operand], size))
                size += 8
            elif kind == _ALLOCATE_SMALL:
                size += 8 * operand + 8
            elif kind == _ALLOCATE_LARGE:
                size += u32_in(info, at + 2) if operand else 8 * u16_in(info, at + 2)
            elif kind in (_SAVE, _SAVE_FAR):
                slot = 8 * u16_in(info, at + 2) if kind == _SAVE else u32_in(info, at + 2)
                slots.append((BY_ENCODING[operand], size + slot))
            elif kind in (_SET_FRAME_POINTER, _SET_FRAME_POINTER_FAR):
                units = info[3] >> 4 if kind == _SET_FRAME_POINTER else u32_in(info, at + 2)
                base, frame_pointer = BY_ENCODING[info[3] & 0xF], size + 16 * units
        at += _STEP_BYTES[kind] + (2 if kind == _ALLOCATE_LARGE and operand else 0)
    size += 8
    saved = [(register, slot - size) for register, slot in slots if register != RSP]
    return FrameLayout(base, size - frame_pointer, (*saved, (RIP, -8)))
