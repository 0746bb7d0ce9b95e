"""riscv64. What Linux can probe follows arch/riscv/kernel/probes/decode-insn.c."""

import re
from collections.abc import Iterator
from itertools import accumulate, chain

from ebpfprof.arch.descriptor import PltStub, ReadCode
from ebpfprof.arch.instructions.effects import Flow, signed
from ebpfprof.arch.scanning.scanner import (
    Instructions,
    InstructionScanner,
    JumpOperand,
    LinkInfo,
    Transfer,
    word_of,
    words_of,
)

_RA = 1
_LOAD, _FENCE, _ADDI, _AUIPC, _ATOMIC, _LUI = 0x03, 0x0F, 0x13, 0x17, 0x2F, 0x37
_BRANCH, _JALR, _JAL, _SYSTEM = 0x63, 0x67, 0x6F, 0x73
_LD = 0x3003
_TRAPS = (0x0000, 0x9002, 0x00100073, 0xC0001073)  # unimp and ebreak, in both sizes
_RETURNS = (0x8082, 0x00008067)
_MAX_MILLICODE_BYTES = 96

_FIRST_OF_FOUR = b"".join(b"\\x%02x" % byte for byte in range(3, 256, 4))
_INSTRUCTION = re.compile(b"[%s]...|[^%s]." % (_FIRST_OF_FOUR, _FIRST_OF_FOUR), re.DOTALL)

# For each bit of an instruction from the top one down, its place in the offset.
_JAL_BITS = (20, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 11, 19, 18, 17, 16, 15, 14, 13, 12)
_BRANCH_BITS = (12, 10, 9, 8, 7, 6, 5, *[0] * 13, 4, 3, 2, 1, 11)
_SHORT_JUMP_BITS = (11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5)
_SHORT_BRANCH_BITS = (8, 4, 3, 0, 0, 0, 7, 6, 2, 1, 5)
_SP_STEP_BITS = (9, 0, 0, 0, 0, 0, 4, 6, 8, 7, 5)


def _offset(word: int, places: tuple[int, ...]) -> int:
    top = 31 if word & 3 == 3 else 12
    bits = sum((word >> top - index & 1) << place for index, place in enumerate(places) if place)
    return signed(bits, places[0] + 1)


def _is_table_jump(register: int, before: list[int]) -> bool:
    """lw R, 0(X), and add R, R, BASE."""
    load, add = before[-2:]
    loads = load & 0xFFF0707F == 0x2003 or (load & 0xFC63 == 0x4000 and load >> 16 == 0)
    adds = add & 0xFE00707F == 0x33 or (add >> 12 == 9 and add & 3 == 2)
    return loads and adds and add >> 7 & 31 == register


def _by_register(plain: Transfer, link: int, base: int, offset: int, before: list[int]) -> Transfer:
    if before[-1] & 0xFFF == base << 7 | _AUIPC:
        target = plain.address - 4 + signed(before[-1] & ~0xFFF, 32) + offset
        return plain._replace(flow=Flow.CALL if link else Flow.JUMP, target=target)
    if link or (base, offset) == (_RA, 0):
        return plain._replace(flow=Flow.CALL if link else Flow.RETURN)
    upper, load = before[-2:]
    if upper & 0xFFF == base << 7 | _AUIPC and load & 0xFFFFF == base << 15 | base << 7 | _LD:
        slot = plain.address - 8 + signed(upper & ~0xFFF, 32) + signed(load >> 20, 12)
        return plain._replace(flow=Flow.TAIL_CALL, slot=PltStub(plain.address, got_slot=slot))
    operand = None if _is_table_jump(base, before) else JumpOperand(base, displacement=offset)
    return plain._replace(flow=Flow.COMPUTED_JUMP, operand=operand)


