"""32-bit ARM code. Thumb code is never probed, and so never scanned."""

from collections.abc import Iterator

from ebpfprof.arch.arm import rotated_immediate
from ebpfprof.arch.descriptor import PltStub
from ebpfprof.arch.instructions.effects import Flow, signed
from ebpfprof.arch.scanning.scanner import (
    Instructions,
    InstructionScanner,
    JumpOperand,
    LinkInfo,
    Transfer,
    split_words,
    word_of,
    words_of,
    words_with_top,
)

_IP, _LR, _PC = 12, 14, 15
_HINT_NOP = 0xE320F000
_ALWAYS = 14
_PC_AHEAD = 8
_WITHOUT_CONDITION = 0x0FFFFFFF
_RETURNS = (0x012FFF1E, 0x01A0F00E, 0x028EF000)  # bx lr; mov pc, lr; add pc, lr, #0
_MOV_LR_PC = 0x01A0E00F
_LOAD_FROM_TABLE = 0x979FF100  # ldrls pc, [pc, Rm, lsl #2]
_MAX_CASES = 4096


def _directed(word: int, offset: int) -> int:
    return offset if word >> 23 & 1 else -offset


def _literals(address: int, word: int) -> range | None:
    if word >> 16 & 15 != _PC or word >> 28 > _ALWAYS:
        return None
    if word & 0x0F300000 == 0x05100000:  # ldr, ldrb
        offset, size = word & 0xFFF, 1
    elif word & 0x0F600090 == 0x01400090 and word & 0x60:  # ldrh, ldrd and the signed loads
        offset, size = word >> 4 & 0xF0 | word & 15, 1 if word >> 20 & 1 else 8
    elif word & 0x0F300E00 == 0x0D100A00:  # vldr
        offset, size = 4 * (word & 0xFF), 8 if word >> 8 & 1 else 4
    else:
        return None
    start = address + _PC_AHEAD + _directed(word, offset)
    return range(start & ~3, start + size, 4)


def _writes_pc(word: int) -> bool:
    if word & 0x0E108000 == 0x08108000:  # ldm
        return True
    is_load = word & 0x0C100000 == 0x04100000 and word & 0x02000010 != 0x02000010
    is_arithmetic = word & 0x0C000000 == 0 and word & 0x01800000 != 0x01000000
    return word >> 12 & 15 == _PC and (is_load or is_arithmetic)


def _jump_by_register(plain: Transfer, word: int) -> Transfer:
    base, form = word >> 16 & 15, word & _WITHOUT_CONDITION
    if form in _RETURNS:
        return plain._replace(flow=Flow.RETURN)
    if form >> 16 == 0x8BD:  # pop {..., pc}
        return plain._replace(flow=Flow.RETURN, sp_offset=4 * (word & 0xFFFF).bit_count())
    if form >> 12 == 0x49DF:  # ldr pc, [sp], #N
        return plain._replace(flow=Flow.RETURN, sp_offset=word & 0xFFF)
    if form >> 4 in (0x12FFF1, 0x1A0F00):  # bx Rm; mov pc, Rm
        return plain._replace(operand=JumpOperand(word & 15))
    if form & 0x0F700000 == 0x05100000:  # ldr pc, [Rn, #N]
        offset = _directed(word, word & 0xFFF)
        if base == _PC:
            slot = PltStub(plain.address, got_slot=plain.address + _PC_AHEAD + offset)
            return plain._replace(flow=Flow.TAIL_CALL, slot=slot)
        return plain._replace(operand=JumpOperand(base, displacement=offset, is_memory=True))
    if base == _PC:  # into the table that follows
        return plain
    return plain._replace(flow=Flow.RETURN)  # of a kind that `can_probe` refuses


def _transfer(address: int, word: int, previous: int) -> Transfer | None:
    end, is_conditional = address + 4, word >> 28 < _ALWAYS
    if word >> 25 == 0x7D:  # blx to Thumb code
        return Transfer(address, end, Flow.CALL)
    if word >> 28 > _ALWAYS:
        return None
    if word >> 25 & 7 == 5:
        target = address + _PC_AHEAD + 4 * signed(word & 0xFFFFFF, 24)
        flow = Flow.CALL if word >> 24 & 1 else Flow.JUMP
        return Transfer(address, end, flow, target, is_conditional)
    if word & 0xFFF000F0 in (0xE7F000F0, 0xE1200070):  # udf, bkpt
        return Transfer(address, end, Flow.TRAP)
    is_exchange = word & 0x0FFFFFD0 == 0x012FFF10
    if not is_exchange and not _writes_pc(word):
        return None
    if (is_exchange and word & 0x20) or previous & _WITHOUT_CONDITION == _MOV_LR_PC:
        return Transfer(address, end, Flow.CALL, None, is_conditional)
    return _jump_by_register(Transfer(address, end, Flow.COMPUTED_JUMP, None, is_conditional), word)


