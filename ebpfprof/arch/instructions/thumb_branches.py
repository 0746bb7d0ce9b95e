"""Decodes Thumb's direct branches and calls without capstone.

They are a quarter of all instructions and nearly all differ, so the cache would not help.
"""

# Compiled with mypyc.

from ebpfprof.arch.instructions.effects import Flow, Instruction, signed

_NO_CONDITION = 14  # and 15: those encodings mean something else


def branch_at(address: int, code: bytes) -> Instruction | None:
    """`address` has the Thumb bit, and so has the target, unless blx leads to ARM code."""
    first, end = code[0] | code[1] << 8, address + 2
    if first >> 11 == 0b11110 and len(code) == 4 and code[3] >= 0x80:
        return _wide(address + 4, first, code[2] | code[3] << 8)
    if first >> 12 == 0b1101 and first >> 8 & 15 < _NO_CONDITION:  # b<cond>
        return Instruction(end, (), Flow.JUMP, (end + 2 + 2 * signed(first & 0xFF, 8),), end)
    if first >> 11 == 0b11100:  # b
        return Instruction(end, (), Flow.JUMP, (end + 2 + 2 * signed(first & 0x7FF, 11),))
    return None


def _wide(end: int, first: int, second: int) -> Instruction | None:
    sign, j1, j2, low = first >> 10 & 1, second >> 13 & 1, second >> 11 & 1, second & 0x7FF
    links, stays_thumb = second >> 14 & 1, second >> 12 & 1
    if not links and not stays_thumb:  # b<cond>.w
        if first >> 6 & 15 >= _NO_CONDITION:
            return None
        halfwords = signed(sign << 19 | j2 << 18 | j1 << 17 | (first & 0x3F) << 11 | low, 20)
        return Instruction(end, (), Flow.JUMP, (end + 2 * halfwords,), end)
    high = sign << 2 | (j1 == sign) << 1 | (j2 == sign)
    distance = 2 * signed(high << 21 | (first & 0x3FF) << 11 | low, 24)
    if stays_thumb:  # bl or b.w
        return Instruction(end, (), Flow.CALL if links else Flow.JUMP, (end + distance,))
    return None if low & 1 else Instruction(end, (), Flow.CALL, ((end & ~3) + distance,))  # blx
