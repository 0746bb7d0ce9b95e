"""Finds the helper through which CoreCLR stops a thread for a garbage collection, on x86_64.

The runtime replaces a return address by the helper's start. The helper pushes a word that then
gets the true return address, but its CFI describes a frame that was entered by a call.
"""

import re
from typing import NamedTuple

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.patterns import signed_number
from ebpfprof.arch.x86_64 import RBP, RBX, RIP, RSP
from ebpfprof.binary.elf import Elf

_SAVED = (RIP, RBP, RBX, 15, 14, 13, 12)  # in the order of its first pushes
_HELPER = re.compile(
    rb"\x50\x55\x53\x41\x57\x41\x56\x41\x55\x41\x54([\x50-\x52]{1,3})"  # and the result's registers
    rb"\x48\x89\xe7\x48\x8d\x64\x24(.).{11}\xe8....",  # mov rdi, rsp; lea rsp, [rsp - N]; ...; call
    re.DOTALL,
)
_PIECE_BYTES = 1 << 20
_OVERLAP_BYTES = 64
_MAX_CODE_BYTES = 32 << 20


class HijackHelper(NamedTuple):
    start: int  # a file offset
    after_call: int  # where a thread waits for the collection
    layout: FrameLayout  # at that place


def find_hijack_helper(elf: Elf) -> HijackHelper | None:
    for segment in elf.code_segments()[:2]:
        end = min(segment.offset + min(segment.size, _MAX_CODE_BYTES), elf.size)
        for at in reversed(range(segment.offset, end, _PIECE_BYTES)):  # assembly is linked late
            if match := _HELPER.search(elf.read(at, min(_PIECE_BYTES + _OVERLAP_BYTES, end - at))):
                size = 8 * (len(_SAVED) + len(match[1])) - signed_number(match[2])
                saved = tuple((register, -8 * place) for place, register in enumerate(_SAVED, 1))
                return HijackHelper(
                    at + match.start(), at + match.end(), FrameLayout(RSP, size, saved)
                )
    return None
