"""Which ARM instructions Linux can probe (arch/arm/probes/uprobes/actions-arm.c).

It accepts movw, movt, multiplications, extensions, bit fields, clz, rev and more, and then
skips them, so that the target computes wrong results. Hence a list of those that it does run.
"""

_IP, _LR, _PC = 12, 14, 15
_NOP = 0xE320F000


def can_probe(word: int) -> bool:
    group, base, target = word >> 25 & 7, word >> 16 & 15, word >> 12 & 15
    if word >> 28 == 15:
        return group == 5 or word & 0xFD30F000 == 0xF510F000  # blx, pld
    if group == 5 or word & 0x0FFFFFD0 == 0x012FFF10 or word == _NOP:  # b, bl, bx, blx
        return True
    if group == 4:  # ldm and stm, where it lets lr stand in for the PC
        has_both = word >> _PC & 1 and (word >> _LR & 1 or base == _LR)
        return not (has_both or base == _PC or word >> 22 & 1)
    if group in (2, 3):  # ldr and str
        is_media_or_from_pc = group == 3 and (word & 0x10 or word & 15 == _PC)
        return not (
            is_media_or_from_pc or _is_odd_access(word) or (word >> 22 & 1 and target == _PC)
        )
    if (
        group == 0 and word & 0x90 == 0x90
    ):  # of halves and pairs; else it multiplies or is exclusive
        is_pair = word & 0x00100040 == 0x40
        return bool(word & 0x60) and not _is_odd_access(word) and target < (_LR if is_pair else _PC)
    is_arithmetic = group < 2 and word & 0x01900000 != 0x01000000
    return is_arithmetic and not (target == _PC and word >> 20 & 1)


def _is_odd_access(word: int) -> bool:
    """Unprivileged, or moving the PC as its base."""
    is_indexed_first, writes_back = word >> 24 & 1, word >> 21 & 1
    if word >> 16 & 15 == _PC:
        return bool(writes_back or not is_indexed_first)
    return bool(writes_back and not is_indexed_first)


def spares_arguments(word: int) -> bool:
    is_to_ip = word & 0x0FB0F000 == 0x03000000 | _IP << 12  # movw, movt
    is_floating_point = word & 0x0F000E10 == 0x0E000A00 or word & 0x0F200E00 == 0x0D000A00
    is_to_floating_point = word & 0x0F100E10 == 0x0E000A10 or word & 0x0FF00E00 == 0x0C400A00
    is_vector_or_barrier = word >> 25 == 0x79 or word >> 8 == 0xF57FF0
    return is_to_ip or is_floating_point or is_to_floating_point or is_vector_or_barrier
