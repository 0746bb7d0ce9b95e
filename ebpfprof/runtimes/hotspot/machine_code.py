"""What generated code has done to the stack at a PC, where the VM's records do not say."""

import re
from functools import cache
from typing import Final

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.runtimes.hotspot.memory import signed, unsigned

PROLOGUE_BYTES: Final = 160
AHEAD_BYTES: Final = 768  # a barrier's slow path saves and restores every live register
LONGEST_CALL: Final = 13

# push %rbp; maybe mov %rsp, %rbp; sub $N, %rsp
# Or sub $N, %rsp, whose start a jump may have replaced; mov %rbp, N-8(%rsp)
_PROLOGUE: Final = re.compile(
    rb"(?P<push>\x55)(?:\x48\x8b\xec)?(?P<rest>\x48\x83\xec.|\x48\x81\xec..\0\0)"
    rb"|(?P<all>(?:\x48\x81\xec..|\xe9....)\0\0)(?P<save>\x48\x89(?:\x6c\x24.|\xac\x24..\0\0))"
    rb"|(?P<only>\x55)\x48\x8b\xec",
    re.DOTALL,
)

# jmp, leave, int3, hlt; jmp *REG; mov to %rsp
_ENDS_THE_WAY: Final = re.compile(
    rb"[\xe9\xeb\xc9\xcc\xf4]|\x41?\xff[\xe0-\xe7]"
    rb"|[\x48\x49]\x8b[\x20-\x27\x60-\x67\xa0-\xa7\xe0-\xe7]"
)
_MOVES_SP: Final = re.compile(
    rb"(?P<add>\x48[\x81\x83]\xc4)|(?P<sub>\x48[\x81\x83]\xec)"
    rb"|[\x40-\x4f]?(?:(?P<pop>[\x58-\x5f\x8f\x9d])"
    rb"|(?P<push>[\x50-\x57\x68\x6a\x9c]|\xff[\x30-\x37\x70-\x77\xb0-\xb7]))"
)


class Depth:
    """The bytes between SP and the return address, and whether the caller's RBP is among them."""

    def __init__(self, size: int, has_saved_rbp: bool) -> None:
        self.size = size
        self.has_saved_rbp = has_saved_rbp


def depth_in_prologue(code: bytes, offset: int, frame_bytes: int) -> Depth | None:
    """`code` starts at an entry. None once the frame is built."""
    match = _PROLOGUE.search(code)
    if match is None:
        return None
    if match["all"]:
        if offset < match.end("all"):
            return Depth(0, False)
        return Depth(frame_bytes - 8, False) if offset < match.end() else None
    if offset <= match.start():
        return Depth(0, False)
    return Depth(8, True) if offset < match.end() else None


def depth_by_way_out(code: bytes, frame_bytes: int) -> Depth:
    """Follows `code` straight on: an epilogue, or the undoing of what was added to the frame."""
    popped = position = 0
    pattern = _instruction()
    while match := pattern.match(code, position):
        instruction: bytes = match[0]
        position += len(instruction)
        if instruction == b"\x5d":  # pop %rbp
            return Depth(popped + 8, True)
        if instruction == b"\xc3":  # ret
            return Depth(popped, False)
        if _ENDS_THE_WAY.match(instruction):
            break
        popped += _bytes_popped(instruction)
    # Less than nothing is left by the arguments of a call that does not come back here.
    return Depth(frame_bytes - 8 + max(popped, 0), True)


def _bytes_popped(instruction: bytes) -> int:
    match = _MOVES_SP.match(instruction)
    if match is None:
        return 0
    size = signed(instruction, 3, 4) if match.lastgroup in ("add", "sub") else 8
    return size if match.lastgroup in ("add", "pop") else -size


def call_target(before: bytes, return_address: int) -> int:
    """Of the call that `before` ends with. 0 if the code does not tell, and -1 if it is no call."""
    if len(before) < LONGEST_CALL:
        return -1
    if before.startswith(b"\x49\xba") and before.endswith(b"\x41\xff\xd2"):  # by way of %r10
        return unsigned(before, 2, 8)
    if before[-5] == 0xE8:
        return return_address + signed(before, LONGEST_CALL - 4, 4)
    is_indirect = (
        (before[-2] == 0xFF and before[-1] >> 3 in (0x02, 0x1A))
        or (before[-3] == 0xFF and before[-2] >> 3 == 0x0A)
        or (before[-6] == 0xFF and before[-5] >> 3 == 0x12)
    )
    return 0 if is_indirect else -1


@cache
def _instruction() -> re.Pattern[bytes]:
    return instruction_pattern(8)