class Scanner(InstructionScanner):
    padding = (_HINT_NOP, 0xE1A00000, 0)  # the last is Go's

    def split(self, code: bytes, start: int) -> Instructions:
        def constants(address: int, word: int) -> range | None:
            if word & ~15 != _LOAD_FROM_TABLE:
                return _literals(address, word)
            # The comparison before it counts the cases, and the default's branch comes next.
            compare = word_of(code[address - start - 4 : address - start])
            if compare >> 16 != 0xE350 | word & 15:
                return range(address + 4, start + len(code), 4)
            table = address + _PC_AHEAD
            return range(table, table + 4 * min(rotated_immediate(compare) + 1, _MAX_CASES), 4)

        return split_words(code, start, constants)

    def transfers(self, instructions: Instructions) -> list[Transfer]:
        found, previous = [], 0
        for address, word in words_of(instructions):
            if transfer := _transfer(address, word, previous):
                found.append(transfer)
            previous = word
        return found

    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        for address, word in words_with_top(rb"[\xea\xeb]", code, start):
            yield address, address + _PC_AHEAD + 4 * signed(word & 0xFFFFFF, 24)

    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        loaded: dict[int, int] = {}
        for address, word in words_of(instructions):
            form, target, pc = word >> 16 & 0xFFF, word >> 12 & 15, address + _PC_AHEAD
            if form in (0x59F, 0x51F):  # ldr Rt, [pc, #N]
                loaded[target] = word_of(file.read(pc + _directed(word, word & 0xFFF), 4))
                if file.is_absolute:
                    yield loaded[target]
            elif form in (0x28F, 0x24F):  # adr
                yield pc + _directed(word, rotated_immediate(word))
            elif form in (0x08F, 0x79F) and word & 0xFFF in loaded:  # add or ldr, at pc + Rm
                yield pc + loaded[word & 15] & 0xFFFFFFFF
            elif form >> 4 == 0x30:  # movw
                loaded[target] = word >> 4 & 0xF000 | word & 0xFFF
            elif form >> 4 == 0x34 and target in loaded:  # movt
                loaded[target] |= (word >> 4 & 0xF000 | word & 0xFFF) << 16
                if file.is_absolute:
                    yield loaded[target]

    def can_probe(self, instruction: bytes) -> bool:
        word = word_of(instruction)
        jump = _transfer(0, word, 0)
        if jump and jump.flow is Flow.RETURN and not jump.sp_offset:
            return word & _WITHOUT_CONDITION in _RETURNS  # SP after other returns is unknown
        return _can_probe(word)

    def always_fires(self, instruction: bytes) -> bool:
        return instruction[3] >> 4 >= _ALWAYS

    def preserves_arguments(self, instruction: bytes) -> bool:
        word = word_of(instruction)
        is_to_ip = word & 0x0FB0F000 == 0x03000000 | _IP << 12  # movw, movt
        is_floating_point = word & 0x0F000E10 == 0x0E000A00 or word & 0x0F200E00 == 0x0D000A00
        is_to_floating_point = word & 0x0F100E10 == 0x0E000A10 or word & 0x0FF00E00 == 0x0C400A00
        is_vector_or_barrier = word >> 25 == 0x79 or word >> 8 == 0xF57FF0
        return is_to_ip or is_floating_point or is_to_floating_point or is_vector_or_barrier

    def can_test_condition(self, jump: Transfer) -> bool:
        return True


def _can_probe(word: int) -> bool:
    """Lists the instructions that Linux runs correctly (arch/arm/probes/uprobes/actions-arm.c).

    It also accepts movw, movt, multiplications, extensions, bit fields, clz, rev and more, but then
    skips them, so that the target computes wrong results.
    """
    group, base, target = word >> 25 & 7, word >> 16 & 15, word >> 12 & 15
    if word >> 28 == 15:
        return group == 5 or word & 0xFD30F000 == 0xF510F000  # blx, pld
    if group == 5 or word & 0x0FFFFFD0 == 0x012FFF10 or word == _HINT_NOP:  # b, bl, bx, blx
        return True
    if group == 4:  # ldm and stm; the kernel substitutes lr for the PC
        has_both = word >> _PC & 1 and (word >> _LR & 1 or base == _LR)
        return not (has_both or base == _PC or word >> 22 & 1)
    if group in (2, 3):  # ldr and str
        is_media_or_from_pc = group == 3 and (word & 0x10 or word & 15 == _PC)
        return not (
            is_media_or_from_pc or _is_odd_access(word) or (word >> 22 & 1 and target == _PC)
        )
    if group == 0 and word & 0x90 == 0x90:  # halfwords and pairs, or multiplies and exclusives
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