def _transfer(address: int, word: int, before: list[int]) -> Transfer | None:
    opcode, rd, end = word & 0x7F, word >> 7 & 31, address + (4 if word & 3 == 3 else 2)
    if word in _TRAPS:
        return Transfer(address, end, Flow.TRAP)
    if opcode == _JAL:
        flow = Flow.CALL if rd else Flow.JUMP
        return Transfer(address, end, flow, address + _offset(word, _JAL_BITS))
    if opcode == _BRANCH:
        return Transfer(address, end, Flow.JUMP, address + _offset(word, _BRANCH_BITS), True)
    if opcode == _JALR:
        plain = Transfer(address, end, Flow.JUMP)
        return _by_register(plain, rd, word >> 15 & 31, signed(word >> 20, 12), before)
    if word & 0xE003 == 0xA001:  # c.j
        return Transfer(address, end, Flow.JUMP, address + _offset(word, _SHORT_JUMP_BITS))
    if word & 0xC003 == 0xC001:  # c.beqz, c.bnez
        return Transfer(address, end, Flow.JUMP, address + _offset(word, _SHORT_BRANCH_BITS), True)
    if word & 0xE07F == 0x8002:  # c.jr, c.jalr
        return _by_register(Transfer(address, end, Flow.JUMP), word >> 12 & 1, rd, 0, before)
    return None


def _sp_step(word: int) -> int | None:
    """The change of SP by a load from the stack or an addition to SP; None for the rest."""
    if word & 0xFF07F == 0x13003 or word & 0xE003 == 0x6002:
        return 0
    if word & 0xFFFFF == 0x10113:
        return signed(word >> 20, 12)
    if word & 0xEF83 == 0x0101:
        return signed(word >> 7 & 32 | word >> 2 & 31, 6)
    return _offset(word, _SP_STEP_BITS) if word & 0xEF83 == 0x6101 else None


class Scanner(InstructionScanner):
    alignment = 2
    padding = (0x0001, 0x00000013)
    has_literal_pools = False
    oldest_kernel = (6, 6)  # the first to take a probe on a compressed `ret`

    def split(self, code: bytes, start: int) -> Instructions:
        pieces = _INSTRUCTION.findall(code)
        instructions = dict(zip(accumulate(map(len, pieces), initial=start), pieces, strict=False))
        if pieces and code[: sum(map(len, pieces))] != b"".join(pieces):  # the last one is cut
            instructions.popitem()
        return instructions

    def transfers(self, instructions: Instructions) -> list[Transfer]:
        found, before = [], [0, 0]
        for address, word in words_of(instructions):
            if transfer := _transfer(address, word, before):
                found.append(transfer)
            before.append(word)
        return found

    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        full = re.finditer(rb"[\x67\xe7\x6f\xef]", code[::2])  # jalr and jal
        short = re.finditer(rb"[\xa0-\xbf]", code[1::2])  # c.j
        for at in {2 * match.start() for match in chain(full, short)}:
            before = [0, word_of(code[max(at - 4, 0) : at])]
            word = word_of(code[at : at + (4 if code[at] & 3 == 3 else 2)])
            transfer = _transfer(start + at, word, before)
            if transfer and transfer.target is not None:
                yield start + at, transfer.target

    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        uppers: dict[int, int] = {}
        for address, word in words_of(instructions):
            opcode, base = word & 0x7F, word >> 15 & 31
            if opcode == _AUIPC or (opcode == _LUI and file.is_absolute):
                uppers[word >> 7 & 31] = signed(word & ~0xFFF, 32) + address * (opcode == _AUIPC)
            elif base in uppers and (opcode in (_LOAD, _JALR) or word & 0x707F == _ADDI):
                upper = uppers.pop(base)
                if opcode != _JALR:
                    yield upper + signed(word >> 20, 12)

    def can_probe(self, instruction: bytes) -> bool:
        word = word_of(instruction)
        # The trap drops a reservation, so sc would always fail. Older kernels do not check this.
        is_reserved = word & 0x7F == _ATOMIC and word >> 28 == 1
        return not (is_reserved or word & 0x7F in (_FENCE, _SYSTEM) or word in _TRAPS)

    def preserves_arguments(self, instruction: bytes) -> bool:
        return instruction[0] & 0x7F == _FENCE

    def resolve_thunk(self, jump: Transfer, read: ReadCode) -> Transfer | None:
        """__riscv_restore_N pops its caller's frame, and returns on its behalf."""
        popped = 0
        for _, word in words_of(self.split(read(jump.target or 0, _MAX_MILLICODE_BYTES), 0)):
            if word in _RETURNS and popped > 0:
                return jump._replace(flow=Flow.RETURN, target=None, sp_offset=popped)
            if (step := _sp_step(word)) is None:
                break
            popped += step
        return None
